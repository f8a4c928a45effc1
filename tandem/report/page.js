
// The sections, and the page.

const PHASES = ["generating", "training", "syncing weights", "evaluating", "saving and other", "starting", "training again"];
const FEATURED = [
  /^reward$/, /^(teacher_kl|value_loss|margin)$/, /^eval\/(.*\/)?(accuracy|loss)$/, /^response_length$/, /^truncated$/,
  /^entropy$/, /^loss$/, /^grad_norm$/, /^logprob_gap$/, /^step_seconds$/,
];
const DOING = {
  training: "#e07b1a", generating: "#2f6fde", "syncing weights": "#1f9d55", evaluating: "#c2409a", "saving and other": "#7a5af8",
  starting: "#12a3b4", "training again": "#8a93a3", down: "#d8443c", "waiting for the servers": "#8883", "waiting for the trainer": "#8883",
};
const OF_SOURCE = /^source\/(.+?)\/(reward|accuracy|response_length|truncated)$/;

const linesOf = (key) => (seeds.length ? seeds.map((each) => ({ points: each.curves[key] })) : runs.map((run) => ({ run, points: run.curves[key] })));
const grid = (keys) => html("div", { class: "charts" }, keys.filter((key) => linesOf(key).some((each) => each.points)).map((key) => chart(key, linesOf(key))));

function curves() {
  const keys = keysOf("curves").sort();
  const featured = FEATURED.flatMap((pattern) => keys.filter((key) => pattern.test(key)));
  const others = keys.filter((key) => !featured.includes(key) && !OF_SOURCE.test(key));
  if (!keys.length) return section("curves", "Curves", "No step has been trained yet.");
  return section("curves", "Curves", grid(featured), folded("curves", faint(`${others.length} more`), () => grid(others)));
}

function sources() {
  const keys = keysOf("curves").filter((key) => OF_SOURCE.test(key));
  const names = [...new Set(keys.map((key) => key.match(OF_SOURCE)[1]))].sort();
  const grids = names.map((name) => grid(keys.filter((key) => key.match(OF_SOURCE)[1] === name)));
  return names.length ? section("sources", "Sources", grids) : "";
}

function overSeeds() {
  const keys = [...new Set(seeds.flatMap((each) => Object.keys(each.final)))];
  const rows = seeds.map((each, index) => [
    [swatch(colourOf(index)), each.name], `${each.finished} of ${each.runs}`, ...keys.map((key) => each.final[key] ?? ""),
  ]);
  const hint = "The mean and the standard deviation over seeds, here at the end and in the curves at each step. The reward is that of the last tenth of the steps.";
  return seeds.length ? section("seeds", "Over seeds", html("p", { class: "faint" }, hint), card(table(["settings", "finished", ...keys], rows))) : "";
}

function overview() {
  const change = (points, shown) => (points ? `${shown(points[0][1])} → ${shown(points.at(-1)[1])}` : "");
  const heldOut = keysOf("curves").filter((key) => FEATURED[2].test(key));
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

function lanes(run) {
  const { seconds, steps, sides } = run.timeline;
  const readout = faint(`${duration(seconds)}, from step ${steps[0]} to ${steps.at(-1)}`);
  const lane = ([side, shares]) => {
    const below = steps.map(() => 100);
    const bars = (each) => each.map((share, at) => (share ? `M${at},${below[at]}h1V${(below[at] -= share)}h-1z` : "")).join("");
    const drawn = Object.entries(shares).map(([name, each]) => svg("path", { d: bars(each), fill: DOING[name] }, svg("title", {}, name)));
    const plot = svg("svg", { class: "lane", viewBox: `0 0 ${steps.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": side }, drawn);
    plot.onpointermove = (event) => {
      const at = Math.min(steps.length - 1, Math.max(0, Math.floor((steps.length * event.offsetX) / plot.clientWidth)));
      const doing = Object.entries(shares).filter(([, each]) => each[at]).map(([name, each]) => `${name} ${each[at]}%`);
      readout.replaceChildren(`step ${steps[at]}, ${side}: ${doing.join(", ")}`);
    };
    const label = ([name, each]) => html("span", {}, swatch(DOING[name]), `${name} ${percent(sum(each) / steps.length / 100)}`);
    return [html("b", {}, side), plot, html("div", { class: "legend" }, Object.entries(shares).map(label))];
  };
  const faults = run.faults.map((each) => [`${each.step}`, duration(each.seconds), each.what]);
  return card(Object.entries(sides).flatMap(lane), readout, faults.length ? html("div", { class: "faults" }, table(["fault before step", "cost", "what happened"], faults)) : null);
}

function timeline() {
  const shown = runs.filter((run) => run.timeline).map((run) => (runs.length > 1 ? folded(`timeline/${run.name}`, run.name, () => lanes(run)) : lanes(run)));
  return shown.length ? section("timeline", "Who waited for whom", shown) : "";
}

function attempts() {
  const rows = runs.flatMap((run) =>
    run.attempts.map((each) => [nameOf(run), `${each.number}`, date(each.began), each.steps?.join(" to ") ?? "none", each.end]),
  );
  const listing = card(table(["run", "attempt", "began", "steps", "end"], rows));
  return section("attempts", "Starts and restarts", listing);
}

function settings() {
  const rows = keysOf("settings").map((key) => [key, ...runs.map((run) => run.settings[key] ?? "")]);
  const differing = rows.filter(([key, ...values]) => key !== "run.dir" && new Set(values).size > 1);
  const listing = (some) => card(table(["", ...runs.map(nameOf)], some));
  return section("settings", "Settings", differing.length ? listing(differing) : null, folded("settings", faint("All"), () => listing(rows)));
}

document.title = runs.length > 4 ? `${runs.length} runs` : runs.map((run) => run.name).join(", ");
document.body.append(
  html("h1", {}, document.title),
  html("p", { class: "faint" }, `Written by Tandem on ${date(written)}. A dashed line is a restart.${refresh ? " The page reloads while the run goes on." : ""}`),
  ...[overview, overSeeds, curves, sources, time, timeline, attempts, prompts, samples, settings].map((part) => part()),
);

// It waits until the reader has left the page alone for a while.
if (refresh) {
  let timer;
  const postpone = () => (clearTimeout(timer), (timer = setTimeout(() => location.reload(), 1000 * refresh)));
  for (const event of ["keydown", "pointerdown", "wheel"]) addEventListener(event, postpone);
  postpone();
}
