// The sections of the page.
const report = JSON.parse(document.getElementById("data").textContent);
const COLORS = ["#2f7ed8", "#e07b00", "#1a9e77", "#cc5fa0", "#8a6fd6", "#a08a1c", "#22a5bd", "#d9463e"];

const widthOf = (row) => `${row.n ? `${row.n}×` : ""}${row.k}${row.groups === 1 ? "" : `/${row.groups}`}`;
const shapeOf = (row) => `${row.m}×${widthOf(row)}`;
const noteOf = (row) => [row.suite, row.label, row.mode === "default" ? "" : row.mode].filter(Boolean).join(", ");
const caseOf = (row) => JSON.stringify([row.format, shapeOf(row), row.tokens, noteOf(row)]);
const tipOf = (row) => `${row.format} ${shapeOf(row)} (${noteOf(row)}): ${row.time_us.toFixed(2)} µs on ${row.backend} ${row.config}`;
const field = (title, name, digits) => ({ title, value: (row) => row[name], digits });
const ratio = (value, row) => element("span", { class: isBound(row) || value === 1 ? "" : value < 1 ? "loss" : "win" }, `${value.toFixed(2)}×`);
const folded = (title, content) => element("details", {}, [element("summary", {}, title), content]);
const swatch = (color, words) => element("span", {}, [element("span", { style: `color: ${color}` }, "● "), words]);
const colorOf = (index) => COLORS[index] ?? `hsl(${(index * 137.5) % 360} 45% 55%)`;
const isBound = (row) => row.baseline_name === "roofline";

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** What the API runs or, without that, the fastest candidate. */
const mainRow = (group) => group.find((row) => row.chosen) ?? group.reduce((a, b) => (b.time_us < a.time_us ? b : a));

/** A section without content is hidden, unless it has an excuse. */
function fill(id, children, excuse) {
  const section = document.getElementById(id);
  section.hidden = children.length === 0 && !excuse;
  section.querySelector("p.note")?.toggleAttribute("hidden", children.length === 0);
  section.querySelector(":scope > div:last-child").replaceChildren(...(children.length > 0 ? children : [element("p", {}, excuse ?? "")]));
}

function speedSection(timed) {
  const rows = timed.filter((row) => row.chosen && row.speedup > 0).sort((a, b) => a.speedup - b.speedup);
  if (rows.length === 0) return [];
  const verdict = (row) => {
    if (isBound(row)) return "";
    const gap = Math.abs(row.baseline_us - row.time_us);
    return gap <= row.ci95_us + row.baseline_ci95_us ? "tie" : row.speedup > 1 ? "win" : "loss";
  };
  const reach = most([0.2, ...rows.map((row) => Math.abs(Math.log(row.speedup)))]);
  const bar = (speedup, row) => {
    const length = (120 * Math.log(speedup)) / reach;
    return element("svg", { class: "bar", viewBox: "0 0 240 12" }, [
      element("rect", { class: verdict(row), fill: "gray", x: 120 + Math.min(length, 0), width: Math.abs(length), height: 12 }),
      element("line", { x1: 120, x2: 120, y2: 12, stroke: "currentColor" }),
    ]);
  };
  const count = (title, kind) => ({ title, digits: 0, value: (group) => (isBound(group[0]) ? null : group.filter((row) => verdict(row) === kind).length) });
  const mean = (group) => Math.exp(group.reduce((sum, row) => sum + Math.log(row.speedup), 0) / group.length);
  const speed = (title, value) => ({ title, value, digits: 2, show: (speedup, one) => ratio(speedup, [one].flat()[0]) });
  return [
    sortableTable(
      [
        { title: "format", value: (group) => group[0].format },
        speed("speed", mean), { title: "over", value: (group) => group[0].baseline_name },
        speed("worst", (group) => group[0].speedup), speed("best", (group) => group.at(-1).speedup),
        count("losses", "loss"), count("ties", "tie"), count("wins", "win"),
      ],
      [...groupBy(rows, (row) => `${row.format} ${row.baseline_name}`).values()],
    ),
    element("p", { class: "note" }, "Speeds are geometric means."),
    folded(`All ${rows.length} cases, the worst first`, sortableTable(
      [
        field("format", "format"), { title: "m×n×k/experts", value: shapeOf }, speed("speed", (row) => row.speedup), field("over", "baseline_name"),
        { title: "← slower, faster →", value: (row) => row.speedup, show: bar }, { title: "verdict", value: verdict },
        field("back end", "backend"), { title: "case", value: noteOf },
      ],
      rows,
    )),
  ];
}

/** The measured rate of the instructions that a format uses. */
function peakOf(format) {
  const kind = /^fp8-(tensor|row|block)$/.test(format) ? "fp8" : format;
  return report.roofline[`${kind}_tflops`] ?? report.roofline.bf16_tflops;
}

