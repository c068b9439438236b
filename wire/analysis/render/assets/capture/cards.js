// The findings and the connections.
const FRAME_LINKS = 8;
const UNFOLDED = 4; // with more findings than this, only the first of each code starts out open

// The title is the card's button for the keyboard; a mouse may click anywhere in it.
function card(className, title, action, ...children) {
  const made = element("div", `card ${className}`, element("button", "title", title), ...children);
  made.onclick = ({ target }) => {
    const selecting = !getSelection().isCollapsed && made.contains(getSelection().anchorNode);
    if (target.matches(".title") || !(selecting || target.closest("a, button, code, details"))) action();
  };
  return made;
}

// On the network's tab, a finding isolates its flow, or else moves the cursor to its time.
function cite({ frames, connection, details }, frame = frames[0]) {
  state.cited = new Set(frames);
  if (!state.onNetwork) {
    jumpTo(frame);
    if (connection && state.packet >= 0 && routeOf(state.packet).connection !== connection) plotConnection(connection);
  } else if (network.colours.has(flowName(details))) {
    view.lines = new Set([flowName(details)]);
    changed();
  } else if (details.stopped_ns || packetAt(frame) >= 0) {
    moveCursor(details.stopped_ns ?? column.time[packetAt(frame)]);
  }
}

function frameLink(finding, frame) {
  const link = Object.assign(element("a", "", frame), { href: `#frame=${frame}` });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState(null, "", link.href);
    showTab(false);
    cite(finding, frame);
  };
  return link;
}

function findingCard(finding) {
  const { severity, code, likely, frames, where, text, filter, details } = finding;
  const linked = [...new Set([...frames.slice(0, FRAME_LINKS), ...frames.slice(-1)])];
  const masked = details.masked && element("details", "",
    element("summary", "", "The masked bytes that the ICRC covers"),
    element("pre", "", details.masked.replace(/../g, "$& ")));
  return card(severity, `${severity} ${code}${likely ? " (likely)" : ""}`, () => cite(finding),
    element("span", "hint", packets.count ? ` ${where}` : ""),
    element("p", "", text),
    packets.count ? element("p", "hint", "Go to frame", ...linked.flatMap((frame) => [" ", frameLink(finding, frame)])) : "",
    masked || "",
    filter && packets.count ? copyLine(filter) : "");
}

function connectionCard(connection) {
  const { id, title, counts, parameters, hosts } = connection;
  connection.card = card("", title, () => showConnection(state.connection === id ? 0 : id),
    element("p", "", counts), element("p", "hint", parameters));
  const index = network.colours.get(hosts.join(" to "));
  if (index !== undefined) connection.card.firstChild.prepend(swatch(index));
  return connection.card;
}

function findingCards() {
  const groups = Map.groupBy(data.findings, ({ severity, code }, index) => (data.findings.length > UNFOLDED ? `${severity} ${code}` : index));
  return [...groups.values()].flatMap(([first, ...alike]) => [
    findingCard(first),
    alike.length ? element("details", "", element("summary", "", `${counted(alike.length)} more ${first.code}`), ...alike.map(findingCard)) : "",
  ]);
}

function drawReport() {
  const others = data.problems.map(({ text, stacks }) => element("div", "problem", text, ...stacks.map(stackBox)));
  byId("problems").hidden = !others.length;
  byId("problems").append(...others.splice(0, UNFOLDED));
  byId("problems").append(others.length ? element("details", "", element("summary", "", `${counted(others.length)} more`), ...others) : "");
  byId("notes").append(...data.notes.map((note) => element("p", "hint", note)));
  byId("findings").append(...(data.findings.length ? findingCards() : ["None."]));
  byId("of-connections").hidden = !data.connections.length;
  byId("connections").append(...data.connections.map(connectionCard));
  byId("connection").append(new Option("All connections", 0), ...data.connections.map(({ id, title }) => new Option(title, id)));
}
