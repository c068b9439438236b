// Ties the parts together: what is chosen, the address that names it, and the controls.
const say = (text) => (byId("status").textContent = text || packetCount());

// As the headline and the connections' cards count them.
function packetCount() {
  const all = (packets.counted ??= packetsWhere(isCounted).length);
  if (state.connection) return `${counted(packetsWhere((packet) => isShown(packet) && isCounted(packet)).length)} of ${countOf(all, "packet")}`;
  if (data.left_out) return `${counted(packets.count)} of ${countOf(packets.count + data.left_out, "packet")}`;
  return countOf(all, "packet") + (all < packets.count ? `, and ${counted(packets.count - all)} of ARP or seen twice` : "");
}

function namedInAddress() {
  if (state.onNetwork) return { tab: "network" };
  const ownFlow = packets.flows[state.packet >= 0 ? routeOf(state.packet).flow : -1];
  return {
    ...(data.network && { tab: "packets" }),
    ...(state.packet >= 0 && { frame: column.frame[state.packet] }),
    ...(ladder.event >= 0 && { event: ladder.event - packets.count }),
    ...(state.connection && { connection: state.connection }),
    ...(plot.flow && plot.flow !== ownFlow && { flow: packets.flows.indexOf(plot.flow) }),
    ...(search.query && { search: search.query }),
  };
}

// Gives whether the address names anything.
function readAddress() {
  const named = readView();
  const { span } = view;
  const number = (key) => (named.has(key) ? Number(named.get(key)) : NaN);
  search.query = byId("search").value = named.get("search") ?? "";
  setTab(Boolean(data.network) && named.get("tab") !== "packets" && !named.has("frame"));
  filterBy(data.connections.some(({ id }) => id === number("connection")) ? number("connection") : 0);
  say("");
  if (named.has("frame")) jumpTo(number("frame"));
  if (data.events[number("event")]) choose(packets.count + number("event"), true);
  if (packets.flows[number("flow")]) showFlow(packets.flows[number("flow")]);
  if (span) zoom(span);
  byId("zoom-out").disabled = !view.span;
  return named.size > 0;
}

function setTab(onNetwork) {
  state.onNetwork = onNetwork;
  document.body.classList.toggle("on-network", onNetwork);
  byId("show-network").setAttribute("aria-pressed", onNetwork);
  byId("show-packets").setAttribute("aria-pressed", !onNetwork);
}

function showTab(onNetwork) {
  if (onNetwork === state.onNetwork) return;
  setTab(onNetwork);
  drawHeading();
  changed();
}

function showPacketsAtCursor() {
  const { cursor } = view;
  showTab(false);
  const shown = packetsWhere(isShown);
  if (!shown.length) return;
  const distance = (packet) => Math.abs(column.time[packet] - (cursor ?? 0));
  const stays = state.packet >= 0 && (cursor === null || !distance(state.packet));
  choose(stays ? state.packet : shown.reduce((a, b) => (distance(b) < distance(a) ? b : a)), true);
}

function choose(item, toMiddle) {
  if (item < packets.count) {
    if (!isShown(item)) filterBy(0);
    [state.packet, ladder.event] = [item, -1];
    showPacketFields(item);
    followInPlot(item);
  } else {
    const { node, thread, label, remark, fields, stacks } = eventOf(item);
    ladder.event = item;
    showFields(`${node}${thread && `, thread ${thread}`}: ${label}`, "", remark, [["Event", fields]], stacks);
  }
  reveal(item, toMiddle);
  writeAddress();
}

function jumpTo(frame) {
  const packet = packetAt(frame);
  if (packet >= 0) choose(packet, true);
  say(packet < 0 && `Frame ${frame} is not in this page.`);
}

function filterBy(id) {
  state.connection = id;
  byId("connection").value = id;
  for (const { card, id: own } of data.connections) {
    card.classList.toggle("current", own === id);
    card.firstChild.setAttribute("aria-pressed", own === id);
  }
  listItems();
  runSearch(search.query);
  foldRows();
  listFlows();
  drawHeading();
  scrollLadder(0);
}

function showConnection(id) {
  const stays = state.packet >= 0 && (!id || routeOf(state.packet).connection === id);
  showTab(false);
  if (!stays) zoom(null);
  filterBy(id);
  const packet = stays ? state.packet : ladder.items.find((item) => item < packets.count);
  if (packet !== undefined) choose(packet, true);
  writeAddress();
  say("");
}

