"""The files in tests/released were written by the version that names their folder, and must open in every later one."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import matmill
from _matmill_command import command_path

RELEASED = Path(__file__).parents[1] / "released/0.1"


def command(*arguments):
    return subprocess.run([command_path(), *arguments], capture_output=True, text=True, check=True)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_results_keep_every_figure(tmp_path):
    saved = RELEASED / "results.json"
    command("report", saved, "--html", tmp_path / "page")
    page = (tmp_path / "page").read_text().partition('type="application/json">')[2]
    old, new = json.loads(saved.read_text()), json.loads(page.partition("</script>")[0])
    for table in ("results", "steps"):
        for before, after in zip(old.pop(table), new[table], strict=True):
            assert before.items() <= after.items()
    assert old.items() <= new.items()
    assert command("compare", saved, saved).stdout.startswith("0 slower, 0 faster")


@pytest.mark.parametrize("name", ["recording.jsonl", "tuning.jsonl"])
def test_every_problem_is_tuned_again_and_no_line_is_lost(name, tmp_path):
    path = Path(shutil.copy(RELEASED / name, tmp_path))
    done = command("tune", path, "-o", path, "--retune", "--device", "cpu", "--rest-ms", "0", "--window-ms", "0")
    assert done.stderr == ""
    assert "4 tuned" in done.stdout
    assert {line["problem"] for line in lines_of(path)} == {line["problem"] for line in lines_of(RELEASED / name)}


def test_saved_tensors_hold_the_same_values():
    saved = torch.load(RELEASED / "tensors.pt")
    for name, tensor in saved["tensors"].items():
        assert torch.equal(tensor.dequantize(torch.float32), saved["decoded"][name]), name
    torch.testing.assert_close(matmill.linear(saved["x"], saved["reordered"]), saved["reordered product"])


@pytest.mark.parametrize("mode", ["current", "delayed"])
def test_a_training_layer_resumes(mode):
    state = torch.load(RELEASED / "tensors.pt")["layers"][mode]
    layer = matmill.nn.Linear(16, 16, fp8=mode, dtype=torch.bfloat16)
    layer.load_state_dict(state)
    for name, tensor in state.items():
        assert torch.equal(layer.state_dict()[name], tensor), name


def test_a_converted_models_state_gives_the_same_logits():
    transformers = pytest.importorskip("transformers")
    saved = torch.load(RELEASED / "converted.pt")
    config = transformers.LlamaConfig.from_dict(saved["config"])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    matmill.convert(model, "int4", group_size=32).load_state_dict(saved["state"])
    with torch.no_grad():
        logits = model(torch.arange(4)[None]).logits
    # A later version may fuse other steps, and so round to bf16 in other places.
    assert (logits - saved["logits"]).norm() < 0.01 * saved["logits"].norm()


def test_quantized_checkpoints_hold_the_same_values():
    for format, rows in torch.load(RELEASED / "checkpoints/first_rows.pt").items():
        weight = matmill.load(RELEASED / "checkpoints" / format)["model.layers.0.mlp.up_proj.weight"]
        assert torch.equal(weight.dequantize(torch.float32)[: len(rows)], rows), format