function rooflineSection(timed) {
  const bandwidth = report.roofline.read_gbps / 1000;
  const rows = timed.filter((row) => row.tflops > 0 && row.gbps > 0);
  if (!(bandwidth > 0) || rows.length === 0) return [];
  const panels = [...groupBy(rows, (row) => row.format)].map(([format, group]) => {
    const point = (row) => ({ x: (1000 * row.tflops) / row.gbps, y: row.tflops, tip: tipOf(row) });
    const peak = peakOf(format) > 0 ? peakOf(format) : Infinity;
    const ridge = peak < Infinity ? [peak / bandwidth] : [];
    const reach = [...group.map((row) => point(row).x), ...ridge];
    const roof = [least(reach) / 1.5, ...ridge, most(reach) * 1.5].map((x) => ({ x, y: Math.min(peak, x * bandwidth) }));
    const caption = `${format}: ${bandwidth.toFixed(2)} TB/s${peak < Infinity ? `, ${peak.toFixed(0)} TFLOP/s` : ""}`;
    return logChart(caption, "FLOP per byte", "TFLOP/s", 10, [
      { color: "currentColor", joined: true, points: roof },
      { color: COLORS[1], baseline: true, points: group.filter((row) => row.baseline).map(point) },
      { color: COLORS[0], points: group.filter((row) => row.chosen || !row.baseline).map(point) },
    ]);
  });
  return [element("div", { class: "panels" }, panels)];
}

function timesSection(timed) {
  const rows = [...groupBy(timed.filter((row) => row.m > 0), caseOf).values()].map(mainRow);
  if (rows.length === 0) return [];
  const lineOf = (row) => `${widthOf(row)}${row.tokens ? " layer" : ""}${row.suite.startsWith("train") ? ` ${row.suite}` : ""}`;
  const lines = [...groupBy(rows, lineOf).keys()];
  const color = (line) => colorOf(lines.indexOf(line));
  const point = (row) => ({ x: row.m, y: row.time_us, tip: tipOf(row) });
  const baselinePoint = (row) => ({ x: row.m, y: row.baseline_us, tip: `${row.baseline_name} ${shapeOf(row)}: ${row.baseline_us.toFixed(2)} µs` });
  const panels = [...groupBy(rows, (row) => row.format + (row.mode === "default" ? "" : `, ${row.mode}`))].map(([caption, group]) =>
    logChart(caption, "m", "µs", 2, [...groupBy(group, lineOf)].flatMap(([line, members]) => [
      { color: color(line), joined: true, baseline: true, points: members.filter((row) => row.baseline_us > 0).map(baselinePoint) },
      { color: color(line), joined: true, points: members.map(point) },
    ])));
  const legend = lines.map((line) => swatch(color(line), line));
  return [element("p", { class: "legend" }, ["n×k/experts:", ...legend]), element("div", { class: "panels" }, panels)];
}

function resultsTable(rows) {
  return sortableTable(
    [
      field("format", "format"), field("m", "m", 0), field("n", "n", 0), field("k", "k", 0), field("experts", "groups", 0),
      { title: "back end", value: (row) => row.backend + (row.chosen ? " *" : "") + (row.tuned ? " tuned" : "") },
      { title: "status", value: (row) => row.status, show: (status) => element("span", { class: status === "wrong" ? "loss" : "" }, status) },
      field("µs", "time_us", 2), field("±", "ci95_us", 2), field("TFLOP/s", "tflops", 1), field("GB/s", "gbps", 0),
      { title: "% roofline", digits: 0, value: (row) => (row.roofline_us && row.time_us ? (100 * row.roofline_us) / row.time_us : null) },
      { ...field("speed", "speedup", 2), show: ratio }, field("over", "baseline_name"),
      { ...field("error", "error", 1), show: (error) => error.toExponential(1) },
      ...(rows.some((row) => row.watts) ? [field("W", "watts", 0), field("MHz", "clock_mhz", 0), field("J", "joules", 4)] : []),
      { title: "case", value: noteOf }, { title: "config", value: (row) => [row.config, row.reason].filter(Boolean).join(": ") },
    ],
    rows,
  );
}

const stepFormat = (step) => step.format + (step.constant_weights ? ", constant-weights" : "");

function stepsTable(steps) {
  const ms = (title, name) => ({ title, digits: 3, value: (step) => (step[name] === null ? null : step[name] / 1e3) });
  return sortableTable(
    [
      field("tokens", "tokens", 0), { title: "format", value: stepFormat }, ms("ms", "time_us"), ms("baseline ms", "baseline_us"),
      { title: "baseline", value: (step) => (step.baseline_us ? step.baseline_name : null) }, field("lacks", "lacks"),
    ],
    steps,
  );
}

