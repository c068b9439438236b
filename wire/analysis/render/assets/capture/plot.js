// One flow's PSNs against time. Later marks are drawn over earlier ones.
const MARKS = {
  answer: { name: "| acknowledged", tone: "answer", symbol: "line-ns-open", size: 5 },
  sent: { name: "\u25cf sent", tone: "sent", symbol: "circle", size: 5 },
  marked: { name: "\u25c7 ECN mark", tone: "match", symbol: "diamond-open", size: 7 },
  resent: { name: "\u25a1 resent", tone: "resent", symbol: "square-open", size: 5 },
  nak: { name: "\u25b3 NAK or error", tone: "bad", symbol: "triangle-up-open", size: 10 },
  lost: { name: "\u2715 dropped", tone: "bad", symbol: "x-thin-open", size: 8 },
};
const CELL = 3; // pixels; of like dots that fall into one cell, plotly is given one
const ON_TOP = 5; // pixels; a click this near a fault's mark means it, not the crowd beneath
const plot = { flow: null, chart: null, present: [], absent: "" };

function gatherFlows() {
  for (const flow of packets.flows) Object.assign(flow, { packets: [], troubles: 0, requests: 0 });
  for (let packet = 0; packet < packets.count; packet++) {
    const flow = packets.flows[routeOf(packet).flow];
    if (!flow) continue;
    const { mark } = labelOf(packet);
    flow.packets.push(packet);
    if (mark !== "answer") flow.requests++;
    if (!["answer", "sent", "marked"].includes(mark)) flow.troubles++;
  }
}

// Those of a connection, or of all, the most troubled first.
function flowsOf(id) {
  return packets.flows
    .filter(({ connection, requests }) => requests && (!id || connection === id))
    .sort((a, b) => b.troubles - a.troubles || b.requests - a.requests);
}

function listFlows() {
  const flows = flowsOf(state.connection);
  byId("flow").replaceChildren(...flows.map((flow) => Object.assign(element("option", "", flow.title), { flow })));
  document.body.classList.toggle("plotless", !flows.length);
  showFlow(flows.includes(plot.flow) ? plot.flow : flows[0]);
}

function showFlow(flow) {
  plot.flow = flow;
  byId("flow").selectedIndex = [...byId("flow").options].findIndex((option) => option.flow === flow);
  view.redraw();
}

// A connection that carried no data leaves the plot empty, since another's would pass for its own.
function plotConnection(id) {
  plot.absent = `#${id} carried no data.`;
  if (plot.flow?.connection !== id) showFlow(flowsOf(id)[0]);
}

function extent(chosen, values) {
  let [low, high] = [Infinity, -Infinity];
  for (const packet of chosen) {
    low = Math.min(low, values[packet]);
    high = Math.max(high, values[packet]);
  }
  return [low, high];
}

function flowSpan() {
  if (!plot.flow) return view.whole();
  const [first, last] = (plot.flow.times ??= extent(plot.flow.packets, column.time));
  const room = Math.max((last - first) * 0.03, 500);
  return fitted([first - room, last + room]) ?? view.whole();
}

const placesOf = (dots) => ({ x: dots.map((packet) => column.time[packet]), y: dots.map((packet) => column.position[packet]) });

function dotTrace(mark, dots) {
  const { tone, symbol, size } = MARKS[mark];
  return {
    ...placesOf(dots), name: mark, customdata: dots, mode: "markers", cliponaxis: false, hoverinfo: "text",
    text: dots.map((packet) => literal(`Frame ${column.frame[packet]} at ${timeText(column.time[packet])}: ${summaryOf(packet)}`)),
    marker: { color: colour(tone), symbol, size, line: { width: symbol === "circle" ? 0 : 1.5 } },
  };
}

