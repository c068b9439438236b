// Charts, which plotly draws. Under each, a legend reads out the values and isolates lines.
const COLOURS = 12;
const DASHES = ["solid", "dash", "dot", "dashdot"];
const charts = [];

// plotly takes some tags in a label for markup.
const literal = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}\u2026` : text);
const lineTone = (index) => `c${index % COLOURS}`;
const lineStyle = (index) => ({ color: colour(lineTone(index)), dash: DASHES[Math.floor(index / COLOURS) % DASHES.length], width: 1.5 });

// A variable of base.css, as the present theme has it.
function colour(name) {
  const key = `${name} ${matchMedia("(prefers-color-scheme: dark)").matches}`;
  if (!colour[key]) {
    const probe = document.body.appendChild(element("i", ""));
    probe.style.color = `var(--${name})`;
    colour[key] = getComputedStyle(probe).color;
    probe.remove();
  }
  return colour[key];
}

function swatch(index) {
  const made = element("i", "swatch");
  made.style.borderTop = `4px ${["solid", "dashed", "dotted", "double"][Math.floor(index / COLOURS) % DASHES.length]} var(--${lineTone(index)})`;
  return made;
}

function drawFigure(plot, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("rule"), zeroline: false, automargin: false, ticklabelstandoff: 3, fixedrange: true };
  return Plotly.react(plot, traces, {
    width: plot.clientWidth, height: plot.clientHeight, showlegend: false, hovermode: false,
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 11, color: colour("faint") },
    hoverlabel: { bgcolor: colour("panel"), bordercolor: colour("faint"), font: { color: colour("ink") }, align: "left" },
    xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis }, ...layout,
  }, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false });
}

// A chart on the page's shared x axis. Its `lines` have a `name` and the `index` of their colour.
// `caption(x)` and `read(line, x)` give texts, where x is null if there is no pointer or cursor.
// `pick(x)` takes a click, and `snap(x)` gives the nearest x that has values.
function makeChart({ margin, lines = [], caption, read, pick, snap = (x) => x }) {
  const chart = { margin, plot: element("div", "plot"), rule: element("div", "cursor"), heading: element("figcaption", "") };
  const entries = lines.map((line) => {
    const entry = element("button", "", swatch(line.index), line.name, " ", element("b", ""));
    return Object.assign(entry, { line, title: "Show this line alone, or add it to those shown", onclick: () => isolate(line.name) });
  });
  const frame = element("div", "frame", chart.plot, chart.rule);
  chart.box = element("figure", "", chart.heading, frame, element("div", "legend", ...entries));
  const width = () => chart.plot.clientWidth - margin.l - margin.r;
  const placeOf = ({ clientX }) => {
    const [from, to] = shownSpan();
    return snap(from + clamp((clientX - frame.getBoundingClientRect().left - margin.l) / width(), 0, 1) * (to - from));
  };
  chart.show = (x) => {
    const [from, to] = shownSpan();
    const inside = x !== null && from <= x && x <= to;
    chart.rule.hidden = !inside;
    Object.assign(chart.rule.style, { left: `${margin.l + ((x - from) / (to - from)) * width()}px`, top: `${margin.t}px`, bottom: `${margin.b}px` });
    chart.heading.replaceChildren(...caption(inside ? x : null));
    for (const entry of entries) entry.lastChild.textContent = read(entry.line, inside ? x : null);
  };
  // `shown` are the lines that the traces stand for.
  chart.draw = (traces, layout, shown = lines) => {
    const [minallowed, maxallowed] = view.whole();
    const isNew = !chart.plot.on;
    drawFigure(chart.plot, traces, {
      ...layout, margin: { ...margin }, dragmode: "zoom",
      xaxis: { range: [...shownSpan()], minallowed, maxallowed, fixedrange: false, tickangle: 0, ...layout.xaxis },
    });
    for (const entry of entries) {
      entry.setAttribute("aria-pressed", view.lines.has(entry.line.name));
      entry.classList.toggle("off", !shown.includes(entry.line));
    }
    chart.show(view.cursor);
    if (!isNew) return;
    chart.plot.on("plotly_relayout", (change) => "xaxis.range[0]" in change && zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]));
    chart.plot.on("plotly_doubleclick", () => zoom(null));
  };
  if (pick) {
    frame.onpointermove = (event) => showCursors(placeOf(event));
    frame.onpointerleave = () => showCursors();
    frame.onclick = (event) => pick(placeOf(event));
  }
  charts.push(chart);
  return chart;
}

function showCursors(x = view.cursor) {
  for (const chart of charts) if (chart.plot.on && chart.box.offsetParent) chart.show(x);
}
