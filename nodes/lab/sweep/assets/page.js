// Draws what page.py gives. A row is one point of one line, and holds a spread for each column.
const DOTS = 50; // runs of one row that are drawn; its bar covers all of them
const LABEL_PIXELS = 7; // of a character
const WIDE_RANGE = 100; // values that differ by this factor start out on a logarithmic axis
const TIME_UNITS = [["s", 1e9], ["ms", 1e6], ["\u00b5s", 1e3], ["ns", 1]];
const sweep = { lines: [], charts: [], places: [], sorted: [] };

const exact = (number) => number.toLocaleString("en", { maximumSignificantDigits: 12 });
const unitOf = ({ is_time: isTime }, largest) => (isTime && (TIME_UNITS.find(([, size]) => largest >= size) ?? TIME_UNITS.at(-1))) || ["", 1];
const nearest = (x) => sweep.sorted.reduce((a, b) => (Math.abs(b - x) < Math.abs(a - x) ? b : a));
const placeOf = (row) => sweep.places[row.value];

// Quantities lie where they belong on the axis, and words one step apart.
function placeValues() {
  const scaled = byId("logarithmic").checked ? data.amounts.map(Math.log10) : data.amounts;
  sweep.places = scaled ?? [...data.values.keys()];
  sweep.sorted = sweep.places.toSorted((a, b) => a - b);
  const [low, high] = [sweep.sorted[0], sweep.sorted.at(-1)];
  const room = scaled && high > low ? (high - low) * 0.06 : 0.5;
  Object.assign(view, { whole: () => [low - room, high + room], least: Math.min(room / 1e4, 0.5) });
}

// Of those that would overprint, the first stays. Each has an `x` and a `text`.
function apart(labels, pixels) {
  let free = -Infinity;
  return labels.toSorted((a, b) => a.x - b.x).filter(({ x, text }) => {
    const half = ((text.length + 1) * LABEL_PIXELS) / 2;
    const fits = x >= shownSpan()[0] && x <= shownSpan()[1] && x * pixels - half >= free;
    if (fits) free = x * pixels + half;
    return fits;
  });
}

function lineTraces({ rows, index }, at, size, shift) {
  const sorted = rows.toSorted((a, b) => placeOf(a) - placeOf(b));
  const [low, median, high] = [0, 1, 2].map((part) => sorted.map(({ spreads }) => spreads[at] && spreads[at][part] / size));
  const x = sorted.map((row) => placeOf(row) + shift);
  const { color } = lineStyle(index);
  const dots = sorted.flatMap((row) => row.runs.filter(({ ok, numbers }) => ok && numbers[at] !== null).slice(0, DOTS).map((run) => [placeOf(row) + shift, run.numbers[at] / size]));
  return [
    { name: "range", x: x.flatMap((one) => [one, one, null]), y: low.flatMap((one, row) => [one, high[row], null]), mode: "lines", line: { color, width: 7 }, opacity: 0.25 },
    { name: "runs", x: dots.map(([one]) => one), y: dots.map(([, one]) => one), mode: "markers", marker: { color, size: 4, opacity: 0.6 } },
    { name: "median", x, y: median, mode: "lines+markers", cliponaxis: false, line: lineStyle(index), marker: { color, size: 8 } },
  ];
}

function drawChart(chart, at) {
  const lines = view.lines.size ? sweep.lines.filter(({ name }) => view.lines.has(name)) : sweep.lines;
  const pixels = (chart.plot.clientWidth - chart.margin.l - chart.margin.r) / (shownSpan()[1] - shownSpan()[0]);
  // Side by side, so that the lines' bars do not hide each other.
  const step = data.rows.some(({ runs }) => runs.length > 1) ? Math.min(5, 20 / lines.length) / pixels : 0;
  const ticks = apart(data.values.map((value, index) => ({ x: sweep.places[index], text: shortened(value, 16) })), pixels);
  const failed = [...Map.groupBy(lines.flatMap(({ rows }) => rows).filter((row) => row.failed), placeOf)]
    .map(([x, rows]) => ({ x, text: `\u00d7 ${counted(rows.reduce((sum, row) => sum + row.failed, 0))}` }));
  const spelled = apart(failed, pixels);
  const scale = byId("logarithmic").checked ? " (logarithmic)" : "";
  chart.draw(lines.flatMap((line, place) => lineTraces(line, at, chart.size, (place - (lines.length - 1) / 2) * step)), {
    xaxis: { tickvals: ticks.map(({ x }) => x), ticktext: ticks.map(({ text }) => literal(text)), title: { text: literal(shortened(data.key, 48)) + scale, font: { size: 12 }, standoff: 4 } },
    yaxis: { rangemode: "tozero", exponentformat: "SI", minexponent: 4, separatethousands: true },
    annotations: failed.map((one) => ({
      x: one.x, text: spelled.includes(one) ? one.text : "\u00d7", yref: "paper", y: 1, yanchor: "bottom", showarrow: false, font: { color: colour("bad") },
    })),
  }, lines);
}

