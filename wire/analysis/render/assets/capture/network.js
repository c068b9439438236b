// The network's tab: its picture, its charts, and the tables of result.json.
const network = { colours: new Map(), hosts: new Set(), charts: [], layout: null };

const flowName = ({ sender, receiver }) => `${sender} to ${receiver}`;
const portName = ({ device, peer }) => `${device} to ${peer}`;
const figureColumn = (title, key, unit = 1, digits = 0, absent = "\u2013") => ({
  title, value: (row) => row[key], show: (row) => ((row[key] ?? null) === null ? absent : counted(row[key] / unit, digits)),
});
const timeColumn = (title, key, absent) => figureColumn(`${title} (\u00b5s)`, key, 1000, 3, absent);
const nameColumn = (title, nameOf) => ({
  title, value: nameOf,
  show: (row) => element("button", "", network.colours.has(nameOf(row)) ? swatch(colourOf(nameOf(row))) : "", nameOf(row)),
});
const optional = (column) => ({ ...column, optional: true }); // left out where no row has it
const FLOW_COLUMNS = [
  nameColumn("flow", flowName),
  { title: "QP", value: ({ qp }) => qp, show: ({ qp }) => `0x${qp.toString(16)}` },
  figureColumn("bytes", "bytes"),
  timeColumn("start", "start_ns"),
  timeColumn("completion", "completion_ns", "unfinished"),
  figureColumn("goodput (Gbit/s)", "goodput_bps", 1e9, 3),
  optional(figureColumn("slowdown", "slowdown", 1, 2)),
  optional(figureColumn("priority", "priority")),
  optional({ title: "path", value: ({ path }) => path?.join(", ") || null }),
];
const PORT_COLUMNS = [
  nameColumn("port", portName),
  { title: "rate (Gbit/s)", value: (port) => port.rate_bps, show: (port) => `${port.rate_bps / 1e9}` },
  figureColumn("bytes sent", "tx_bytes"),
  figureColumn("peak queue (B)", "peak_queue_bytes"),
  timeColumn("paused", "paused_ns"),
  figureColumn("pauses sent", "pauses_sent"),
  figureColumn("marks", "marks"),
  figureColumn("drops", "drops"),
  optional(figureColumn("watchdog trips", "watchdog_trips")),
];
const OUTAGE_COLUMNS = [
  { title: "link or switch", value: ({ name }) => name },
  { title: "state", value: ({ state: how, rate_bps: rate }) => (rate ? `${how}, ${rate / 1e9} Gbit/s` : how) },
  timeColumn("from", "start_ns"),
  timeColumn("until", "end_ns", "the end"),
  figureColumn("drops", "drops"),
  { title: "rule", value: ({ rule }) => rule },
];

// A port from or to a node has the colour of the node's flow, if it has just one.
function colourOf(name) {
  const { colours } = network;
  if (!colours.has(name)) {
    const port = data.network.ports.find((one) => portName(one) === name);
    const own = new Set(data.network.flows.filter(({ sender, receiver }) => sender === port?.device || receiver === port?.peer).map(flowName));
    colours.set(name, own.size === 1 ? colourOf([...own][0]) : new Set(colours.values()).size);
  }
  return colours.get(name);
}

function portsOn(flow) {
  const hops = [flow.sender, ...(flow.path ?? []), flow.receiver];
  return hops.length > 2 ? [...hops.slice(1).map((peer, at) => `${hops[at]} to ${peer}`), `into ${flow.receiver}`] : [];
}

// Isolating a flow keeps the ports on its path, and isolating a port keeps the flows through it.
function linesWith(name) {
  const { flows, ports } = data.network;
  const ofNode = ports.filter((port) => portName(port) === name && network.hosts.has(port.device));
  return new Set([
    name,
    ...ofNode.map(({ device }) => `into ${device}`),
    ...flows.flatMap((flow) => (flowName(flow) === name ? portsOn(flow) : portsOn(flow).includes(name) ? [flowName(flow)] : [])),
  ]);
}

function drawNetwork() {
  const wanted = new Set([...view.lines].flatMap((name) => [...linesWith(name)]));
  drawTopology(byId("topology"));
  for (const chart of network.charts) drawTimeline(chart, wanted);
  for (const row of byId("network").querySelectorAll("tr[data-line]")) row.classList.toggle("current", view.lines.has(row.dataset.line));
}

function resultTable(id, title, columns, rows, nameOf) {
  if (!rows.length) return "";
  const dress = (line, row) => {
    line.onclick = () => getSelection().isCollapsed && isolate(nameOf(row));
    line.dataset.line = nameOf(row);
    line.classList.toggle("current", view.lines.has(nameOf(row)));
  };
  const filled = columns.filter((one) => !one.optional || rows.some((row) => one.value(row)));
  return Object.assign(element("div", "", element("h2", "", title), sortableTable(filled, rows, nameOf && dress)), { id });
}

function startNetwork() {
  const { flows, ports, timeline, hosts, outages = [] } = data.network;
  network.hosts = new Set(hosts);
  // The flows that are drawn come first, since the first colours differ most.
  for (const name of [...flows.map(flowName).filter((one) => timeline.rates?.[one]), ...Object.keys(timeline.rates ?? {})]) {
    if (!network.colours.has(name)) network.colours.set(name, network.colours.size);
  }
  const kinds = Object.keys(QUANTITIES).filter((kind) => Object.keys(timeline[kind] ?? {}).length);
  network.charts = kinds.map((kind) => timelineChart(kind, timeline[kind]));
  const trouble = (port) => [port.drops, port.marks, port.paused_ns, port.peak_queue_bytes, port.tx_bytes];
  const worstFirst = (a, b) => trouble(b).map((figure, at) => figure - trouble(a)[at]).find(Boolean) ?? 0;
  byId("network").append(
    Object.assign(element("div", "plot"), { id: "topology" }),
    resultTable("outages", "Outages, shaded in the charts", OUTAGE_COLUMNS, outages),
    ...network.charts.map(({ box }) => box),
    resultTable("flows", "Flows", FLOW_COLUMNS, flows, flowName),
    resultTable("ports", "Ports", PORT_COLUMNS, ports.toSorted(worstFirst), portName),
  );
}
