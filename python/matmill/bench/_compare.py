"""Verifying and timing every contender on every case."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch

from matmill.bench._cases import Row, is_comparable, make_case, run_command, verify
from matmill.bench._contenders import contenders
from matmill.bench._timing import Rotation, time_in_turns

_CASE_FIELDS = ("suite", "label", "format", "m", "n", "k", "groups", "mode", "roofline_us", "weight_copies")


def compare(selection: list[str], device: torch.device) -> dict[str, Any]:
    """Prints a table, and returns the command's report with our rows in place of its own."""
    report = run_command([*selection, "--device", str(device)])
    chosen = [row for row in report["results"] if row["chosen"]]
    cases = list(filter(is_comparable, chosen))
    if len(cases) < len(chosen):
        print(
            f"Left out: {len(chosen) - len(cases)} cases that are no plain product in the default mode.",
            file=sys.stderr,
        )
    report["device"]["torch"] = torch.__version__
    report["results"] = []
    print(f"{report['device']['name']}, PyTorch {torch.__version__}")
    print(f"{'suite':10} {'format':10} {'MxNxK':22} {'operator':26} {'time us':>10} {'+-':>7} {'over ours':>9}")
    for case in cases:
        rows = list(_measure(case, report["method"], device))
        for row in rows:
            _print(row, rows[0]["time_us"])
        report["results"] += rows
    return report


def _measure(native: Row, method: dict[str, Any], device: torch.device) -> Iterator[Row]:
    case = make_case(native, device)
    rows: list[Row] = []
    rotations: list[Rotation] = []
    for name, build in contenders(case):
        row = {field: native[field] for field in _CASE_FIELDS} | dict.fromkeys(("time_us", "ci95_us", "tflops", "gbps"))
        row |= {"backend": name, "config": "", "chosen": not rows, "status": "ok", "reason": "", "error": None}
        rows.append(row)
        try:
            contender = build(case)
            error, right = verify(case, contender)
            row |= {"config": contender.config, "error": error}
            if right:
                weights = [copy.deepcopy(contender.weight) for _ in range(native["weight_copies"])]
                rotations.append(Rotation(contender.run, weights, device))
            else:
                row |= {"status": "wrong", "reason": "an element is further from the reference than rounding explains"}
        except Exception as refusal:  # other libraries refuse a case in all sorts of ways
            row |= {"status": "unsupported", "reason": f"{type(refusal).__name__}: {refusal}".splitlines()[0][:150]}

    timings = iter(time_in_turns(rotations, method, device))
    for row in rows:
        if row["status"] == "ok":
            row["time_us"], row["ci95_us"] = next(timings)
            row |= {rate: native[rate] * native["time_us"] / row["time_us"] for rate in ("tflops", "gbps")}
        yield row | ({"command_time_us": native["time_us"]} if row["chosen"] else {})


def _print(row: Row, our_time: float | None) -> None:
    shape = f"{row['m']}x{row['n']}x{row['k']}" + (f"/{row['groups']}" if row["groups"] > 1 else "")
    outcome = f"{row['status']}: {row['reason']}"
    if row["status"] == "ok":
        ratio = f"{row['time_us'] / our_time:8.2f}x" if our_time and not row["chosen"] else ""
        outcome = f"{row['time_us']:10.2f} {row['ci95_us']:7.2f} {ratio}"
    print(f"{row['suite']:10} {row['format']:10} {shape:22} {row['backend']:26} {outcome}".rstrip(), flush=True)
