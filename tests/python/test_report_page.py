"""The HTML report, in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pytest

from _matmill_command import command_path

LABEL = '</script><img src="x"> & <b>'

# Runs after the page's own script, as a reader would.
PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const column = (section, n) => all(`#${section} .scroll:last-child td:nth-child(${n})`).map((td) => td.textContent);
const seen = {markup: all("img, b").length, verdicts: column("speed details", 6), cases: column("speed details", 8),
              baselines: column("speed details", 4), title: document.title, open: all("details[open]").length,
              steps: [all("#steps circle").length, all("#steps strong").map((cell) => cell.textContent)],
              bars: all("#speed rect").map((bar) => +bar.getAttribute("width")),
              marks: [all("#roofline circle").length, all("#times circle").length], sorted: []};
for (const _ of "ab") {
  all("#results button").find((button) => button.textContent === "\\u00b5s").click();
  seen.sorted.push(column("results", 8).map(Number));
}
Object.assign(document.querySelector("select"), {value: "int4"}).dispatchEvent(new Event("change"));
seen.filtered = column("results", 1);
document.body.textContent = JSON.stringify(seen);
</script></body>"""


def case(format, m, us, baseline_us, config="direct"):
    """As version 0.1 wrote it, without naming the baseline."""
    common = {"suite": "shape", "label": LABEL, "format": format, "m": m, "n": 64, "k": 64, "groups": 1, "config": ""}
    common |= {"mode": "default", "status": "ok", "ci95_us": 0.5, "tflops": m / us, "gbps": 100}
    return [
        {**common, "backend": "cublaslt", "config": config, "baseline": True, "time_us": baseline_us, "speedup": 1},
        {**common, "backend": "hopper", "chosen": True, "time_us": us, "speedup": baseline_us / us},
    ]


def test_the_page_draws_sorts_filters_and_keeps_labels_as_text(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("Chromium is not installed")
    report = {
        "schema": 1,
        "version": "0.1.0",
        "device": {"name": LABEL},
        "method": {"windows": 9, "window_ms": 3, "rest_ms": 20, "warmup": 0, "seed": 0},
        "roofline": {"read_gbps": 3000, "bf16_tflops": 700},
        "results": case("bf16", 1, 9, 18) + case("bf16", 16, 100, 50) + case("int4", 1, 20, 20.5, "decode-w-bf16"),
        "model": {"name": "Qwen/Qwen3-8B/", "tp": 2, "ep": 1},
        "steps": [
            {"format": format, "tokens": tokens, "time_us": us, "weight_bytes": 10**9}
            for format, tokens, us in (("bf16", 1, 4000), ("int4", 1, 1500), ("bf16", 256, 6000), ("int4", 256, 7000))
        ],
    }
    saved, page = tmp_path / "r.json", tmp_path / "r.html"
    saved.write_text(json.dumps(report))
    subprocess.run([command_path(), "report", saved, "--html", page], check=True)
    page.write_text(page.read_text("utf-8").replace("</body>", PROBE), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"]
    dom = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, check=True, timeout=120)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom.stdout.decode(), re.DOTALL)[1]))

    assert seen["markup"] == 0
    assert seen["cases"] == [f"shape, {LABEL}"] * 3
    assert seen["title"] == f"Qwen/Qwen3-8B on {LABEL}"
    assert seen["steps"] == [4, ["6.00", "1.50"]]
    assert seen["open"] == 0
    assert seen["baselines"] == ["cuBLASLt bf16", "cuBLASLt int4, decoded first", "cuBLASLt bf16"]
    assert seen["verdicts"] == ["loss", "tie", "win"]
    assert seen["bars"][0] == pytest.approx(seen["bars"][2])
    assert seen["marks"] == [6, 6]
    assert seen["sorted"] == [[9, 18, 20, 20.5, 50, 100], [100, 50, 20.5, 20, 18, 9]]
    assert seen["filtered"] == ["int4", "int4"]
