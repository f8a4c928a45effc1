// Charts of a value by step.

const PLOT = { width: 360, height: 170, left: 46, right: 348, top: 10, bottom: 150 };

function ticks(low, high, smallest = 0) {
  const rough = Math.max((high - low) / 5, smallest);
  const unit = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const [first, last] = [Math.floor(low / unit + 1e-9), Math.ceil(high / unit - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, place) => (first + place) * unit);
}

// Each of `lines` has its points, and may have a run whose restarts are drawn.
function chart(key, lines) {
  const series = lines.map((each, index) => ({ colour: colourOf(index), ...each })).filter((each) => each.points?.length);
  const values = series.flatMap(({ points }) => points.flatMap((point) => point.slice(1)));
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const margin = high > low ? 0 : Math.abs(low) / 2 || 1;
  const shown = /accuracy|pass@|truncated|idle|equal_groups|mfu/.test(key) ? percent : number;
  const levels = ticks(low && low - margin, shown === percent && high <= 1 ? Math.min(1, high + margin) : high + margin);
  const lastStep = Math.max(1, ...series.map(({ run, points }) => Math.max(run?.step ?? 0, points.at(-1)[0])));
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / lastStep;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const upright = (step, kind) => svg("line", { class: kind, x1: x(step), x2: x(step), y1: PLOT.top, y2: PLOT.bottom });
  const path = (points, column) => points.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`).join(" ");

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
    plot.append(...(run?.attempts ?? []).slice(1).filter((each) => each.steps).map((each) => upright(each.steps[0] - 1, "restart")));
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
