"""Modal's client runs the function on this machine; nothing calls the service."""

import contextlib
import json
import sys

import pytest

from matmill.modal import main

modal = pytest.importorskip("modal")

QUICK = ["--device", "cpu", "--format", "bf16", "--windows", "5", "--rest-ms", "0", "--quiet"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command, flags=()):
    return main(["--gpu", "B200", "--local", *flags, "--", *command])


def test_inputs_travel_and_results_come_back(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps({**sizes, "vocab_size": 77, "hidden_act": "silu"}))
    assert run("bench", "--model", ".", "--tokens", "1", "--json=a b.json", "--csv", "out.csv", *QUICK) == 0
    results = json.loads((tmp_path / "a b.json").read_text())["results"]
    assert (77, 32, "ok") in [(row["n"], row["k"], row["status"]) for row in results]
    assert len((tmp_path / "out.csv").read_text().splitlines()) == len(results) + 1


def test_a_tuning_file_is_added_to(tmp_path):
    assert run("tune", "--shape", "2x16x16", *QUICK) == 0
    first = (tmp_path / "matmill-tuning.jsonl").read_text().splitlines()
    assert run("tune", "--shape", "3x16x16", *QUICK) == 0
    assert set(first) < set((tmp_path / "matmill-tuning.jsonl").read_text().splitlines())


def test_a_failed_command_keeps_its_status_and_the_old_file(tmp_path):
    (tmp_path / "out.json").write_text("old")
    assert run("bench", "--shape", "wrong", "--json", "out.json") == 2
    assert (tmp_path / "out.json").read_text() == "old"


def test_results_come_back_after_the_timeout(tmp_path):
    shapes = ",".join(f"{m}x16x16" for m in range(1, 200))
    assert run("bench", "--shape", shapes, "--device", "cpu", "--json", "out.json", flags=["--timeout", "1"]) == 130
    assert json.loads((tmp_path / "out.json").read_text())["interrupted"]


@pytest.mark.parametrize(
    ("command", "message"),
    [(["quantize"], "one of bench"), (["bench", "--json", "a/b"], "cannot write"), (["bench", "--model", "x"], "'x'")],
)
def test_mistakes_are_found_before_renting(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*command)
    assert message in capsys.readouterr().err


def test_an_output_may_not_be_an_input(tmp_path, capsys):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        run("bench", "--model", ".", "--json", "config.json")
    assert "is also an input" in capsys.readouterr().err


def test_ctrl_c_says_that_the_results_are_lost(monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(modal.App, "run", lambda _: contextlib.suppress(KeyboardInterrupt))
    monkeypatch.setattr(modal.Function, "remote", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main(["--gpu", "B200", "--", "info"])
    assert "results are lost" in capsys.readouterr().err


def test_python_is_added_only_to_images_without_it(monkeypatch):
    version, added, real = "{}.{}".format(*sys.version_info), [], modal.Image.from_registry
    monkeypatch.setattr(modal.Image, "from_registry", lambda tag, add_python: added.append(add_python) or real(tag))
    for image in (f"python:{version}-bookworm", "ubuntu:24.04"):
        run("info", flags=["--image", image])
    assert added == [None, version]
    with pytest.raises(SystemExit, match="2"):
        run("info", flags=["--image", "python:3.1"])
