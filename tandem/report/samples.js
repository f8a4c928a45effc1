
// The samples: a search with filters, one prompt's history, and the prompts that are never or always solved.

const MOST_GROUPS = 100;
const isSolved = (each) => each.reward !== null && (each.parts.accuracy ?? each.reward) >= 1;
const OUTCOMES = {
  "any outcome": () => true,
  solved: isSolved,
  unsolved: (each) => each.reward !== null && !isSolved(each),
  "rewards differ": (_, group) => new Set(group.responses.map((each) => each.reward).filter((each) => each !== null)).size > 1,
  "cut off": (each) => each.ending === "length",
  failed: (each) => each.reward === null || "reward_failed" in each.parts,
  "calls a tool": (each) => each.turns.some((turn) => turn.calls.length),
};

const idOf = ({ source, row, heldOut }) => `${heldOut ? "eval/" : ""}${source}:${row}`;
const rowName = ({ source, row }) => `row ${row}${source ? ` of ${source}` : ""}`;
const glimpse = (prompt) => prompt.replace(/^<\|[^|]*\|>system[^]*?<\|[^|]*\|>/, "").replace(/<\|[^|]*\|>\w*/g, " ").trim().slice(-90);
const pre = (text, kind = "") => html("pre", { class: kind }, text);
const pictures = (sources) => sources.map((src) => html("img", { src, alt: "An image that the model saw" }));
const textOf = (each) => [each.text, each.metadata, ...each.turns.flatMap((turn) => [turn.text, ...turn.calls])].join("\n");

for (const run of runs) {
  const inBatches = run.batches.flatMap(({ title, trained, groups }) => groups.map((each) => ({ ...each, title, heldOut: !trained })));
  run.groups = [...inBatches, ...run.more_groups.map((each) => ({ ...each, title: `step ${each.step}`, isExtra: true }))];
  run.groups.sort((a, b) => a.step - b.step);
}

function responseRow(each, chip, hasOwnMetadata) {
  const ending = { length: ", cut off", error: ", error" }[each.ending] ?? "";
  const parts = Object.entries(each.parts).map(([name, value]) => html("div", { class: "part faint" }, `${name} ${number(value)}`));
  const turns = each.turns.map((turn) =>
    html("div", { class: "turn" }, html("b", {}, turn.role), turn.text ? pre(turn.text) : null, turn.calls.map((call) => pre(call, "call"))),
  );
  const metadata = hasOwnMetadata && each.metadata ? [pre(each.metadata, "metadata faint")] : [];
  const facts = [chip(each), html("div", { class: "faint" }, `${count(each.tokens, "token")}${ending}`), ...parts];
  return [facts, [...pictures(each.images), ...(turns.length ? turns : [pre(each.text)]), ...metadata]];
}

function groupCard(group, responses, isOpen) {
  const scored = group.responses.filter((each) => each.reward !== null);
  const mean = sum(scored.map((each) => each.reward)) / scored.length;
  const side = (reward) => (reward === null || Math.abs(reward - mean) < 1e-9 ? "" : reward > mean ? "above" : "below");
  const chip = ({ reward }) => html("span", { class: `reward ${side(reward)}` }, reward === null ? "failed" : number(reward));
  const shared = new Set(group.responses.map((each) => each.metadata)).size === 1;
  const content = () =>
    table([], [
      [["prompt", html("div", {}, followButton(group))], [...pictures(group.images), pre(group.prompt)]],
      ...(group.label ? [["label", pre(group.label)]] : []),
      ...(shared && responses[0].metadata ? [["metadata", pre(responses[0].metadata, "metadata")]] : []),
      ...responses.map((each) => responseRow(each, chip, !shared)),
    ]);
  const title = [...responses.map(chip), faint(` ${group.title}, ${rowName(group)}: ${glimpse(group.prompt)}`)];
  return folded(`${group.title}/${group.number}`, title, content, { class: "group card", ...(isOpen ? { open: "" } : {}) });
}

function followButton(prompt, label = "history") {
  const button = html("button", { class: "follow" }, label);
  button.onclick = () => (choose({ prompt: idOf(prompt) }), document.getElementById("groups").scrollIntoView());
  return button;
}

function promptHistory(run, id) {
  const groups = run.groups.filter((each) => idOf(each) === id);
  const back = html("button", { id: "back" }, "back to all prompts");
  back.onclick = () => choose({ prompt: "" });
  if (!groups.length) return [html("p", {}, "This page has no group of that prompt. ", back)];
  const found = run.histories[id];
  const told = found ? `: drawn ${count(found.drawn, "time")}, and ${found.solved} of ${found.scored} samples were solved. ` : ". ";
  const command = found?.drawn > groups.length ? faint(` \`tandem report --prompt ${id.replace(/^:/, "")}\` shows more of its groups.`) : null;
  return [
    html("p", { id: "history" }, html("b", {}, rowName(groups[0])), told, back, command),
    found?.rewards.length ? html("div", { class: "charts" }, chart("the prompt's mean reward", [{ points: found.rewards }])) : "",
    ...groups.map((each) => groupCard(each, each.responses, each === groups.at(-1))),
  ];
}

