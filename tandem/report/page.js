
"use strict";
// Whatever is in `runs` may be a model's text. It enters the page through `append` alone, which never parses it.
const { runs, written } = JSON.parse(document.getElementById("data").textContent);

const COLOURS = ["#2f6fde", "#e07b1a", "#1f9d55", "#c2409a", "#7a5af8", "#12a3b4", "#8a93a3", "#d8443c"];
const PHASES = ["generating", "training", "syncing weights", "evaluating", "saving and other", "starting", "training again"];
const FEATURED = [
  /^reward$/, /^(teacher_kl|value_loss|margin)$/, /^eval\/(.*\/)?(accuracy|loss)$/, /^response_length$/, /^truncated$/,
  /^loss$/, /^grad_norm$/, /^logprob_gap$/, /^step_seconds$/, /^tokens_per_second$/,
];
const PLOT = { width: 360, height: 170, left: 46, right: 348, top: 10, bottom: 150 };

const colourOf = (index) => COLOURS[index % COLOURS.length];
const sum = (values) => values.reduce((total, each) => total + each, 0);
const keysOf = (part) => [...new Set(runs.flatMap((run) => Object.keys(run[part])))];
const date = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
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
const nameOf = (run) => html("span", {}, swatch(colourOf(runs.indexOf(run))), run.name);
const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), ...children);
const folded = (title, content) => html("details", {}, html("summary", { class: "faint" }, title), content);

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

// Curves

function ticks(low, high, smallest = 0) {
  const rough = Math.max((high - low) / 5, smallest);
  const unit = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const [first, last] = [Math.floor(low / unit + 1e-9), Math.ceil(high / unit - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, place) => (first + place) * unit);
}

