import json
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

import matmill
from _matmill_command import command_path


@pytest.fixture(autouse=True)
def _untuned_afterwards():
    yield
    matmill.use_tuning(None)
    matmill.record_problems(None)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_block_tunes_what_ran_inside_it(tmp_path, device, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    path = tmp_path / "tuning.jsonl"
    x = torch.randn(5, 128, dtype=torch.bfloat16, device=device)
    w = torch.randn(64, 128, dtype=torch.bfloat16, device=device)
    packed = matmill.pack(matmill.quantize(w, "nvfp4"))
    with matmill.tuning(path, device=device):
        before = matmill.linear(x, w)
        matmill.linear(x, packed)
        assert "no entry" in matmill.explain(x, w).reason
    assert sorted(entry["problem"].split()[0] for entry in lines_of(path)) == ["bf16", "nvfp4-a16"]
    for weight in (w, packed):
        assert "tuned in" in (reason := matmill.explain(x, weight).reason) or "nothing faster" in reason
    torch.testing.assert_close(matmill.linear(x, w), before)
    matmill.use_tuning(None)
    assert str(path) not in matmill.explain(x, w).reason


def test_the_passes_of_training_are_tuned_too(tmp_path, device):
    path, ids = tmp_path / "tuning.jsonl", torch.zeros(4, 1, dtype=torch.int32, device=device)
    shapes = (4, 16), (2, 32, 16), (2, 16, 16), (4, 1)
    x, up, down, weights = (torch.randn(shape).to(device, torch.bfloat16).requires_grad_() for shape in shapes)
    with matmill.tuning(path, device=device):
        matmill.moe(x, up, down, ids, weights).sum().backward()
        for rows in (x, x[:0]):
            matmill.grouped_linear(rows.detach(), up, ids[:3, 0]).sum().backward()
    problems = " ".join(entry["problem"] for entry in lines_of(path))
    assert problems.count("forward-pass") == 1
    if device == "cpu":  # on a GPU, what only the generic back end takes is left out
        assert problems.count("backward-pass") == problems.count("weight-gradient") == 1


def test_a_block_that_fails_tunes_nothing_and_gives_recording_back(tmp_path):
    x = torch.randn(2, 8)
    matmill.record_problems(tmp_path / "problems.jsonl")
    with pytest.raises(KeyError), matmill.tuning(tmp_path / "tuning.jsonl"):
        raise KeyError(matmill.linear(x, x))
    for _ in range(3):
        matmill.linear(x[:1], x)
    matmill.record_problems(None)
    assert lines_of(tmp_path / "tuning.jsonl") == []
    assert [(line["m"], line["calls"]) for line in lines_of(tmp_path / "problems.jsonl")] == [(1, 3)]


def test_bad_arguments_are_refused_before_the_block(tmp_path):
    with pytest.raises(ValueError, match="cannot read"):
        matmill.use_tuning(tmp_path / "missing.jsonl")
    with pytest.raises(ValueError, match="budget is 0"), matmill.tuning(tmp_path / "tuning.jsonl", budget=0):
        pytest.fail("the block ran")


def test_the_variables_record_until_exit_and_warn_once(tmp_path):
    (tmp_path / "tuning.jsonl").write_text('{"matmill_tuning":1,"prob\n')
    program = "import torch, matmill\nx = torch.ones(2, 8)\nfor _ in range(4): matmill.linear(x, x)"
    variables = {**os.environ, "MATMILL_TUNING": "tuning.jsonl", "MATMILL_RECORD": "problems.jsonl"}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, capture_output=True, check=True)
    assert done.stderr.count(b"matmill: warning: tuning.jsonl: line 1 is ignored") == 1
    assert [line["calls"] for line in lines_of(tmp_path / "problems.jsonl")] == [4]


def test_a_file_that_serves_no_call_says_so_at_exit(tmp_path):
    (tmp_path / "tuning.jsonl").touch()
    program = "import torch, matmill\nmatmill.linear(torch.ones(2, 8), torch.ones(2, 8))\nprint(matmill.tuning_hits())"
    variables = {**os.environ, "MATMILL_TUNING": str(tmp_path / "tuning.jsonl")}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True, check=True)
    assert "calls=1, hits=0" in done.stdout
    assert "served none of this program's 1 calls" in done.stderr


def test_a_forked_worker_leaves_all_its_counts(tmp_path):
    def work():
        matmill.record_problems(tmp_path / "problems.jsonl")
        for _ in range(3):
            matmill.linear(torch.ones(2, 8), torch.ones(2, 8))

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert [line["calls"] for line in lines_of(tmp_path / "problems.jsonl")] == [3]


def test_two_ranks_of_torchrun_share_the_problems(tmp_path):
    path = tmp_path / "tuning.jsonl"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    tune = [command_path(), "tune", "--device", "cpu", "--shape", "1x8x8,2x8x8,4x8x8", "-o", path]
    done = subprocess.run([*torchrun, *loopback, *tune], capture_output=True, text=True, check=True, timeout=120)
    assert "Rank 0 of 2 takes 2 of 3" in done.stdout
    assert "Rank 1 of 2 takes 1 of 3" in done.stdout
    assert sorted(entry["m"] for entry in lines_of(path)) == [1, 2, 4]