/** The answer: each format's time and memory, and which is fastest. */
function stepsSection(steps) {
  const formats = [...groupBy(steps, stepFormat)].map(([name, own], index) => ({ name, own, color: colorOf(index) }));
  const tokens = [...groupBy(steps, (step) => step.tokens).keys()].sort((a, b) => a - b);
  const line = ({ name, own, color }, key, titleOf) => ({
    color, joined: true, baseline: key === "baseline_us",
    points: own.filter((step) => step[key] > 0).map((step) => ({ x: step.tokens, y: step[key] / 1e3, tip: `${titleOf(step, name)}, ${step.tokens} tokens: ${(step[key] / 1e3).toFixed(3)} ms` })),
  });
  const series = formats.flatMap((format) => [line(format, "baseline_us", (step) => step.baseline_name), line(format, "time_us", (_, name) => name)]);
  const timeAt = (count) => {
    const value = (format) => format.own.find((step) => step.tokens === count)?.time_us ?? null;
    const best = least(formats.map(value).filter((us) => us > 0));
    return { title: `ms at ${count}`, digits: 3, value, show: (us) => element(us === best ? "strong" : "span", {}, (us / 1e3).toFixed(us < 1e3 ? 3 : us < 1e5 ? 2 : 0)) };
  };
  const table = sortableTable(
    [
      { title: "format", value: (format) => format.name, show: (name, format) => swatch(format.color, name) },
      { title: "weights GB", digits: 2, value: (format) => format.own[0].weight_bytes / 1e9 }, ...tokens.map(timeAt),
    ],
    formats,
  );
  const chart = series.some((one) => one.points.length > 0) ? [logChart("", "tokens", "ms", 2, series)] : [];
  const lacks = [...new Set(steps.flatMap((step) => step.lacks.split(", ")).filter(Boolean))];
  const baselines = formats.filter(({ own }) => own[0].baseline_us > 0).map(({ name, own }) => `for ${name}, ${own[0].baseline_name}`);
  const note = (title, parts) => (parts.length > 0 ? [element("p", { class: "note" }, `${title}: ${parts.join("; ")}.`)] : []);
  const beside = [table, ...note("Dashed lines are the baselines", baselines), ...note("Not counted", lacks)];
  const products = [field("product", "name"), field("count", "count", 0), field("n", "n", 0), field("k", "k", 0), field("groups", "groups", 0)];
  return [
    element("div", { class: "answer" }, [...chart, element("div", {}, beside)]),
    folded("Each step beside its baseline", stepsTable(steps)),
    ...(report.products ? [folded("The model's products", sortableTable(products, report.products))] : []),
  ];
}

function methodSection() {
  const facts = Object.entries({ matmill: report.version, ...report.device, ...report.method, ...report.roofline });
  const shown = (value) => (typeof value === "number" ? String(Math.round(value * 100) / 100) : String(value));
  const lines = facts.filter(([, value]) => value !== null).map(([name, value]) => element("tr", {}, [element("td", {}, name), element("td", {}, shown(value))]));
  const words = "Each candidate is first verified against a float64 reference; a wrong one gets no time. A time is the median of the windows, " +
    "and ± is half of its 95% interval. On a GPU, calls rotate through copies of the weight, and unless eager they are replayed from a CUDA graph.";
  return [element("p", {}, words), element("div", { class: "scroll" }, element("table", {}, lines))];
}

function draw() {
  const filters = [...document.querySelectorAll("#filters select")].filter((select) => select.selectedIndex > 0);
  const rows = report.results.filter((row) => filters.every((select) => row[select.name] === select.value));
  const cases = groupBy(rows.filter((row) => row.time_us > 0), caseOf);
  const timed = [...cases.values()].flatMap((group) => [...new Set([mainRow(group), ...group.filter((row) => row.baseline)])]);
  fill("speed", speedSection(timed), "No case has a time for both the API's choice and a baseline.");
  fill("roofline", rooflineSection(timed), "There is no roofline: it needs timed products on a GPU.");
  fill("times", timesSection(timed), "Nothing was timed.");
  fill("results", [resultsTable(rows)]);
}

function start() {
  const { model } = report;
  const subject = model ? model.name.replace(/\/config\.json$|\/+$/, "").replace(/^\/.*\//, "") : "matmill";
  document.title = document.querySelector("h1").textContent = `${subject} on ${report.device.name}`;
  const count = (status) => report.results.filter((row) => row.status === status).length;
  document.getElementById("subject").append(
    model ? `One GPU's share at TP ${model.tp} and EP ${model.ep}. ` : "",
    `matmill ${report.version}: ${count("ok")} results verified and timed, ${count("unsupported")} unsupported, ${count("wrong")} wrong.`,
  );
  const alerts = [count("wrong") > 0 && "Some results are wrong: sort “All results” by status.", report.interrupted && `The run stopped early: ${report.interrupted}`];
  document.getElementById("alerts").append(...alerts.filter(Boolean).map((words) => element("p", {}, words)));
  for (const name of ["suite", "format", "mode"]) {
    const values = [...groupBy(report.results, (row) => row[name]).keys()];
    if (values.length < 2) continue;
    const select = element("select", { name }, ["all", ...values].map((value) => element("option", { value }, value)));
    select.addEventListener("change", draw);
    document.getElementById("filters").append(element("label", {}, [`${name} `, select]));
  }
  fill("steps", report.steps ? stepsSection(report.steps) : []);
  document.getElementById("times").open = !report.steps;
  fill("method", methodSection());
  draw();
}

start();