function chart(key) {
  const series = runs.map((run, index) => ({ run, colour: colourOf(index), points: run.curves[key] })).filter((each) => each.points);
  const values = series.flatMap(({ points }) => points.flatMap((point) => point.slice(1)));
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const margin = high > low ? 0 : Math.abs(low) / 2 || 1;
  const levels = ticks(low && low - margin, high + margin);
  const lastStep = Math.max(1, ...series.map(({ run, points }) => Math.max(run.step, points.at(-1)[0])));
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / lastStep;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const upright = (step, kind) => svg("line", { class: kind, x1: x(step), x2: x(step), y1: PLOT.top, y2: PLOT.bottom });
  const path = (points, column) => points.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`).join(" ");
  const shown = /accuracy|pass@|truncated|idle|equal_groups|mfu/.test(key) ? percent : number;

  const cursor = svg("g", {});
  const plot = svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": key });
  for (const level of levels) {
    plot.append(svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }));
    plot.append(svg("text", { x: PLOT.left - 5, y: y(level) + 3, "text-anchor": "end" }, shown(level)));
  }
  for (const step of ticks(0, lastStep, 1).filter((each) => each <= lastStep)) {
    plot.append(svg("text", { x: x(step), y: PLOT.bottom + 15, "text-anchor": "middle" }, number(step)));
  }
  for (const { run, colour, points } of series) {
    plot.append(...run.attempts.slice(1).filter((each) => each.steps).map((each) => upright(each.steps[0] - 1, "restart")));
    if (points[0].length > 2) {
      plot.append(svg("polygon", { points: `${path(points, 2)} ${path([...points].reverse(), 3)}`, fill: colour, opacity: 0.18 }));
    }
    plot.append(svg("polyline", { points: path(points, 1), fill: "none", stroke: colour, "stroke-width": 1.5 }));
    if (points.length <= 12) plot.append(...points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5, fill: colour })));
  }
  plot.append(cursor);

  const readout = html("span", { class: "faint" });
  function read(step) {
    const nearest = series.map(({ points }) => points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a)));
    const figures = nearest.map((point, place) => html("span", { style: `color: ${series[place].colour}` }, shown(point[1])));
    readout.replaceChildren(`step ${Math.max(...nearest.map((point) => point[0]))}`, ...figures);
  }
  plot.onpointermove = (event) => {
    const box = plot.getBoundingClientRect();
    const share = (((event.clientX - box.left) * PLOT.width) / box.width - PLOT.left) / (PLOT.right - PLOT.left);
    const step = Math.round(lastStep * Math.min(1, Math.max(0, share)));
    cursor.replaceChildren(upright(step, "cursor"));
    read(step);
  };
  plot.onpointerleave = () => (cursor.replaceChildren(), read(lastStep));
  read(lastStep);
  return html("figure", { class: "card" }, html("figcaption", {}, html("b", {}, key), readout), plot);
}

function curves() {
  const keys = keysOf("curves").sort();
  const featured = FEATURED.flatMap((pattern) => keys.filter((key) => pattern.test(key)));
  const others = keys.filter((key) => !featured.includes(key));
  const grid = (some) => html("div", { class: "charts" }, some.map(chart));
  if (!keys.length) return section("curves", "Curves", "No step has been trained yet.");
  return section("curves", "Curves", grid(featured), folded(`${others.length} more`, grid(others)));
}

// The other sections

function overview() {
  const change = (points, shown) => (points ? `${shown(points[0][1])} → ${shown(points.at(-1)[1])}` : "");
  const heldOut = keysOf("curves").filter((key) => FEATURED[1].test(key));
  const rows = runs.map((run) => [
    nameOf(run),
    (run.settings.model ?? "").split("/").slice(-1)[0],
    run.error ? `${run.state}: ${run.error}` : run.state,
    `${run.step} of ${run.steps}`,
    duration(sum(Object.values(run.seconds))),
    change(run.curves.reward, number),
    ...heldOut.map((key) => change(run.curves[key], key.endsWith("loss") ? number : percent)),
  ]);
  return html("div", { id: "overview", class: "card" }, table(["run", "model", "state", "step", "time", "reward", ...heldOut], rows));
}

function time() {
  const bars = runs.map((run) => {
    const total = sum(Object.values(run.seconds));
    const parts = PHASES.map((name, index) => [name, run.seconds[name], colourOf(index)]).filter((part) => part[1]);
    const label = ([name, seconds, colour]) => html("span", {}, swatch(colour), `${name} ${duration(seconds)} (${percent(seconds / total)})`);
    return [
      runs.length > 1 ? html("b", {}, run.name) : null,
      html("div", { class: "bar" }, parts.map(([title, seconds, colour]) => html("div", { title, style: `flex: ${seconds / total}; background: ${colour}` }))),
      html("div", { class: "legend" }, parts.map(label)),
    ];
  });
  return section("time", "Where the time went", html("div", { class: "card" }, bars.flat()));
}

function attempts() {
  const rows = runs.flatMap((run) =>
    run.attempts.map((each) => [nameOf(run), `${each.number}`, date(each.began), each.steps?.join(" to ") ?? "none", each.end]),
  );
  const listing = html("div", { class: "card" }, table(["run", "attempt", "began", "steps", "end"], rows));
  return section("attempts", "Starts and restarts", listing);
}

function group({ prompt, label, responses, images }, place) {
  const scored = responses.filter((each) => each.reward !== null);
  const mean = sum(scored.map((each) => each.reward)) / scored.length;
  const side = (reward) => (reward === null || Math.abs(reward - mean) < 1e-9 ? "" : reward > mean ? "above" : "below");
  const chip = ({ reward }) => html("span", { class: `reward ${side(reward)}` }, reward === null ? "failed" : number(reward));
  const ending = (each) => ({ length: " cut off", error: " error" })[each.ending] ?? "";
  const rows = [["prompt", prompt, images], ...(label ? [["label", label]] : []), ...responses.map((each) => [[chip(each), ending(each)], each.text, each.images])];
  const pictures = (sources = []) => sources.map((src) => html("img", { src, alt: "An image that the model saw" }));
  const glimpse = prompt.replace(/<\|[^|]*\|>\w*/g, " ").trim().slice(-90);
  return html(
    "details",
    { class: "group card", ...(place ? {} : { open: "" }) },
    html("summary", {}, responses.map(chip), html("span", { class: "faint" }, ` ${glimpse}`)),
    table([], rows.map(([head, text, sources]) => [head, [...pictures(sources), html("pre", {}, text)]])),
  );
}

function browser() {
  const [whose, which, list] = [html("select", { "aria-label": "run" }), html("select", { "aria-label": "batch" }), html("div", {})];
  const batches = () => runs[whose.selectedIndex].batches;
  which.onchange = () => list.replaceChildren(...(batches()[which.selectedIndex]?.groups.map(group) ?? ["The journal has no batch. SFT and DPO keep none."]));
  whose.onchange = () => {
    const same = batches().findIndex((batch) => batch.title === which.value);
    which.replaceChildren(...batches().map((batch) => new Option(batch.title)));
    which.selectedIndex = same >= 0 ? same : Math.max(0, batches().findLastIndex((batch) => batch.trained));
    which.onchange();
  };
  whose.append(...runs.map((run) => new Option(run.name)));
  whose.hidden = runs.length === 1;
  whose.onchange();
  const hint = "Green is above its group's mean, and red below. `tandem report --steps 7,20` shows other steps, and more of each.";
  return section("groups", "Groups", html("p", { class: "faint" }, hint), whose, which, list);
}

function settings() {
  const rows = keysOf("settings").map((key) => [key, ...runs.map((run) => run.settings[key] ?? "")]);
  const differing = rows.filter(([key, ...values]) => key !== "run.dir" && new Set(values).size > 1);
  const card = (some) => html("div", { class: "card" }, table(["", ...runs.map(nameOf)], some));
  return section("settings", "Settings", differing.length ? card(differing) : null, folded("All", card(rows)));
}

document.title = runs.map((run) => run.name).join(", ");
document.body.append(
  html("h1", {}, document.title),
  html("p", { class: "faint" }, `Written by Tandem on ${date(written)}. A dashed line is a restart.`),
  ...[overview, curves, time, attempts, browser, settings].map((part) => part()),
);
