// The picture of a timed network. Each half of a link stands for the port at its end.
const NAME_PIXELS = 6.5; // of a character
const DEEP_QUEUE = 256 * 1024; // squares are scaled to at least this, so that a frame or two make none
const ROW_PIXELS = 75;

// The nodes, then the switches by their distance from them.
function rowsOf(devices, peersOf, hosts) {
  const distances = new Map(devices.filter((device) => hosts.has(device)).map((host) => [host, 0]));
  for (const [device, distance] of distances) for (const peer of peersOf(device)) if (!distances.has(peer)) distances.set(peer, distance + 1);
  // An edge switch that has no nodes still belongs beside the other edge switches.
  const stem = (device) => (hosts.has(device) ? "" : `${device.replace(/\d+$/, "")}#`);
  const stems = Map.groupBy(devices, stem);
  const tiered = devices.every((device) => peersOf(device).every((peer) => stem(peer) !== stem(device)));
  const level = (device) => Math.min(...(tiered ? stems.get(stem(device)) : [device]).map((one) => distances.get(one) ?? devices.length));
  return [...Map.groupBy(devices, level)].sort(([a], [b]) => a - b).map(([, row]) => row);
}

// In rows, or in a circle if a row has a loop. `pitch` gives the part of the width that a device
// has for its name, and `side` the name's place.
function placeDevices(ports, hosts) {
  const peers = Map.groupBy(ports, ({ device }) => device);
  const peersOf = (device) => peers.get(device).map(({ peer }) => peer);
  const rows = rowsOf([...peers.keys()], peersOf, hosts);
  for (const row of rows.slice(1)) row.sort(new Intl.Collator("en", { numeric: true }).compare);
  const switches = rows.slice(1).flat();
  const homeOf = (host) => switches.indexOf(peersOf(host)[0]);
  rows[0].sort((a, b) => homeOf(a) - homeOf(b));
  const places = new Map();
  const skips = (row) => row.some((device, at) => peersOf(device).some((peer) => row.indexOf(peer) > at + 1));
  if (!rows.slice(1).some(skips)) {
    for (const [y, row] of rows.entries()) row.forEach((device, at) => places.set(device, [(at + 0.5) / row.length, y / (rows.length - 1)]));
    const pitch = (device) => 1 / rows.find((row) => row.includes(device)).length;
    const side = (device) => (hosts.has(device) ? "bottom center" : rows.at(-1).includes(device) || pitch(device) < 0.25 ? "top center" : "middle right");
    return { places, pitch, side, height: Math.max(ROW_PIXELS * rows.length, 210) };
  }
  const around = (turn, radius) => [0.5 + 0.8 * radius * Math.sin(2 * Math.PI * turn), 0.5 + radius * Math.cos(2 * Math.PI * turn)];
  switches.forEach((device, at) => places.set(device, around(at / switches.length, 0.33)));
  for (const [home, own] of Map.groupBy(rows[0], homeOf)) {
    own.forEach((host, at) => places.set(host, around((home + (at + 0.5) / own.length - 0.5) / switches.length, 0.55)));
  }
  // Nodes have their names outside the circle, and switches inside.
  const side = (device) => {
    const [x, y] = places.get(device).map((place) => (place - 0.5) * (hosts.has(device) ? 1 : -1));
    return Math.abs(x) > Math.abs(y) ? `middle ${x > 0 ? "right" : "left"}` : `${y > 0 ? "top" : "bottom"} center`;
  };
  return { places, pitch: () => 1 / Math.max(rows[0].length, switches.length), side, height: 310 };
}

function portText(port) {
  const figures = PORT_COLUMNS.slice(1).filter(({ value }) => value(port)).map(({ title, show }) => `${title}: ${show(port)}`);
  return [portName(port), ...figures].map(literal).join("<br>");
}

function drawTopology(box) {
  const { ports, outages = [] } = data.network;
  const { places, pitch, side, height } = (network.layout ??= placeDevices(ports, network.hosts));
  box.style.height = `${height}px`;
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
  // Crowded nodes have their names on two lines by turns. A name that still lacks room is left out.
  const fits = (name, room = 1) => (name.length + 1) * NAME_PIXELS < room * box.clientWidth * pitch(name);
  const labels = (names) => {
    const staggered = names.every((name) => network.hosts.has(name)) && !names.every((name) => fits(name));
    return names.map((name, at) => (fits(name, staggered ? 2 : 1) ? (staggered && at % 2 ? "&nbsp;<br>" : "") + literal(name) : ""));
  };
  const devices = (names, marker) => ({
    ...columns(names.map((name) => places.get(name))), showlegend: false, marker, cliponaxis: false,
    mode: "markers+text", textposition: names.map(side), textfont: { color: colour("ink") }, hoverinfo: "text", hovertext: names.map(literal),
    text: labels(names),
  });
  const struck = (how) => ports.filter(({ device, peer }) =>
    outages.some(({ state: was, ends }) => was === how && ends.every((end) => end === device || end === peer)));
  const deepest = ports.reduce((most, port) => Math.max(most, port.peak_queue_bytes), DEEP_QUEUE);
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
    xaxis: { visible: false, range: [0, 1] }, yaxis: { visible: false, range: [-45 / (height - 100), 1 + 28 / (height - 100)] },
  });
  if (isNew) box.on("plotly_click", ({ points: [{ customdata }] }) => customdata && isolate(customdata));
}
