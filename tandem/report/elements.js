
"use strict";
// Whatever is in `runs` may be a model's text. It enters the page through `append` alone, which never parses it.
const { runs, seeds, wanted, written, refresh } = JSON.parse(document.getElementById("data").textContent);

const COLOURS = ["#2f6fde", "#e07b1a", "#1f9d55", "#c2409a", "#7a5af8", "#12a3b4", "#8a93a3", "#d8443c"];

const colourOf = (index) => COLOURS[index % COLOURS.length];
const sum = (values) => values.reduce((total, each) => total + each, 0);
const keysOf = (part) => [...new Set(runs.flatMap((run) => Object.keys(run[part])))];
const date = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
const count = (size, noun) => `${size} ${noun}${size === 1 ? "" : "s"}`;
const percent = (share) => `${+(100 * share).toFixed(1)}%`;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });
const nameOf = (run) => html("span", {}, seeds.length ? null : swatch(colourOf(runs.indexOf(run))), run.name);
const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), ...children);
const card = (...children) => html("div", { class: "card" }, ...children);
const faint = (...children) => html("span", { class: "faint" }, ...children);

// What the reader has chosen and opened is kept in the address, so that it survives a reload.
const state = new URLSearchParams(location.hash.slice(1));
const remember = () => history.replaceState(null, "", `#${state}`);

// `content` is called when it is first opened. A long run has many charts and groups that nobody looks at.
function folded(key, title, content, attributes = {}) {
  const node = html("details", attributes, html("summary", {}, title));
  const fill = () => node.children.length > 1 || node.append(content());
  node.open = attributes.open !== undefined || state.has("open", key);
  if (node.open) fill();
  node.firstChild.onclick = () => {
    state.delete("open", key);
    if (!node.open) state.append("open", key);
    fill();
    remember();
  };
  return node;
}

function table(heads, rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, heads.length ? row("th", heads) : null, rows.map((cells) => row("td", cells)));
}

function number(value) {
  const size = Math.abs(value);
  if (size >= 1e7 || (size > 0 && size < 1e-3)) return value.toExponential(1);
  return size >= 1000 ? Math.round(value).toLocaleString("en") : `${+value.toPrecision(3)}`;
}

function duration(seconds) {
  if (seconds < 90) return `${number(seconds)} s`;
  return seconds < 5400 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

