// The sections of the page.
const report = JSON.parse(document.getElementById("data").textContent);
const COLORS = ["#2f7ed8", "#e07b00", "#1a9e77", "#cc5fa0", "#8a6fd6", "#a08a1c", "#22a5bd", "#d9463e"];

const widthOf = (row) => `${row.n ? `${row.n}×` : ""}${row.k}${row.groups === 1 ? "" : `/${row.groups}`}`;
const shapeOf = (row) => `${row.m}×${widthOf(row)}`;
const noteOf = (row) => [row.suite, row.label, row.mode === "default" ? "" : row.mode].filter(Boolean).join(", ");
const caseOf = (row) => JSON.stringify([row.format, shapeOf(row), row.tokens, noteOf(row)]);
const tipOf = (row) => `${row.format} ${shapeOf(row)} (${noteOf(row)}): ${row.time_us.toFixed(2)} µs on ${row.backend} ${row.config}`;
const field = (title, name, digits) => ({ title, value: (row) => row[name], digits });
const ratio = (value) => element("span", { class: value < 1 ? "loss" : value > 1 ? "win" : "" }, `${value.toFixed(2)}×`);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** A section without content is hidden, unless it has an excuse. */
function fill(id, children, excuse) {
  const section = document.getElementById(id);
  section.hidden = children.length === 0 && !excuse;
  section.querySelector("p.note")?.toggleAttribute("hidden", children.length === 0);
  section.querySelector("div").replaceChildren(...(children.length > 0 ? children : [element("p", {}, excuse ?? "")]));
}

function speedSection(timed) {
  const baselines = new Map(timed.filter((row) => row.baseline).map((row) => [caseOf(row), row]));
  const rows = timed.filter((row) => row.chosen && row.speedup > 0).sort((a, b) => a.speedup - b.speedup);
  if (rows.length === 0) return [];
  const verdict = (row) => {
    const baseline = baselines.get(caseOf(row));
    const gap = Math.abs(row.time_us * row.speedup - row.time_us);
    return gap <= row.ci95_us + (baseline?.ci95_us ?? 0) ? "tie" : row.speedup > 1 ? "win" : "loss";
  };
  const reach = most([0.2, ...rows.map((row) => Math.abs(Math.log(row.speedup)))]);
  const bar = (speedup, row) => {
    const length = (120 * Math.log(speedup)) / reach;
    return element("svg", { class: "bar", viewBox: "0 0 240 12" }, [
      element("rect", { class: verdict(row), fill: "gray", x: 120 + Math.min(length, 0), width: Math.abs(length), height: 12 }),
      element("line", { x1: 120, x2: 120, y2: 12, stroke: "currentColor" }),
    ]);
  };
  const count = (title, kind) => ({ title, digits: 0, value: (group) => group.filter((row) => verdict(row) === kind).length });
  const mean = (group) => Math.exp(group.reduce((sum, row) => sum + Math.log(row.speedup), 0) / group.length);
  const speed = (title, value) => ({ title, value, digits: 2, show: ratio });
  return [
    sortableTable(
      [
        { title: "format", value: (group) => group[0].format },
        { title: "mode", value: (group) => group[0].mode },
        speed("geometric mean", mean), speed("worst", (group) => group[0].speedup), speed("best", (group) => group.at(-1).speedup),
        count("losses", "loss"), count("ties", "tie"), count("wins", "win"),
      ],
      [...groupBy(rows, (row) => `${row.format} ${row.mode}`).values()],
    ),
    element("br"),
    sortableTable(
      [
        field("format", "format"), { title: "m×n×k/experts", value: shapeOf }, speed("speed", (row) => row.speedup),
        { title: "← slower, faster →", value: (row) => row.speedup, show: bar }, { title: "verdict", value: verdict },
        field("back end", "backend"), { title: "case", value: noteOf },
      ],
      rows,
    ),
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
  const rows = timed.filter((row) => row.m > 0);
  if (rows.length === 0) return [];
  const lineOf = (row) => `${widthOf(row)}${row.tokens ? " layer" : ""}${row.suite.startsWith("train") ? ` ${row.suite}` : ""}`;
  const lines = [...groupBy(rows, lineOf).keys()];
  const color = (line) => COLORS[lines.indexOf(line)] ?? `hsl(${(lines.indexOf(line) * 137.5) % 360} 45% 55%)`;
  const point = (row) => ({ x: row.m, y: row.time_us, tip: tipOf(row) });
  const panels = [...groupBy(rows, (row) => row.format + (row.mode === "default" ? "" : `, ${row.mode}`))].map(([caption, group]) =>
    logChart(caption, "m", "µs", 2, [...groupBy(group, lineOf)].flatMap(([line, members]) => [
      { color: color(line), joined: true, baseline: true, points: members.filter((row) => row.baseline).map(point) },
      { color: color(line), joined: true, points: members.filter((row) => row.chosen || !row.baseline).map(point) },
    ])));
  const legend = lines.map((line) => element("span", {}, [element("span", { style: `color: ${color(line)}` }, "● "), line]));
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
      { ...field("speed", "speedup", 2), show: ratio },
      { ...field("error", "error", 1), show: (error) => error.toExponential(1) },
      ...(rows.some((row) => row.watts) ? [field("W", "watts", 0), field("MHz", "clock_mhz", 0), field("J", "joules", 4)] : []),
      { title: "case", value: noteOf }, { title: "config", value: (row) => [row.config, row.reason].filter(Boolean).join(": ") },
    ],
    rows,
  );
}

