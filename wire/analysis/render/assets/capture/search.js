// Finds packets and events by a query, and packets that were dropped or sent again.
const search = { query: "", matches: [], found: new Set(), complaint: "" };

const NUMBERED = {
  frame: (number) => (packet) => column.frame[packet] === number,
  psn: (number) => (packet) => column.number[packet] === number && !labelOf(packet).is_tcp,
  qp: (number) => (packet) => routeOf(packet).qp === number,
  seq: (number) => (packet) => {
    const { is_tcp: isTcp, length } = labelOf(packet);
    return isTcp && column.number[packet] <= number && number < column.number[packet] + Math.max(length, 1);
  },
};
const NUMBER = String.raw`0x[\da-f]+|\d{1,3}(?:,\d{3})+|\d+`;
const TERM = new RegExp(String.raw`(?:(frame|psn|qpn?|seq)[\s:=#]*)?(${NUMBER})(?=[\s,]|$)|(?:kind[\s:=]+)?([^\s,]+)`, "g");
// An operator, as in a Wireshark filter, or a field that lacks its number.
const FOREIGN = /==|!=|&&|\|\||^([<>]=?|!.*|or)$|^(frame|psn|qpn?|seq)([:=#<>]|$)/;
const FORMS = "Search for words, numbers, addresses, kinds such as rc.nak, or frame, psn, qp or seq with a number.";
const wordsOf = (text) => text.toLowerCase().replace(/(?<=\d),(?=\d{3})/g, "").split(/[\s;,()"']+|[:.](?:\s|$)/);
const eventWords = (event) => (event.words ??= wordsOf([event.label, event.remark, event.thread && "thread", ...event.stacks.flat(), ...event.fields.map(([, value]) => value)].join(" ")));
const anyItem = (ofPacket, ofEvent) => (item) => (item < packets.count ? ofPacket(item) : ofEvent(eventOf(item)));

// Whether a row has a word that fits, in its summary, its remark, its hosts or its event's fields.
function textTest(fits) {
  const labels = packets.labels.map(({ text }) => wordsOf(text).some(fits));
  const remarks = packets.remarks.map(({ text }) => wordsOf(text).some(fits));
  const routes = packets.routes.map(({ src, dst, addresses }) => [src, dst, ...addresses].some((host) => fits(host.toLowerCase())));
  return anyItem(
    (packet) => labels[column.label[packet]] || remarks[column.remark[packet]] || routes[column.route[packet]],
    (event) => eventWords(event).some(fits));
}

function wordTest(typed) {
  const word = wordsOf(typed).find(Boolean) ?? typed;
  const kind = new RegExp(`^${word.replace(/[^\w*]/g, "\\$&").replace(/\*+/g, ".*")}(\\.|$)`);
  const kinds = packets.labels.map((label) => label.kinds.some((one) => kind.test(one)));
  const ofKind = anyItem((packet) => kinds[column.label[packet]], () => false);
  // A remark quotes its fault rule, whose kind may be wider than the packet's.
  if (word.includes(".") && kinds.includes(true)) return ofKind;
  // Neither 10.0.0.1 nor node1 may find its tenth neighbour.
  const whole = (one) => one === word || one.startsWith(`${word}:`) || one.endsWith(`/${word}`);
  const inText = textTest(/\d$/.test(word) ? whole : (one) => one.includes(word));
  const isTime = /^\d+\.\d+$/.test(word);
  const atTime = (item) => seconds(item < packets.count ? column.time[item] : eventOf(item).time).startsWith(word);
  return (item) => ofKind(item) || inText(item) || (isTime && atTime(item));
}

function termTest([, name, digits, word]) {
  if (word) return wordTest(word);
  const number = Number(digits.replaceAll(",", ""));
  const field = name?.replace("qpn", "qp");
  if (field) return anyItem(NUMBERED[field](number), ({ fields }) => fields.some(([key, value]) => key === field && Number(value) === number));
  const inSummary = (packet) => column.number[packet] === number || (column.ack[packet] === number && !labelOf(packet).length);
  const tests = [NUMBERED.frame(number), NUMBERED.qp(number), inSummary];
  const inText = textTest((one) => one !== "" && Number(one) === number);
  return (item) => inText(item) || (item < packets.count && tests.some((test) => test(item)));
}

// All terms must match. Where no row does, the complaint says which term is to blame.
function runSearch(query) {
  const terms = [...query.toLowerCase().matchAll(TERM)];
  const tests = terms.map(termTest);
  const matches = tests.length ? ladder.items.filter((item) => tests.every((test) => test(item))) : [];
  Object.assign(search, { query, matches, found: new Set(matches), complaint: "" });
  if (matches.length || !tests.length) return;
  const foreign = terms.find(([, , , word]) => FOREIGN.test(word ?? ""));
  const unfit = terms.find((_, at) => !ladder.items.some(tests[at]));
  if (foreign) search.complaint = `Not understood: "${foreign[0]}". ${FORMS}`;
  else search.complaint = unfit ? `No match for "${unfit[0]}"` : "No row has all of these";
}

// A capture that lacks the lost packet itself shows the gap after it.
const drops = () => packetsWhere((packet) => isShown(packet) && (labelOf(packet).mark === "lost" || remarkOf(packet).gap));

// One loss can make a sender repeat hundreds of packets, so this gives the first of each go.
function resends() {
  const latest = new Map();
  return packetsWhere((packet) => {
    if (!isShown(packet)) return false;
    const before = latest.get(column.route[packet]);
    const { mark } = labelOf(packet);
    if (!remarkOf(packet).resent) {
      if (mark !== "answer") latest.delete(column.route[packet]);
      return false;
    }
    latest.set(column.route[packet], packet);
    return before === undefined || column.position[packet] <= column.position[before];
  });
}