function matches(run, { batch, source, outcome, search }) {
  const words = search.toLowerCase();
  const has = (text) => text.toLowerCase().includes(words);
  const found = run.groups
    .filter((each) => (batch === "all batches" || (each.title === batch && !each.isExtra)) && ["all sources", each.source].includes(source))
    .map((group) => {
      const inPrompt = has(group.prompt) || has(group.label);
      return [group, group.responses.filter((each) => OUTCOMES[outcome](each, group) && (inPrompt || has(textOf(each))))];
    })
    .filter(([, responses]) => responses.length);
  const total = `${count(sum(found.map(([, responses]) => responses.length)), "sample")} in ${count(found.length, "group")}`;
  const cards = found.slice(0, MOST_GROUPS).map(([group, responses], place) => groupCard(group, responses, !place));
  return [html("p", { id: "found", class: "faint" }, total + (found.length > MOST_GROUPS ? `, of which the first ${MOST_GROUPS} are shown` : "")), ...cards];
}

function listedPrompts(run) {
  const counts = Object.entries(run.prompt_counts).map(([source, { drawn, never, always }]) => [
    source || "data.train", `${drawn}`, ...[never, always].map((each) => `${each} (${percent(each / drawn)})`),
  ]);
  const list = (kind) => () =>
    card(table(["prompt", "samples", "text", "label"], run.listed[kind].map(([source, row]) => {
      const group = run.groups.find((each) => idOf(each) === idOf({ source, row }));
      return [followButton({ source, row }, rowName({ source, row })), `${run.histories[`${source}:${row}`].scored}`, glimpse(group?.prompt ?? ""), group?.label.slice(0, 60) ?? ""];
    })));
  const lists = ["never", "always"].filter((kind) => run.listed[kind].length);
  return [
    card(table(["source", "prompts drawn", "never solved", "always solved"], counts)),
    ...lists.map((kind) => folded(kind, faint(`The most sampled of those ${kind} solved`), list(kind), { id: kind })),
  ];
}

const controls = Object.fromEntries(["run", "batch", "source", "outcome"].map((name) => [name, html("select", { "aria-label": name })]));
controls.search = html("input", { "aria-label": "search", type: "search", placeholder: "Search the samples" });
const [groupList, promptList] = [html("div", {}), html("div", {})];

function choose(changes) {
  for (const [name, value] of Object.entries(changes)) state.set(name, value);
  if (Object.keys(changes).length) remember();
  const offer = (name, options, usual = options[0]) => {
    controls[name].replaceChildren(...options.map((each) => new Option(each, each)));
    controls[name].hidden = options.length < (name === "source" ? 3 : 2);
    return (controls[name].value = options.includes(state.get(name)) ? state.get(name) : usual);
  };
  const name = offer("run", runs.map((each) => each.name));
  const run = runs.find((each) => each.name === name);
  const chosen = {
    batch: offer("batch", ["all batches", ...run.batches.map((each) => each.title)], run.batches.findLast((each) => each.trained)?.title),
    source: offer("source", ["all sources", ...new Set(run.groups.map((each) => each.source).filter(Boolean))]),
    outcome: offer("outcome", Object.keys(OUTCOMES)),
    search: (controls.search.value = state.get("search") ?? ""),
  };
  const prompt = state.get("prompt") ?? wanted.prompt?.join(":");
  const nothing = ["The journal has no batch. SFT and DPO keep none."];
  groupList.replaceChildren(...(!run.groups.length ? nothing : prompt ? promptHistory(run, prompt) : matches(run, chosen)));
  promptList.replaceChildren(...(Object.keys(run.prompt_counts).length ? listedPrompts(run) : nothing));
}

function samples() {
  for (const [name, control] of Object.entries(controls)) {
    const widens = () => (name === "search" && !state.get("search") ? { batch: "all batches" } : {});
    control[name === "search" ? "oninput" : "onchange"] = () => choose({ [name]: control.value, ...(name === "run" ? {} : { prompt: "" }), ...widens() });
  }
  choose({});
  const hint = "Green is above its group's mean, and red below. The page has a selection: `tandem report --steps 7,20` shows other steps in full.";
  return section("groups", "Samples", html("p", { class: "faint" }, hint), Object.values(controls), groupList);
}

const prompts = () => section("prompts", "Prompts", promptList);
