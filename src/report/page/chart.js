// Charts and tables. Strings only ever become text nodes, so that no label is read as markup.
const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "rect", "text", "title"]);

function element(tag, attributes = {}, children = []) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of [children].flat()) node.append(child);
  return node;
}

const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function logAxis(values, base, start, end) {
  const log = (value) => Math.log(value) / Math.log(base);
  const low = log(least(values) / 1.25);
  const high = log(most(values) * 1.25);
  const ticks = [];
  const stride = Math.max(1, Math.ceil((high - low) / 8));
  for (let power = Math.floor(low / stride) * stride; power <= high; power += stride) {
    const factors = base !== 10 || high - low > 2.5 ? [1] : high - low > 1.1 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
    ticks.push(...factors.map((factor) => factor * base ** power).filter((tick) => log(tick) >= low && log(tick) <= high));
  }
  return { ticks, at: (value) => start + ((log(value) - low) / (high - low)) * (end - start) };
}

/** Each series has a `color` and `points` of {x, y, tip}, and may be `joined` or a `baseline`. Tips get a mark. */
function logChart(caption, xTitle, yTitle, xBase, series) {
  const [width, height, left, bottom] = [380, 250, 56, 214];
  const all = series.flatMap((one) => one.points);
  const x = logAxis(all.map((point) => point.x), xBase, left, width - 12);
  const y = logAxis(all.map((point) => point.y), 10, bottom, 8);
  const label = (attributes, words, anchor = "middle") => element("text", { "text-anchor": anchor, ...attributes }, words);
  const short = (tick) => String(Number(tick.toPrecision(6)));
  const svg = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${caption}: ${yTitle} against ${xTitle}` }, [
    label({ x: (left + width) / 2, y: height - 5 }, xTitle),
    label({ transform: `translate(11 ${bottom / 2}) rotate(-90)` }, yTitle),
  ]);
  for (const tick of x.ticks) {
    const at = x.at(tick);
    svg.append(element("line", { class: "grid", x1: at, x2: at, y1: 8, y2: bottom }), label({ x: at, y: bottom + 14 }, short(tick)));
  }
  for (const tick of y.ticks) {
    const at = y.at(tick);
    svg.append(element("line", { class: "grid", x1: left, x2: width - 12, y1: at, y2: at }), label({ x: left - 4, y: at + 4 }, short(tick), "end"));
  }
  for (const { color, points, joined, baseline } of series) {
    if (joined) {
      const path = [...points].sort((a, b) => a.x - b.x).map((point) => `${x.at(point.x)},${y.at(point.y)}`);
      svg.append(element("polyline", { points: path.join(" "), fill: "none", stroke: color, "stroke-width": 1.5, "stroke-dasharray": baseline ? "4 3" : "none" }));
    }
    for (const point of points.filter((one) => one.tip)) {
      const mark = { cx: x.at(point.x), cy: y.at(point.y), r: 3, stroke: color, fill: baseline ? "transparent" : color };
      svg.append(element("circle", mark, element("title", {}, point.tip)));
    }
  }
  return element("figure", {}, [element("figcaption", {}, caption), svg]);
}

/** A column has a `title` and a `value` of a row, and may `show` it otherwise. Missing values sort last. */
function sortableTable(columns, rows) {
  const classOf = (column) => ({ class: column.digits === undefined ? "" : "number" });
  const shown = (column, row) => {
    const value = column.value(row);
    if (value === null || value === undefined) return "";
    return column.show ? column.show(value, row) : column.digits === undefined ? value : value.toFixed(column.digits);
  };
  const lines = rows.map((row) => ({ row, node: element("tr", {}, columns.map((column) => element("td", classOf(column), shown(column, row)))) }));
  const body = element("tbody", {}, lines.map((line) => line.node));
  const headings = columns.map((column) => {
    const heading = element("th", classOf(column), element("button", {}, column.title));
    heading.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      lines.sort((first, second) => {
        const [a, b] = [column.value(first.row) ?? null, column.value(second.row) ?? null];
        if (a === null || b === null) return (a === null) - (b === null);
        return sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
      });
      body.replaceChildren();
      for (const line of lines) body.append(line.node);
    });
    return heading;
  });
  return element("div", { class: "scroll" }, element("table", {}, [element("thead", {}, element("tr", {}, headings)), body]));
}