function columnChart(column, at) {
  const largest = data.rows.reduce((most, { spreads }) => Math.max(most, ...(spreads[at] ?? []).map(Math.abs)), 0);
  const [unit, size] = unitOf(column, largest);
  const valueText = (x) => `${data.key}=${data.values[sweep.places.indexOf(x)]}`;
  const chart = makeChart({
    margin: { l: 56, r: 16, t: 20, b: 42 }, lines: sweep.lines, pick: moveCursor, snap: nearest,
    caption: (x) => [element("b", "", column.name), unit && ` (${unit})`, x === null || !data.key ? "" : ` at ${valueText(x)}`],
    read: ({ rows }, x) => {
      const row = rows.find((one) => placeOf(one) === x);
      if (!row) return "";
      const [low, median, high] = (row.spreads[at] ?? []).map((number) => exact(number / size));
      const figures = median && `${median}${unit && ` ${unit}`}${low === high ? "" : ` (${low} to ${high})`}`;
      return [figures, row.failed && `${counted(row.failed)} failed`].filter(Boolean).join(", ") || "no value";
    },
  });
  byId("plots").append(chart.box);
  return Object.assign(chart, { size });
}

function drawTables() {
  const keys = data.heading.length - data.columns.length - 1;
  const amountOf = (row) => (data.amounts ? data.amounts[row.value] : row.cells[0]);
  const sortKey = (at) => (row) => {
    if (at < keys) return at ? row.cells[at] : amountOf(row);
    return at === keys ? row.passed : row.spreads[at - keys - 1]?.[1];
  };
  const columns = data.heading.map((title, at) => ({ title, value: sortKey(at), show: ({ cells }) => cells[at] }));
  byId("table").append(sortableTable(columns, data.rows, (line, { failed }) => line.classList.toggle("error", failed > 0)));
  byId("failures").hidden = !data.failures.length;
  for (const [which, why, replay] of data.failures) {
    byId("failures").append(element("div", "", element("b", "", which), element("p", "", why), copyLine(replay)));
  }
  byId("runs").append(sortableTable([
    ...columns.slice(0, keys),
    { title: "seed", value: ({ seed }) => seed },
    { title: "ok", value: ({ ok }) => (ok ? "yes" : "no") },
    ...data.columns.map(({ name }, at) => ({ title: name, value: ({ numbers }) => numbers[at], show: ({ numbers }) => (numbers[at] === null ? null : exact(numbers[at])) })),
    { title: "replay", value: ({ replay }) => replay, show: ({ replay }) => copyLine(replay) },
  ], data.rows.flatMap((row) => row.runs.map((run) => ({ ...row, ...run }))), (line, { ok }) => line.classList.toggle("error", !ok)));
}

function step(way) {
  const at = view.cursor === null ? (way > 0 ? 0 : Infinity) : sweep.sorted.indexOf(nearest(view.cursor)) + way;
  moveCursor(sweep.sorted[clamp(at, 0, sweep.sorted.length - 1)]);
}

function readAddress() {
  const [box, scale] = [byId("logarithmic"), new URLSearchParams(location.hash.slice(1)).get("scale")];
  const isWide = !byId("scale").hidden && Math.max(...data.amounts) >= WIDE_RANGE * Math.min(...data.amounts);
  box.checked = !byId("scale").hidden && (scale ? scale === "log" : isWide);
  placeValues();
  readView();
  if (view.cursor !== null) view.cursor = nearest(view.cursor);
  changed();
}

openPage(() => {
  sweep.lines = [...Map.groupBy(data.rows, ({ line }) => line || "median")].map(([name, rows], index) => ({ name, rows, index }));
  sweep.charts = data.columns.map(columnChart);
  byId("scale").hidden = !(data.amounts?.length > 2 && data.amounts.every((amount) => amount > 0));
  byId("logarithmic").onchange = () => {
    placeValues();
    view.cursor = null;
    zoom(null);
  };
  view.redraw = () => sweep.charts.forEach(drawChart);
  view.named = () => (byId("scale").hidden ? {} : { scale: byId("logarithmic").checked ? "log" : "linear" });
  drawTables();
  startView(() => ({ ArrowLeft: () => step(-1), ArrowRight: () => step(1) }));
  window.addEventListener("hashchange", readAddress);
  readAddress();
});