// Goes to the next or the previous of these items, which are in the ladder's order, and round.
function visit(found, forward, noun, aside = "") {
  const where = state.connection ? ` on #${state.connection}` : "";
  if (!found.length) {
    say(`No ${noun.toLowerCase()}${where}`);
    return;
  }
  const [wanted, here] = [new Set(found), ladder.items.indexOf(chosenItem())];
  const before = ladder.items.subarray(0, Math.max(here + forward, 0)).filter((item) => wanted.has(item)).length;
  const index = (forward ? before : before - 1 + found.length) % found.length;
  choose(found[index], true);
  say(`${noun} ${counted(index + 1)} of ${counted(found.length)}${where}${aside}`);
}

function applyQuery() {
  if (byId("search").value === search.query) return;
  runSearch(byId("search").value);
  foldRows();
  if (chosenItem() >= 0) reveal(chosenItem(), true);
  else scrollLadder(ladder.top);
  writeAddress();
  say("");
}

const VISITS = {
  match: (forward) => {
    applyQuery();
    if (search.complaint) say(search.complaint);
    else if (search.query.trim()) visit(search.matches, forward, "Match");
  },
  drop: (forward) => visit(drops(), forward, "Drop"),
  resend: (forward) => {
    const resent = packetsWhere((packet) => isShown(packet) && remarkOf(packet).resent).length;
    visit(resends(), forward, resent ? "Go-back" : "Retransmission", `, with ${countOf(resent, "retransmission")} in all`);
  },
};

// Undoes one thing at a time: the search, the zoom, the isolated lines, the cursor or the filter.
function undoOne() {
  if (!state.onNetwork && search.query) {
    byId("search").value = "";
    applyQuery();
  } else if (widenView()) {
    return;
  } else if (state.onNetwork) {
    view.cursor = null;
    changed();
  } else if (state.connection) {
    showConnection(0);
  }
}

function pageKeys() {
  const onPackets = (action) => (event) => {
    showTab(false);
    action(event);
  };
  const step = state.onNetwork ? stepInTime : stepInFlow;
  return {
    ...(!state.onNetwork && ladderKeys()),
    ...(data.network && { n: () => showTab(true), p: showPacketsAtCursor }),
    "/": onPackets(() => byId("search").select()),
    d: onPackets(({ shiftKey }) => VISITS.drop(!shiftKey)),
    r: onPackets(({ shiftKey }) => VISITS.resend(!shiftKey)),
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    Escape: undoOne,
  };
}

function startControls() {
  for (const [name, go] of Object.entries(VISITS)) {
    byId(`next-${name}`).onclick = () => go(true);
    byId(`previous-${name}`).onclick = () => go(false);
  }
  byId("search").addEventListener("keydown", (event) => {
    if (event.key === "Enter") VISITS.match(!event.shiftKey);
    if (event.key === "Escape") event.preventDefault(); // some browsers would clear the field
  });
  byId("search").addEventListener("input", ({ target }) => target.value || applyQuery());
  byId("connection").onchange = ({ target }) => showConnection(Number(target.value));
  byId("tabs").hidden = !data.network;
  byId("show-network").onclick = () => showTab(true);
  byId("show-packets").onclick = showPacketsAtCursor;
  startView(pageKeys);
  window.addEventListener("hashchange", readAddress);
  new ResizeObserver(() => {
    drawHeading();
    scrollLadder(ladder.top);
  }).observe(byId("ladder"));
}

openPage(async () => {
  await loadCapture();
  const [first, last] = packets.count ? extent(column.time.keys(), column.time) : [0, 0];
  const whole = [Math.min(first, 0), Math.max(last + Math.max(last / 100, 500), data.network?.duration_ns ?? 0)];
  Object.assign(view, {
    least: 10,
    whole: () => whole,
    home: () => (state.onNetwork ? [0, data.network.duration_ns || 1] : flowSpan()),
    redraw: () => (state.onNetwork ? drawNetwork() : drawFlow()),
    named: namedInAddress,
  });
  if (data.network) startNetwork();
  drawReport();
  startLadder();
  startPlot();
  startControls();
  if (readAddress()) return;
  const gravest = data.findings.find(({ severity }) => severity !== "info");
  const [misuse, preemption] = ["misuse", "preempted"].map((wanted) => data.events.findIndex(({ name }) => name === wanted));
  if (state.onNetwork) {
    if (busySpan()) zoom(busySpan());
  } else if (Math.max(misuse, preemption) >= 0) {
    choose(packets.count + (misuse < 0 ? preemption : misuse), true);
  } else if (gravest && packets.count) {
    cite(gravest);
  }
});
