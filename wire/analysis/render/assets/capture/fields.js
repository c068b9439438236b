// Decodes a packet's header bytes by the layouts that fields.py took from the scapy layers.
const QUOTED = 32;
const hexadecimal = (bytes, between = "") => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(between);
const layoutSize = ({ headers, preview, icrc }) => headers + preview + icrc;

function addressText(gid) {
  const digits = hexadecimal(gid);
  if (digits.startsWith("ffff".padStart(24, "0"))) return gid.subarray(12).join(".");
  return new URL(`http://[${digits.match(/..../g).join(":")}]`).hostname.slice(1, -1);
}

function quoted(padded) {
  const bytes = padded.subarray(0, padded.findLastIndex(Boolean) + 1);
  const [head, more] = [bytes.subarray(0, QUOTED), bytes.length > QUOTED ? "..." : ""];
  const isText = bytes.every((byte) => byte >= 0x20 && byte < 0x7f);
  return isText ? `"${String.fromCharCode(...head)}${more}"` : hexadecimal(head) + more;
}

function spell({ form, meanings }, bytes, value) {
  if (form === "gid") return addressText(bytes);
  if (form === "text") return quoted(bytes);
  const number = form === "hex" ? `0x${value.toString(16)}` : `${value}`;
  return meanings[value] ? `${number} (${meanings[value]})` : number;
}

// Fields that the snap length cut off are absent.
function readLayer(name, header) {
  const fields = [];
  let start = 0;
  for (const field of packets.layers[name]) {
    const end = start + field.bits;
    if (end > 8 * header.length) break;
    const bytes = header.subarray(start >> 3, (end + 7) >> 3);
    const value = BigInt.asUintN(field.bits, BigInt(`0x0${hexadecimal(bytes)}`) >> BigInt(-end & 7));
    if (value || !field.padding) fields.push([field.name, spell(field, bytes, value)]);
    start = end;
  }
  return fields;
}

function sectionsOf(packet) {
  const sizes = packets.layouts.map(layoutSize);
  let at = 0;
  for (let earlier = 0; earlier < packet; earlier++) at += sizes[column.layout[earlier]];
  const { layers, headers, preview, more, icrc } = packets.layouts[column.layout[packet]];
  const kept = packets.headers.subarray(at, at + headers + preview + icrc);
  const payload = [];
  if (preview) payload.push(["bytes", hexadecimal(kept.subarray(headers, headers + preview), " ") + (more ? " ..." : "")]);
  else if (more) payload.push(["bytes", "not in this page"]);
  if (icrc) payload.push(["icrc", hexadecimal(kept.subarray(-icrc))]);
  const sections = layers.map(([name, start, end, remark]) => [name + remark, readLayer(name, kept.subarray(start, end))]);
  return [...sections, ["Payload", payload]].filter(([, fields]) => fields.length);
}

const stackBox = ([heading, ...frames]) => element("div", "stack", element("h2", "", heading), frames.join("\n"));

function showFields(title, where, remark, sections, stacks = []) {
  byId("fields").replaceChildren(
    element("b", "", title),
    element("p", "hint", where),
    element("p", "", remark),
    element("div", "sections", ...stacks.map(stackBox), ...sections.flatMap(([name, fields]) => [
      element("h2", "", name),
      ...fields.map(([field, value]) => element("dl", "", element("dt", "", field), element("dd", "", value))),
    ])),
  );
}

function showPacketFields(packet) {
  const { src, dst, connection, addresses } = routeOf(packet);
  const ends = [src, dst].map((name, at) => (name === addresses[at] ? name : `${name} (${addresses[at]})`));
  const where = `${src === dst ? ends[0] : ends.join(" \u2192 ")} at ${(column.time[packet] / 1e9).toFixed(9)} s${connection ? `, on #${connection}` : ""}`;
  showFields(`Frame ${column.frame[packet]}: ${summaryOf(packet)}`, where, remarkOf(packet).text, sectionsOf(packet));
}
