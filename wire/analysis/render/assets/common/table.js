// A table that a click on a heading sorts. A column has a `title` and a `value` for each row, by
// which it sorts, and may have a `show` that gives the cell's content.
const MOST_ROWS = 500;

function sortableTable(columns, rows, dress = () => {}) {
  const [body, note] = [element("tbody", ""), element("p", "hint")];
  const collator = new Intl.Collator("en", { numeric: true });
  const isNumeric = columns.map(({ value }) => !rows.some((row) => typeof value(row) === "string"));
  const cell = (row, { value, show }, at) => element("td", isNumeric[at] ? "figure" : "", show?.(row) ?? value(row) ?? "\u2013");
  const fill = (sorted) => body.replaceChildren(...sorted.slice(0, MOST_ROWS).map((row) => {
    const line = element("tr", "", ...columns.map((column, at) => cell(row, column, at)));
    dress(line, row);
    return line;
  }));
  const headings = columns.map(({ title, value }, at) => {
    const heading = element("th", isNumeric[at] ? "figure" : "", element("button", "", title));
    heading.onclick = () => {
      const order = heading.getAttribute("aria-sort");
      const sign = (order ? order === "ascending" : isNumeric[at]) ? -1 : 1;
      const compare = isNumeric[at] ? (a, b) => a - b : collator.compare;
      const last = (row) => Number((value(row) ?? null) === null);
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      fill(rows.toSorted((a, b) => last(a) - last(b) || sign * compare(value(a), value(b))));
    };
    return heading;
  });
  fill(rows);
  if (rows.length > MOST_ROWS) note.append(`These are the first ${MOST_ROWS} of ${counted(rows.length)} rows. Sort to see others.`);
  return element("div", "", element("div", "table", element("table", "", element("thead", "", element("tr", "", ...headings)), body)), note);
}
