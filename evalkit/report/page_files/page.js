"use strict";

const LABELLED_POINTS = 12;
const DECADES = { type: "log", dtick: 1, exponentformat: "power" };

function colour(name) {
  // Plotly takes neither variables nor light-dark(), so the browser resolves them.
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

// Plotly reads a little HTML in every label.
function plain(text, most = 80) {
  const short = text.length > most ? `${text.slice(0, most - 1)}\u2026` : text;
  return short.replace(/[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, "\ufffd")
    .replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function axis(title, more = {}) {
  const line = colour("line");
  return { title: { text: title, standoff: 6 }, gridcolor: line, zerolinecolor: line, automargin: true, ...more };
}

function upright(x, text) {
  const line = { color: colour("dim"), width: 1.5, dash: "dash" };
  const label = { text, textposition: "start", textangle: 0, xanchor: "right", yanchor: "bottom", font: { color: colour("dim") } };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line, label };
}

// Returns a range with some room around the values.
function span(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = 0.12 * (high - low || Math.abs(high) || 1);
  return [low - room, high + room];
}

// Gives each label a corner of its point where it covers no other. One that finds none is left out.
function placeLabels(labels, xRange, yRange, width, height) {
  const [wide, tall, letter, line, gap] = [width - 80, height - 85, 7, 16, 5];
  const spots = labels.map(({ x, y }) => [wide * (x - xRange[0]) / (xRange[1] - xRange[0]), tall * (y - yRange[0]) / (yRange[1] - yRange[0])]);
  const taken = spots.map(([x, y]) => [x - gap, x + gap, y - gap, y + gap]);
  const isFree = (box) => box[0] >= 0 && box[1] <= wide && taken.every((t) => box[1] <= t[0] || box[0] >= t[1] || box[3] <= t[2] || box[2] >= t[3]);
  return labels.length > LABELLED_POINTS ? [] : labels.flatMap((label, number) => {
    const [x, y] = spots[number], length = letter * label.text.length;
    for (const rise of [gap, -gap - line, gap + line, -gap - 2 * line, gap + 2 * line, -gap - 3 * line]) {
      for (const shift of [gap, -gap - length]) {
        const box = [x + shift, x + shift + length, y + rise, y + rise + line];
        if (!label.text || !isFree(box) || box[2] < 0 || box[3] > tall) continue;
        taken.push(box);
        const pointer = { showarrow: true, arrowhead: 0, arrowwidth: 0.7, arrowcolor: colour("dim"), standoff: gap };
        return [{ ...label, ...pointer, ax: Math.sign(shift) * gap, ay: -rise, borderpad: 0, xanchor: shift > 0 ? "left" : "right", yanchor: "bottom" }];
      }
    }
    return [];
  });
}

function tradeoff({ points, budgets, unit, metric, bySize, baselineSize }, width, height) {
  const rise = (p) => (bySize ? p.size / 1e6 : p.speedup);
  const top = (p) => (bySize ? null : p.speedup_high) ?? rise(p);
  const bottom = (p) => (bySize ? null : p.speedup_low) ?? rise(p);
  const baseline = bySize ? (baselineSize ?? points[0].size) / 1e6 : 1;
  const suffix = bySize ? " MB" : "x";
  // One ruinous variant must not squeeze the others into a corner: it waits at the edge.
  const edge = 4 * Math.max(...budgets, unit === "nats" ? 0.001 : 0.25);
  const place = (p) => Math.min(p.loss, edge);
  const far = (p) => p.loss > edge;
  // A bound that is missing, or out of sight, runs to the edge and ends in an arrow.
  const leftEdge = Math.min(-edge / 2, ...points.map((p) => 1.2 * p.loss));
  const right = (p) => (far(p) ? edge : Math.min(p.loss_high ?? Infinity, edge));
  const left = (p) => (far(p) ? edge : Math.max(p.loss_low ?? -Infinity, leftEdge));
  const bars = (above, below) => ({ symmetric: false, thickness: 1.2, width: 3, array: above, arrayminus: below });
  const frontier = points.filter((p) => p.frontier && !bySize).sort((a, b) => a.loss - b.loss);
  const traces = frontier.length < 2 ? [] : [{
    name: "frontier", x: frontier.map(place), y: frontier.map(rise), mode: "lines",
    line: { color: colour("dim"), width: 1, dash: "dot" }, hoverinfo: "skip",
  }];
  const symbols = { APPROVED: "circle", INCONCLUSIVE: "diamond", REJECTED: "x" };
  for (const [verdict, symbol] of Object.entries(symbols)) {
    const group = points.filter((p) => p.verdict === verdict);
    const color = colour(verdict);
    if (group.length) traces.push({
      name: verdict, x: group.map(place), y: group.map(rise), cliponaxis: false, mode: "markers",
      marker: { color, size: 10, symbol: group.map((p) => (far(p) ? "triangle-right" : symbol)) },
      error_x: { ...bars(group.map((p) => right(p) - place(p)), group.map((p) => place(p) - left(p))), color },
      error_y: { ...bars(group.map((p) => top(p) - rise(p)), group.map((p) => rise(p) - bottom(p))), color },
      hoverinfo: "text",
      hovertext: group.map((p) => `${plain(p.label)}<br>${rise(p).toFixed(bySize ? 1 : 2)}${suffix}, loss ${p.loss.toFixed(unit === "nats" ? 4 : 2)}${unit}`),
    });
  }
  const open = points.filter((p) => !far(p)).flatMap((p) => [[p, right(p), edge, "right"], [p, left(p), leftEdge, "left"]]).filter(([, end, limit]) => end === limit);
  if (open.length) traces.push({
    name: "unbounded, or off the scale", x: open.map(([, end]) => end), y: open.map(([p]) => rise(p)), mode: "markers", hoverinfo: "skip",
    marker: { color: open.map(([p]) => colour(p.verdict)), size: 11, symbol: open.map(([, , , way]) => `triangle-${way}-open`) },
  });
  const smallest = points.filter((p) => bySize && p.smallest);
  if (smallest.length) traces.push({
    name: "smallest approved", x: smallest.map(place), y: smallest.map(rise), mode: "markers", hoverinfo: "skip",
    marker: { color: colour("APPROVED"), size: 22, symbol: "circle-open", line: { width: 2 } },
  });
  const xRange = span([0, ...budgets, ...points.flatMap((p) => [left(p), right(p)])]);
  const yRange = span([baseline, ...points.flatMap((p) => [bottom(p), top(p)])]);
  const name = (p) => plain(p.label, width < 500 ? 16 : 40) + (far(p) ? ` (+${p.loss.toPrecision(3)})` : "");
  const level = { type: "line", xref: "paper", x0: 0, x1: 1, y0: baseline, y1: baseline, line: { color: colour("dim"), width: 1 } };
  return [traces, {
    xaxis: axis(`loss in ${plain(metric)}, ${unit}`, { range: xRange }), yaxis: axis(bySize ? "size" : "speedup", { ticksuffix: suffix, range: yRange }),
    annotations: placeLabels(points.map((p) => ({ x: place(p), y: rise(p), text: name(p) })), xRange, yRange, width, height),
    shapes: [level, ...budgets.slice(0, 6).map((budget, number) => upright(budget, `${number ? "" : "budget "}${budget}${unit} `))],
    showlegend: true,
  }];
}

function models({ points, metric, unit }, width, height) {
  const symbols = { baseline: "star", APPROVED: "circle", INCONCLUSIVE: "diamond-open", REJECTED: "x" };
  // One ruinous variant must not squeeze the others together: it waits at the edge.
  const kept = points.filter((p) => p.verdict !== "REJECTED").map((p) => p.score);
  const room = (Math.max(...kept) - Math.min(...kept)) / 2 || 1;
  const place = (p) => Math.min(Math.max(p.score, Math.min(...kept) - room), Math.max(...kept) + room);
  const traces = [...new Set(points.map((p) => p.model))].map((model) => {
    const ofModel = points.filter((p) => p.model === model);
    return {
      name: plain(model), x: ofModel.map((p) => p.speed), y: ofModel.map(place), cliponaxis: false, mode: "markers",
      marker: { size: 12, symbol: ofModel.map((p) => symbols[p.verdict]) }, hoverinfo: "text",
      hovertext: ofModel.map((p) => `${plain(p.variant)}: ${p.verdict}<br>${p.score.toFixed(2)} at ${p.speed.toPrecision(3)}`),
    };
  });
  const [xRange, yRange] = [[0, span(points.map((p) => p.speed))[1]], span(points.map(place))];
  const name = (p) => (p.variant === "none" ? "" : plain(p.variant, width < 500 ? 16 : 40)) + (place(p) === p.score ? "" : ` (${p.score.toPrecision(3)})`);
  return [traces, {
    xaxis: axis(plain(unit), { range: xRange }), yaxis: axis(plain(metric), { range: yRange }), showlegend: true,
    annotations: placeLabels(points.map((p) => ({ x: p.speed, y: place(p), text: name(p) })), xRange, yRange, width, height),
  }];
}

function groups({ parts, unit }) {
  const places = parts.map((_, number) => number);
  const bar = {
    type: "bar", orientation: "h", y: places, x: parts.map((p) => p.loss), hoverinfo: "text",
    marker: { color: parts.map((p) => colour(p.loss > 0 ? "REJECTED" : "accent")) },
    hovertext: parts.map((p) => `${plain(p.name)}: ${p.samples} samples<br>${p.baseline.toFixed(2)} to ${p.variant.toFixed(2)}`),
  };
  const names = { tickvals: places, ticktext: parts.map((p) => plain(p.name, 16)), autorange: "reversed", showgrid: false, zeroline: false };
  return [[bar], { xaxis: axis(`loss, ${unit}`), yaxis: axis("", names) }];
}

function positions(stretches) {
  const bar = {
    type: "bar", x: stretches.map((s) => `${s.first}-${s.last}`), y: stretches.map((s) => s.kl), hoverinfo: "text",
    marker: { color: colour("accent") }, hovertext: stretches.map((s) => `${s.kl.toPrecision(2)} on ${s.tokens} tokens`),
  };
  return [[bar], { xaxis: axis("position, in tokens", { type: "category" }), yaxis: axis("nats") }];
}

function pairs(seconds) {
  const side = (name, column, tone) => ({
    name, x: seconds.map((_, number) => number + 1), y: seconds.map((pair) => 1e3 * pair[column]),
    mode: "lines+markers", line: { color: colour(tone), width: 1 }, marker: { size: 5 },
  });
  const layout = { xaxis: axis("pair"), yaxis: axis("ms", { rangemode: "tozero" }), showlegend: true };
  return [[side("baseline", 0, "dim"), side("variant", 1, "accent")], layout];
}

function ladder(candidates) {
  const trace = (name, group, speed, style) => ({
    name, x: group.map((c) => Math.max(c.kl, 1e-6)), y: group.map((c) => c[speed]), hoverinfo: "text",
    hovertext: group.map((c) => plain(c.variant)), ...style,
  });
  const scored = candidates.filter((c) => c.speedup);
  return [[
    trace("sum of savings", candidates, "estimated_speedup", { mode: "lines+markers", line: { color: colour("dim"), dash: "dot", width: 1 } }),
    trace("on the task", scored, "speedup", { mode: "markers", marker: { color: colour("accent"), size: 10 } }),
  ], { xaxis: axis("KL divergence", DECADES), yaxis: axis("speedup", { ticksuffix: "x" }), showlegend: true }];
}

function blocks({ blocks: rows, tolerance }) {
  const shown = rows.filter((row) => !row.error).slice(0, 20);
  const places = shown.map((_, number) => number);
  const dots = (name, key, tone, symbol) => ({
    name, y: places, x: shown.map((row) => row[key] && Math.max(row[key], 1e-7)), mode: "markers",
    marker: { color: colour(tone), size: 9, symbol },
  });
  const names = shown.map((row) => plain(row.block.split(".").slice(-3).join("."), 24));
  return [[dots("where it enters", "entry_error", "dim", "circle-open"), dots("at the output", "output_error", "accent", "circle")], {
    xaxis: axis("relative error", DECADES), showlegend: true,
    yaxis: axis("", { tickvals: places, ticktext: names, autorange: "reversed", zeroline: false }),
    shapes: [upright(tolerance, "per-op tolerance ")],
  }];
}

function climb(tries) {
  const styles = { promising: ["accent", "circle"], too_slow: ["dim", "circle-open"], too_lossy: ["INCONCLUSIVE", "diamond"], broken: ["REJECTED", "x"] };
  const figures = (t) => (t.speedup ? `<br>${t.speedup.toFixed(2)}x` : "") + (t.budget_used === null ? "" : `, ${(100 * t.budget_used).toFixed(0)}&#37; of the budget`);
  let best = null;
  const record = tries.map((t) => (best = t.status === "promising" ? Math.max(best, t.score) : best));
  const traces = [{ name: "best so far", x: tries.map((t) => t.number), y: record, mode: "lines", line: { color: colour("accent"), width: 1.5, shape: "hv" }, hoverinfo: "skip" }];
  for (const [status, [tone, symbol]] of Object.entries(styles)) {
    const group = tries.filter((t) => t.status === status);
    if (group.length) traces.push({
      name: status, x: group.map((t) => t.number), y: group.map((t) => t.score), mode: "markers", cliponaxis: false, hoverinfo: "text",
      marker: { color: colour(tone), size: tries.length > 100 ? 5 : 9, symbol }, hovertext: group.map((t) => `${t.number}: ${plain(t.variant)}${figures(t)}`),
    });
  }
  return [traces, { xaxis: axis("try", tries.length < 12 ? { dtick: 1 } : {}), yaxis: axis("score", { rangemode: "tozero" }), showlegend: true }];
}

const drawn = new Set();

function draw(element) {
  const make = { tradeoff, models, groups, positions, pairs, ladder, blocks, climb }[element.dataset.kind];
  const [traces, layout] = make(JSON.parse(element.dataset.plot), element.clientWidth, element.clientHeight);
  const clear = "rgba(0,0,0,0)";
  Plotly.react(element, traces, {
    paper_bgcolor: clear, plot_bgcolor: clear, showlegend: false, dragmode: false,
    font: { color: colour("ink"), family: "system-ui, sans-serif" }, margin: { l: 10, r: 14, t: 14, b: 10 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" }, ...layout,
  }, { responsive: true, displayModeBar: false });
  drawn.add(element);
}

// A report may hold thousands of plots, so each is drawn when it comes near.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting && !drawn.has(target)) draw(target);
}, { rootMargin: "1500px" });
for (const element of document.querySelectorAll(".plot")) watcher.observe(element);

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => drawn.forEach(draw));
document.getElementById("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = isDark ? "light" : "dark";
  drawn.forEach(draw);
});

function sortBy(header) {
  const ascending = header.ariaSort !== "ascending";
  const body = header.closest("table").tBodies[0];
  const isText = header.cellIndex === 0 || !header.nextElementSibling;
  const key = (row) => row.cells[header.cellIndex].dataset.key;
  const compare = (a, b) => (isText ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
  for (const other of header.parentElement.cells) other.ariaSort = "none";
  header.ariaSort = ascending ? "ascending" : "descending";
  // What was not measured goes last, in either direction.
  const rows = [...body.rows].sort((a, b) =>
    (key(a) === "") - (key(b) === "") || compare(key(a), key(b)) * (ascending ? 1 : -1));
  body.append(...rows);
}

document.addEventListener("click", ({ target }) => {
  const header = target.closest(".sortable th");
  const link = target.closest("a[href^='#v']");
  if (header) sortBy(header);
  if (link) document.getElementById(link.hash.slice(1)).open = true;
});