function drawFlow() {
  const { chart, flow } = plot;
  if (!chart.box.offsetParent) return;
  const [t0, t1] = shownSpan();
  const inSpan = flow?.packets.filter((packet) => column.time[packet] >= t0 && column.time[packet] <= t1) ?? [];
  const [low, high] = inSpan.length ? extent(inSpan, column.position) : [0, 0];
  const room = Math.max((high - low) * 0.06, 0.9);
  const [across, up] = [chart.plot.clientWidth / CELL / (t1 - t0), chart.plot.clientHeight / CELL / (high - low + 2 * room)];
  const cells = Object.fromEntries(Object.keys(MARKS).map((mark) => [mark, new Map()]));
  for (const packet of inSpan) {
    const cell = Math.round((column.time[packet] - t0) * across) * 4096 + Math.round((column.position[packet] - low) * up);
    const taken = cells[labelOf(packet).mark];
    if (!taken.has(cell)) taken.set(cell, packet);
  }
  const index = flow && network.colours.get(`${routeOf(flow.packets[0]).src} to ${routeOf(flow.packets[0]).dst}`);
  MARKS.sent.tone = index === undefined ? "sent" : lineTone(index);
  MARKS.marked.tone = colour(MARKS.sent.tone) === colour("c2") ? "ink" : "match";
  plot.present = Object.keys(MARKS).filter((mark) => cells[mark].size);
  const ring = {
    ...placesOf(ringed()), mode: "markers", cliponaxis: false, hoverinfo: "skip",
    marker: { color: colour("ink"), symbol: "circle-open", size: 17 },
  };
  const isNew = !chart.plot.on;
  chart.draw([...plot.present.map((mark) => dotTrace(mark, [...cells[mark].values()])), ring], {
    hovermode: "closest", hoverdistance: 12, xaxis: timeAxis(chart.plot),
    yaxis: { range: [low - room, high + room], tickformat: ",d", visible: Boolean(flow), ...(high - low < 6 && { dtick: 1 }) },
  });
  if (isNew) chart.plot.on("plotly_click", clickDot);
}

function ringed() {
  const [{ packet }, [from, to]] = [state, shownSpan()];
  const isHere = packet >= 0 && plot.flow && packets.flows[routeOf(packet).flow] === plot.flow;
  return isHere && column.time[packet] >= from && column.time[packet] <= to ? [packet] : [];
}

// The plot follows the chosen packet to its flow and its time, and keeps its scale.
function followInPlot(packet) {
  const { flow: index, connection } = routeOf(packet);
  const [flow, before] = [packets.flows[index], plot.flow];
  if (flow?.requests && flow !== plot.flow) showFlow(flow);
  else if (connection) plotConnection(connection);
  const drawn = plot.chart.plot.data;
  if (moveCursor(column.time[packet]) || plot.flow !== before || !drawn) return;
  const { x, y } = placesOf(ringed());
  Plotly.restyle(plot.chart.plot, { x: [x], y: [y] }, [drawn.length - 1]);
}

function clickDot({ points: [{ x, y, xaxis, yaxis, customdata }] }) {
  const apart = (packet) => Math.hypot(xaxis.l2p(column.time[packet]) - xaxis.l2p(x), yaxis.l2p(column.position[packet]) - yaxis.l2p(y));
  const faults = plot.chart.plot.data.filter(({ name }) => name === "nak" || name === "lost").flatMap((trace) => trace.customdata);
  choose(faults.filter((packet) => apart(packet) <= ON_TOP).sort((a, b) => apart(a) - apart(b))[0] ?? customdata, true);
}

// To the next or the previous dot.
function stepInFlow(way) {
  const dots = plot.flow?.packets ?? [];
  const at = way > 0 ? bisect(dots, state.packet + 1) : bisect(dots, state.packet) - 1;
  if (dots.length) choose(dots[clamp(at, 0, dots.length - 1)], true);
}

function startPlot() {
  gatherFlows();
  const key = (mark) => Object.assign(element("span", "", MARKS[mark].name), { style: `--tone: var(--${MARKS[mark].tone})` });
  const caption = () => (plot.flow ? [element("b", "", plot.flow.unit), ...plot.present.map(key)] : [plot.absent]);
  plot.chart = makeChart({ margin: { l: 64, r: 30, t: 8, b: 22 }, caption });
  byId("chart").append(plot.chart.box);
  byId("flow").onchange = ({ target }) => {
    showFlow(target.selectedOptions[0].flow);
    writeAddress();
  };
}
