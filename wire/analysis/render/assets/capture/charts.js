// A timed network's timeline. A value holds until the next point, and the last to the run's end.
const PAUSE_ROW = 17; // pixels

const valueAt = ({ times, values }, time) => values[bisect(times, Math.floor(time) + 1) - 1] ?? 0;

// The points that bear on the shown span, cut to its ends.
function inView(line) {
  const [from, to] = shownSpan();
  const [first, last] = [bisect(line.times, from + 1), bisect(line.times, to)];
  const y = [valueAt(line, from), ...line.values.slice(first, last)];
  return { x: [from, ...line.times.slice(first, last), to], y: [...y, y.at(-1)] };
}

function areaOf(line) {
  const { x, y } = inView(line);
  return y.slice(0, -1).reduce((sum, value, at) => sum + value * (x[at + 1] - x[at]), 0);
}

// A bin's count stands at its start, so one that starts with the span belongs to it.
const countInView = (line) => valueAt(line, shownSpan()[1]) - valueAt(line, shownSpan()[0] - 1);
const COUNT = { unit: "packets so far", scale: 1, text: (count) => counted(count), summary: "the count in view", over: countInView };
const QUANTITIES = {
  rates: {
    title: "Sending rate", unit: "Gbit/s", scale: 1e-9, text: (rate) => `${counted(rate / 1e9, 3)} Gbit/s`,
    summary: "the mean in view", over: (line) => areaOf(line) / (shownSpan()[1] - shownSpan()[0]),
  },
  queues: {
    title: "Queue", field: "peak_queue_bytes", unit: "KiB", scale: 1 / 1024, text: (bytes) => `${counted(bytes)} B`,
    summary: "the peak in view", over: (line) => Math.max(...inView(line).y),
  },
  pauses: {
    title: "Paused", field: "paused_ns", unit: "a row for each port",
    text: (share) => (share === 1 ? "paused" : share ? `${counted(100 * share)}% paused` : "not paused"),
    summary: "the time in view", over: areaOf, overText: (time) => `${counted(time / 1000, 1)} \u00b5s`,
  },
  marks: { title: "ECN marks", field: "marks", ...COUNT },
  drops: { title: "Drops", field: "drops", ...COUNT },
};

function timelineChart(kind, series) {
  const { title, unit, field, text, summary, over, overText = text } = QUANTITIES[kind];
  const lines = Object.entries(series).map(([name, points]) => ({
    name, index: colourOf(name), times: points.map(([time]) => time), values: points.map(([, value]) => value),
  }));
  // A timeline keeps only the largest lines, but the tables have them all.
  const { flows, ports } = data.network;
  const all = field ? ports.filter((port) => port[field]).length : new Set([...flows.map(flowName), ...Object.keys(series)]).size;
  const which = lines.length < all ? `, the ${lines.length === 1 ? "" : `${lines.length} `}largest of ${all}` : "";
  const chart = makeChart({
    margin: { l: Object.keys(data.network.timeline.pauses ?? {}).length ? 108 : 52, r: 26, t: 6, b: 22 }, lines, pick: moveCursor, snap: Math.round,
    caption: (time) => [element("b", "", title), ` (${unit}${which}). Figures: ${time === null ? summary : `at ${timeText(time)}`}`],
    read: (line, time) => (time === null ? overText(over(line)) : text(valueAt(line, time))),
  });
  chart.box.id = kind;
  return Object.assign(chart, { kind, lines });
}

function stepTraces(lines, scale) {
  return lines.map((line) => {
    const { x, y } = inView(line);
    return { x, y: y.map((value) => value * scale), mode: "lines", line: { ...lineStyle(line.index), shape: "hv" } };
  });
}

// Pauses are all or nothing, so as lines they would hide each other.
function pauseTraces(lines) {
  return lines.map((line, row) => {
    const { x, y } = inView(line);
    const floor = lines.length - 1 - row - 0.4;
    return {
      x: [x[0], ...x, x.at(-1)], y: [floor, ...y.map((share) => floor + 0.8 * share), floor],
      mode: "lines", fill: "toself", fillcolor: colour(lineTone(line.index)), line: { shape: "hv", width: 0 },
    };
  });
}

function drawTimeline(chart, wanted) {
  const chosen = chart.lines.filter(({ name }) => wanted.has(name));
  const lines = chosen.length ? chosen : chart.lines;
  const shapes = (data.network.outages ?? []).map(({ start_ns: x0, end_ns: x1, state: how }) => ({
    type: "rect", x0, x1: x1 ?? view.whole()[1], yref: "paper", y0: 0, y1: 1, layer: "below",
    fillcolor: colour(how === "down" ? "bad" : "resent"), opacity: 0.12, line: { width: 0 },
  }));
  const layout = { shapes, xaxis: timeAxis(chart.plot), yaxis: { rangemode: "tozero", tickformat: ",~f" } };
  if (chart.kind !== "pauses") {
    chart.draw(stepTraces(lines, QUANTITIES[chart.kind].scale), layout, lines);
    return;
  }
  chart.plot.style.height = `${PAUSE_ROW * lines.length + chart.margin.t + chart.margin.b + 8}px`;
  const ticktext = lines.map(({ name }) => literal(shortened(name, 17))).reverse();
  layout.yaxis = { range: [-0.6, lines.length - 0.4], tickvals: [...lines.keys()], ticktext, showgrid: false };
  chart.draw(pauseTraces(lines), layout, lines);
}

// A run may stand still for most of its time, as after a deadlock. Then this is its busy start.
function busySpan() {
  const lastChange = ({ times, values }) => times[values.findLastIndex((value, at) => value !== (values[at - 1] ?? 0))] ?? 0;
  const last = Math.max(0, ...network.charts.flatMap(({ lines }) => lines.map(lastChange)));
  return last && last < view.whole()[1] / 4 ? fitted([0, 1.5 * last]) : null;
}

function stepInTime(way) {
  const [from, to] = shownSpan();
  const next = view.cursor === null ? (way > 0 ? from : to) : view.cursor + way * Math.max((to - from) / 100, 1);
  moveCursor(clamp(Math.round(next), ...view.whole()));
}
