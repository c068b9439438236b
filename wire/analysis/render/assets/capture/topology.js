// The picture of a timed network. Each half of a link stands for the port at its end.
const NAME_PIXELS = 6.5; // of a character

// Rows of switches above the nodes, by their distance from them. A loop in a row makes a circle.
// `pitch` gives the part of the width that a device has for its name, and `side` its place.
function placeDevices(ports, hosts) {
  const peers = Map.groupBy(ports, ({ device }) => device);
  const peersOf = (device) => peers.get(device).map(({ peer }) => peer);
  const rows = [[...peers.keys()].filter((device) => hosts.has(device))];
  for (const seen = new Set(rows[0]); seen.size < peers.size;) {
    const next = [...new Set(rows.at(-1).flatMap(peersOf))].filter((device) => !seen.has(device));
    rows.push(next.length ? next : [...peers.keys()].filter((device) => !seen.has(device)));
    for (const device of rows.at(-1)) seen.add(device);
  }
  for (const row of rows.slice(1)) row.sort(new Intl.Collator("en", { numeric: true }).compare);
  const switches = rows.slice(1).flat();
  const homeOf = (host) => switches.indexOf(peersOf(host)[0]);
  rows[0].sort((a, b) => homeOf(a) - homeOf(b));
  const places = new Map();
  const skips = (row) => row.some((device, at) => peersOf(device).some((peer) => row.indexOf(peer) > at + 1));
  if (!rows.slice(1).some(skips)) {
    for (const [y, row] of rows.entries()) row.forEach((device, at) => places.set(device, [(at + 0.5) / row.length, y / (rows.length - 1)]));
    const pitch = (device) => 1 / rows.find((row) => row.includes(device)).length;
    const side = (device) => (hosts.has(device) ? "bottom center" : rows.at(-1).includes(device) ? "top center" : "middle right");
    return { places, pitch, side };
  }
  const around = (turn, radius) => [0.5 + 0.8 * radius * Math.sin(2 * Math.PI * turn), 0.5 + radius * Math.cos(2 * Math.PI * turn)];
  switches.forEach((device, at) => places.set(device, around(at / switches.length, 0.33)));
  for (const [home, own] of Map.groupBy(rows[0], homeOf)) {
    own.forEach((host, at) => places.set(host, around((home + (at + 0.5) / own.length - 0.5) / switches.length, 0.55)));
  }
  // Nodes have their names outside the circle, and switches inside.
  const side = (device) => ((places.get(device)[1] > 0.5) === hosts.has(device) ? "top center" : "bottom center");
  return { places, pitch: () => 1 / Math.max(rows[0].length, switches.length), side, isRound: true };
}

function portText(port) {
  const figures = PORT_COLUMNS.slice(1).filter(({ value }) => value(port)).map(({ title, show }) => `${title}: ${show(port)}`);
  return [portName(port), ...figures].map(literal).join("<br>");
}

function drawTopology(box) {
  const { ports, outages = [] } = data.network;
  const { places, pitch, side, isRound } = (network.layout ??= placeDevices(ports, network.hosts));
  box.classList.toggle("round", Boolean(isRound));
  const along = ({ device, peer }, part) => places.get(device).map((from, axis) => from + part * (places.get(peer)[axis] - from));
  const columns = (points) => ({ x: points.map(([x]) => x), y: points.map(([, y]) => y) });
  const lines = (name, chosen, line, reach = 0.5) => ({
    ...columns(chosen.flatMap((port) => [along(port, 0), along(port, reach), [null, null]])),
    name, showlegend: Boolean(name), mode: "lines", line, hoverinfo: "skip",
  });
  const marks = (name, chosen, part, marker) => ({
    ...columns(chosen.map((port) => along(port, part))), name, showlegend: Boolean(name), mode: "markers", marker,
    hoverinfo: "text", text: chosen.map(portText), customdata: chosen.map(portName),
  });
  const devices = (names, marker) => ({
    ...columns(names.map((name) => places.get(name))), showlegend: false, marker, cliponaxis: false,
    mode: "markers+text", textposition: names.map(side), textfont: { color: colour("ink") }, hoverinfo: "text", hovertext: names.map(literal),
    text: names.map((name) => (name.length * NAME_PIXELS < box.clientWidth * pitch(name) ? literal(name) : "")),
  });
  const struck = (how) => ports.filter(({ device, peer }) =>
    outages.some(({ state: was, ends }) => was === how && ends.every((end) => end === device || end === peer)));
  const deepest = ports.reduce((most, port) => Math.max(most, port.peak_queue_bytes), 1);
  const queued = ports.filter((port) => port.peak_queue_bytes > deepest / 20);
  const sizes = queued.map((port) => 4 + 11 * Math.sqrt(port.peak_queue_bytes / deepest));
  const [hosts, switches] = [true, false].map((isHost) => [...places.keys()].filter((device) => network.hosts.has(device) === isHost));
  const isDown = (device) => outages.some(({ ends }) => ends.length === 1 && ends[0] === device);
  const isolated = [...view.lines].map((name) => {
    const own = linesWith(name);
    const line = { color: colour(lineTone(network.colours.get(name) ?? 0)), width: 12 };
    return { ...lines("", ports.filter((port) => own.has(portName(port))), line, 1), opacity: 0.3 };
  });
  const isNew = !box.on;
  drawFigure(box, [
    ...isolated,
    lines("", ports, { color: colour("faint"), width: 0.7 }),
    lines("was paused", ports.filter((port) => port.paused_ns), { color: colour("resent"), width: 4 }),
    lines("ran slower", struck("slow"), { color: colour("control"), width: 3, dash: "dot" }),
    lines("failed", struck("down"), { color: colour("bad"), width: 3, dash: "dot" }),
    marks("", ports, 0.3, { opacity: 0 }),
    marks("queue, by its peak", queued, 0.3, { color: colour("sent"), symbol: "square", opacity: 1, line: { width: 0 }, size: sizes }),
    marks("marked", ports.filter((port) => port.marks), 0.45, { color: colour("match"), symbol: "diamond", size: 9 }),
    marks("dropped", ports.filter((port) => port.drops), 0.16, { color: colour("bad"), symbol: "x", size: 11 }),
    devices(hosts, { color: colour("ink"), size: 8 }),
    devices(switches, {
      color: switches.map((device) => colour(isDown(device) ? "bad" : "panel")),
      size: 14, symbol: "hexagon2", line: { color: colour("ink"), width: 1.5 },
    }),
  ].filter(({ x }) => x.length), {
    margin: { l: 4, r: 4, t: 4, b: 4 }, hovermode: "closest", dragmode: false, showlegend: true,
    legend: { orientation: "h", y: 0, yanchor: "top", itemsizing: "constant" },
    xaxis: { visible: false, range: [0, 1] }, yaxis: { visible: false, range: [-0.14, 1.16] },
  });
  if (isNew) box.on("plotly_click", ({ points: [{ customdata }] }) => customdata && isolate(customdata));
}
