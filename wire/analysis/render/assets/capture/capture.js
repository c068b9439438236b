// The data that packet_table.py packed. A packet is an index into the columns; times are in ns.
let packets, column;

const state = {
  packet: -1, // the chosen one
  connection: 0, // the id of the only one shown, or 0 for all
  cited: new Set(), // the frames of the chosen finding
  onNetwork: false, // which of the two tabs is open
};

async function unpackColumn({ steps, cells }) {
  const buffer = await unpack(cells);
  if (!steps) return new Float64Array(buffer);
  const values = new Float64Array(new Int32Array(buffer));
  for (let at = 1; at < values.length; at++) values[at] += values[at - 1];
  return values;
}

async function loadCapture() {
  packets = data.packets;
  column = {};
  for (const [name, cells] of Object.entries(packets.columns)) column[name] = await unpackColumn(cells);
  column.time = column.time.map((time) => time + data.first_ns);
  packets.headers = new Uint8Array(await unpack(packets.headers));
}

const labelOf = (packet) => packets.labels[column.label[packet]];
const routeOf = (packet) => packets.routes[column.route[packet]];
const remarkOf = (packet) => packets.remarks[column.remark[packet]];
const isShown = (packet) => !state.connection || routeOf(packet).connection === state.connection;
// The report counts neither ARP nor a second sighting as a packet.
const isCounted = (packet) => !remarkOf(packet).twice && !labelOf(packet).kinds[0].startsWith("arp.");

// To the nanosecond.
function timeText(time) {
  const [unit, size] = [["s", 1e9], ["ms", 1e6]].find(([, least]) => time >= least) ?? ["\u00b5s", 1e3];
  return `${Math.round(time) / size} ${unit}`;
}

// plotly has no axis for durations, so each tick is given with its unit.
function timeAxis(plot) {
  const [from, to] = shownSpan();
  const rough = (to - from) / Math.max(plot.clientWidth / 120, 2);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10), 1);
  const first = Math.ceil(from / step);
  const tickvals = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step);
  return { tickvals, ticktext: tickvals.map((time) => (time ? timeText(time) : "0")) };
}

function summaryOf(packet) {
  const { text, is_tcp: isTcp, length } = labelOf(packet);
  const [number, ack] = [column.number[packet], column.ack[packet]];
  if (!isTcp) return text.replace("{}", number);
  return `${text} seq ${number}${length || ack < 0 ? "" : ` ack ${ack}`}`;
}

// The packet with this frame number, or -1.
function packetAt(frame) {
  const packet = bisect(column.frame, frame);
  return column.frame[packet] === frame ? packet : -1;
}

function packetsWhere(test) {
  const found = [];
  for (let packet = 0; packet < packets.count; packet++) if (test(packet)) found.push(packet);
  return found;
}