function stepsTable(steps) {
  const scaled = (title, name, unit) => ({ title, digits: 3, value: (step) => (step[name] === null ? null : step[name] / unit) });
  return sortableTable(
    [
      field("tokens", "tokens", 0), { title: "format", value: (step) => step.format + (step.constant_weights ? ", constant-weights" : "") },
      scaled("ms", "time_us", 1e3), scaled("cuBLASLt ms", "baseline_us", 1e3), scaled("weights GB", "weight_bytes", 1e9), field("lacks", "lacks"),
    ],
    steps,
  );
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
  // A case stands for what the API runs and the baseline; without the former, for its fastest candidate.
  const timed = [...groupBy(rows.filter((row) => row.time_us > 0), caseOf).values()].flatMap((group) => {
    const main = group.find((row) => row.chosen) ?? group.reduce((a, b) => (b.time_us < a.time_us ? b : a));
    return group.filter((row) => row === main || row.baseline);
  });
  fill("speed", speedSection(timed), "No case has a time for both the API's choice and cuBLASLt.");
  fill("roofline", rooflineSection(timed), "There is no roofline: it needs timed products on a GPU.");
  fill("times", timesSection(timed), "Nothing was timed.");
  fill("results", [resultsTable(rows)]);
}

function start() {
  document.title = document.querySelector("h1").textContent = `matmill on ${report.device.name}`;
  const count = (status) => report.results.filter((row) => row.status === status).length;
  document.getElementById("counts").append(`${count("ok")} verified and timed, ${count("unsupported")} unsupported, ${count("wrong")} wrong`);
  const alerts = [count("wrong") > 0 && "Some results are wrong: sort the table by status.", report.interrupted && `The run stopped early: ${report.interrupted}`];
  document.getElementById("alerts").append(...alerts.filter(Boolean).map((words) => element("p", {}, words)));
  for (const name of ["suite", "format", "mode"]) {
    const values = [...groupBy(report.results, (row) => row[name]).keys()];
    if (values.length < 2) continue;
    const select = element("select", { name }, ["all", ...values].map((value) => element("option", { value }, value)));
    select.addEventListener("change", draw);
    document.getElementById("filters").append(element("label", {}, [`${name} `, select]));
  }
  fill("steps", report.steps ? [stepsTable(report.steps)] : []);
  fill("method", methodSection());
  draw();
}

start();
