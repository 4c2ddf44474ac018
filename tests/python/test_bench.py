import json

import pytest
import torch

from matmill.bench import _contenders
from matmill.bench.__main__ import main
from matmill.bench._timing import estimate


def run(tmp_path, *arguments):
    status = main([*arguments, "--json", str(tmp_path / "report.json")])
    return status, json.loads((tmp_path / "report.json").read_text())


def test_ours_and_pytorchs_operators_are_timed_side_by_side(device, tmp_path):
    status, report = run(tmp_path, "--device", device, "--shape", "16x1024x1024", "--format", "bf16,fp8-tensor,int4")
    rows = {(row["format"], row["backend"]): row for row in report["results"]}
    assert (status, report["schema"]) == (0, 1)
    for format, peer in (("bf16", "matmul"), ("fp8-tensor", "_scaled_mm"), ("int4", "_weight_int4pack_mm")):
        ours, theirs = rows[format, "matmill.linear"], rows[format, f"torch.{peer}"]
        assert (ours["chosen"], ours["status"], theirs["chosen"]) == (True, "ok", False)
        assert ours["time_us"] > 0 < ours["error"] < 0.01
        assert theirs["status"] == "ok" or (device, theirs["status"]) == ("cpu", "unsupported"), theirs["reason"]


def test_grouped_cases_and_overheads_are_measured(tmp_path):
    status, report = run(tmp_path, "--device", "cpu", "--suite", "moe-4", "--format", "bf16", "--overheads")
    assert status == 0
    assert {row["backend"] for row in report["results"]} == {"matmill.grouped_linear", "torch._grouped_mm"}
    assert {"host_time_ratio_bf16_m16", "host_time_ratio_moe_compiled", "first_call_s", "graph_time_ratio"} < set(
        report["overheads"]
    )


def test_one_wrong_element_gets_no_time(tmp_path, monkeypatch):
    def spoiled(x, w, format):
        out = x @ w.T
        out[-1, -1] += 1
        return out

    monkeypatch.setattr(_contenders.matmill, "linear", spoiled)
    status, report = run(tmp_path, "--device", "cpu", "--shape", "8x64x64", "--format", "bf16")
    assert (status, report["results"][0]["status"], report["results"][0]["time_us"]) == (1, "wrong", None)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--format", "fp9"], 2), (["--device", "tpu"], 2), (["--device", f"cuda:{torch.cuda.device_count()}"], 3)],
)
def test_bad_usage_has_the_commands_exit_status(arguments, status):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == status


def test_nine_samples_lose_one_from_each_end():
    assert estimate([100, 2, 3, 4, 5, 6, 7, 8, -100]) == (5, 3)
