// Only the rows in sight exist as elements, so a million packets scroll like a hundred.
const ROW = 28; // pixels, as in page.css
const TALLEST = 8e6; // browsers cap an element's height, so beyond this the scroll bar is scaled
const QUIET_RUN = 24; // so many uneventful rows in a row start out folded
const CONTEXT = 5;
const LEAST_PITCH = 90;
const THREAD_PITCH = 28;

// An item is a packet, or packets.count plus the index of an event.
const ladder = {
  items: null, // those that the chosen connection leaves, in order
  opened: null, // for each item, whether the reader has unfolded it
  rows: [], // each an item, or a fold: {from, to} in `items`
  top: 0, // in pixels, as if all rows existed
  scrolled: 0, // where this script last put the scroll bar
  lanes: null, // each host's place in per cent, or null if there is no room for so many
  threads: null, // of each node, in the order of their first events
  digits: 6, // of a time
  event: -1, // the chosen item, if it is an event
};
const seconds = (time) => (time / 1e9).toFixed(time < 1e10 ? ladder.digits : 6);
const eventOf = (item) => data.events[item - packets.count];
const chosenItem = () => (ladder.event < 0 ? state.packet : ladder.event);
const shownHosts = () => {
  const hosts = data.connections.find(({ id }) => id === state.connection)?.hosts;
  return hosts ? data.hosts.filter((host) => hosts.includes(host)) : data.hosts;
};

function listItems() {
  const items = [];
  const hosts = new Set(shownHosts());
  let next = 0;
  const addEvents = (until) => {
    for (; next < data.events.length && data.events[next].time <= until; next++) {
      const { node, connections } = data.events[next];
      const belongs = connections ? connections.includes(state.connection) : hosts.has(node);
      if (!state.connection || belongs) items.push(packets.count + next);
    }
  };
  for (let packet = 0; packet < packets.count; packet++) {
    addEvents(column.time[packet]);
    if (isShown(packet)) items.push(packet);
  }
  addEvents(Infinity);
  ladder.items = Int32Array.from(items);
}

function isEventful(item) {
  if (item >= packets.count) return Boolean(eventOf(item).remark) || ["error", "warning"].includes(eventOf(item).tone);
  const { control, mark } = labelOf(item);
  return control || mark === "nak" || Boolean(remarkOf(item).text);
}

function foldRows() {
  const { items } = ladder;
  const stays = ladder.opened.slice();
  for (const item of search.matches) stays[item] = 1;
  const rows = [];
  let from = 0;
  for (let at = 0; at <= items.length; at++) {
    if (at < items.length && !stays[items[at]]) continue;
    if (at - from >= QUIET_RUN) {
      rows.push(...items.subarray(from, from + CONTEXT), { from: from + CONTEXT, to: at - CONTEXT });
      from = at - CONTEXT;
    }
    for (; from <= at && from < items.length; from++) rows.push(items[from]);
  }
  ladder.rows = rows;
}

function ladderRow(className, frame, time, content, remark) {
  const note = element("span", "remark", remark);
  note.title = remark;
  return element("div", `row ${className}`, element("span", "number", frame),
    element("span", "number", time), element("div", "lanes", ...content), note);
}

function tag(className, place, label) {
  const made = element("span", className, label);
  made.title = label;
  made.style.left = `${place}%`;
  made.style.transform = `translateX(${-place}%)`;
  return made;
}

// The label may be longer than its arrow, but stays within the lanes.
function arrow(from, to, label, isLost) {
  const end = from + (to - from) * (isLost ? 0.85 : 1);
  const made = element("div", to < from ? "arrow back" : "arrow");
  made.style.left = `${Math.min(from, end)}%`;
  made.style.width = `${Math.abs(end - from)}%`;
  return [made, tag("label", ladder.lanes ? (from + to) / 2 : 0, label)];
}

function packetRow(packet) {
  const [{ src, dst }, { mark, control }, remark] = [routeOf(packet), labelOf(packet), remarkOf(packet)];
  const [frame, summary, { lanes }] = [column.frame[packet], summaryOf(packet), ladder];
  let picture;
  if (src === dst) picture = [lanes ? tag("tag", lanes.get(src), summary) : tag("tag", 0, `${src}: ${summary}`)];
  else if (lanes) picture = arrow(lanes.get(src), lanes.get(dst), summary, mark === "lost");
  else picture = arrow(0, 100, `${src} \u2192 ${dst}: ${summary}`, mark === "lost");
  const row = ladderRow(mark, frame, seconds(column.time[packet]), picture, remark.text);
  row.id = `frame-${frame}`;
  const classes = { control, gap: remark.gap, cited: state.cited.has(frame) };
  for (const [name, holds] of Object.entries(classes)) row.classList.toggle(name, holds);
  return row;
}

// Each thread of a node has its own colour, and its own distance from the node's line.
function eventRow({ time, node, thread, label, tone, remark }) {
  const place = ladder.lanes?.get(node);
  const text = `${place === undefined ? `${node}: ` : ""}${thread && `thread ${thread}: `}${label}`;
  const made = tag("tag", place ?? 0, text);
  if (thread) {
    const threads = ladder.threads.get(node);
    const index = threads.indexOf(thread);
    const indent = index * Math.min(THREAD_PITCH, (4 * THREAD_PITCH) / threads.length);
    made.style.marginLeft = `${place > 50 ? -indent : indent}px`;
    made.style.maxWidth = `calc(100% - ${indent}px)`;
    made.style[place > 50 ? "borderRight" : "borderLeft"] = `3px solid var(--${lineTone(index)})`;
  }
  return ladderRow(`event ${tone}`, "", seconds(time), [made], remark);
}

function drawRow(item, index) {
  let row;
  if (item.to) {
    const label = `${counted(item.to - item.from)} uneventful rows: click to show`;
    row = ladderRow("collapsed", "", "", [element("span", "fold", label)], "");
  } else if (item < packets.count) {
    row = packetRow(item);
  } else {
    row = eventRow(eventOf(item));
  }
  row.classList.toggle("chosen", item === chosenItem());
  row.classList.toggle("match", search.found.has(item));
  row.dataset.index = index;
  return row;
}

function drawHeading() {
  const hosts = shownHosts();
  const heading = ladderRow("heading", "frame", "time (s)", [], "");
  const lanes = heading.querySelector(".lanes");
  byId("heading").replaceChildren(heading);
  byId("ladder").classList.toggle("lone", hosts.length === 1); // no arrows, so remarks get the room
  const gaps = Math.max(hosts.length - 1, 1);
  const fits = gaps === 1 || lanes.clientWidth / gaps >= LEAST_PITCH;
  ladder.lanes = fits ? new Map(hosts.map((host, index) => [host, (100 * index) / gaps])) : null;
  byId("ladder").classList.toggle("pairs", !fits);
  byId("ladder").style.setProperty("--pitch", `calc((100% - 2px) / ${fits ? gaps : 1})`);
  const names = ladder.lanes ?? [["from", 0], ["to", 100]];
  lanes.append(...[...names].map(([host, place]) => tag("host", place, host)));
}

const sightHeight = () => byId("ladder").clientHeight - ROW;
const lowestTop = () => Math.max(ladder.rows.length * ROW - sightHeight(), 0);
const scrollScale = () => Math.max(lowestTop() / TALLEST, 1);

function drawRows() {
  const first = Math.floor(ladder.top / ROW);
  const rows = ladder.rows.slice(first, first + Math.ceil(sightHeight() / ROW) + 1);
  byId("rows").style.marginTop = `${first * ROW - ladder.top}px`;
  byId("rows").replaceChildren(...rows.map((item, offset) => drawRow(item, first + offset)));
}

function scrollLadder(top) {
  const pane = byId("ladder");
  ladder.top = clamp(top, 0, lowestTop());
  byId("window").style.height = `${pane.clientHeight}px`;
  byId("track").style.height = `${pane.clientHeight + lowestTop() / scrollScale()}px`;
  pane.scrollTop = ladder.top / scrollScale();
  ladder.scrolled = pane.scrollTop;
  drawRows();
}

// Brings an item into sight: to the middle, or else by as little as will do.
function reveal(item, toMiddle) {
  if (!ladder.rows.includes(item)) {
    ladder.opened[item] = 1;
    foldRows();
  }
  const top = ladder.rows.indexOf(item) * ROW;
  scrollLadder(toMiddle ? top - (sightHeight() - ROW) / 2 : clamp(ladder.top, top + ROW - sightHeight(), top));
}

function unfold({ from, to }) {
  for (const item of ladder.items.subarray(from, to)) ladder.opened[item] = 1;
  foldRows();
  scrollLadder(ladder.top);
}

function stepBy(rows) {
  const { items } = ladder;
  const at = items.indexOf(chosenItem());
  if (items.length) choose(items[clamp(at < 0 && Math.abs(rows) < Infinity ? 0 : at + rows, 0, items.length - 1)], false);
}

function startLadder() {
  const pane = byId("ladder");
  const byNode = Map.groupBy(data.events.filter(({ thread }) => thread), ({ node }) => node);
  ladder.threads = new Map([...byNode].map(([node, events]) => [node, [...new Set(events.map(({ thread }) => thread))]]));
  // At line rate many packets share a microsecond.
  const isFine = column.time.some((time) => time % 1000) || data.events.some(({ time }) => time % 1000);
  if (column.time.at(-1) < 1e9 && isFine) ladder.digits = 9;
  ladder.opened = new Uint8Array(packets.count + data.events.length).map((_, item) => isEventful(item));
  for (const frame of data.findings.flatMap(({ frames }) => frames)) ladder.opened[packetAt(frame)] = 1;
  for (const [index, { name }] of data.events.entries()) {
    const item = packets.count + index;
    if (name === "preempted" || name === "misuse") ladder.opened.fill(1, Math.max(item - QUIET_RUN, packets.count), item + QUIET_RUN);
  }
  pane.onscroll = () => {
    if (pane.scrollTop === ladder.scrolled) return;
    ladder.scrolled = pane.scrollTop;
    ladder.top = Math.min(pane.scrollTop * scrollScale(), lowestTop());
    drawRows();
  };
  pane.addEventListener("wheel", (event) => {
    if (scrollScale() === 1 || event.ctrlKey) return;
    event.preventDefault(); // on a scaled scroll bar, the wheel would skip rows
    scrollLadder(ladder.top + event.deltaY * [1, ROW, sightHeight()][event.deltaMode]);
  }, { passive: false });
  pane.onclick = ({ target }) => {
    const item = ladder.rows[target.closest(".row")?.dataset.index];
    if (item === undefined || !getSelection().isCollapsed && pane.contains(getSelection().anchorNode)) return;
    if (item.to) unfold(item);
    else choose(item, false);
  };
}

function ladderKeys() {
  const page = Math.max(Math.floor(sightHeight() / ROW) - 1, 1);
  const rows = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
  return Object.fromEntries(Object.entries(rows).map(([key, count]) => [key, ({ target }) => target.id !== "fields" && stepBy(count)]));
}
