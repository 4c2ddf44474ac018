"""Every `matmill` command line of the manual, on the CPU with small stand-ins for its models and shapes."""

import json
import re
import shlex
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from _matmill_command import command_path

ROOT = Path(__file__).parents[2]
BRIEFLY = {"--window-ms": "0", "--rest-ms": "0"}
CONFIG = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "hidden_act": "silu",
    "num_attention_heads": 8,
    "num_hidden_layers": 1,
    "vocab_size": 256,
}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def command_lines(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    starts = (re.search(r"(?<!-m )(?<![\w/.`-])matmill (\w.*)", line.split(" # ")[0]) for line in lines)
    return [shlex.split(start[1]) for start in starts if start]


def on_the_cpu(words):
    def smaller(number):
        return str(max(int(number[0]) // 32, 8) if int(number[0]) >= 256 else number[0])

    words = list(words)
    for i, flag in enumerate(words[:-1]):
        if flag in ("--shape", "--grouped", "--experts", "--hidden"):
            words[i + 1] = re.sub(r"\d+", smaller, words[i + 1])
        elif flag in ("--suite", "--format"):
            words[i + 1] = ",".join(words[i + 1].split(",")[:2])
        elif flag == "--random":
            words[i + 1] = "3"
        elif flag in ("--backend", "--device"):
            words[i + 1] = "cpu"
    defaults = {"--device": "cpu"} if words[0] in ("bench", "check", "tune", "warm") else {}
    defaults |= {"bench": BRIEFLY | {"--windows": "1"}, "tune": BRIEFLY, "check": {"--random": "3"}}.get(words[0], {})
    if "--sustained" in words:  # heats for every format
        defaults["--format"] = "bf16"
    return words + [word for flag, value in defaults.items() if flag not in words for word in (flag, value)]


def write_model(folder, config):
    weight = torch.randn(128, 256).numpy().tobytes()
    entry = {"dtype": "F32", "shape": [128, 256], "data_offsets": [0, len(weight)]}
    header = json.dumps({"model.layers.0.mlp.up_proj.weight": entry}).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + weight)


@pytest.fixture
def users_folder(tmp_path):
    for model in (".", "Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-32B", "Qwen/Qwen3-8B"):
        write_model(tmp_path / model, CONFIG)
    write_model(tmp_path / "DeepSeek-R1", CONFIG | EXPERTS)
    problem = {"matmill_problem": 1, "problem": "bf16 n=64 k=128 x=bf16 w=bf16 out=bf16", "m": 16, "calls": 320}
    (tmp_path / "problems.jsonl").write_text(json.dumps(problem) + "\n")
    (tmp_path / "tunableop_untuned0.csv").write_text("GemmTunableOp_BFloat16_TN,tn_64_16_128_ld_128_128_64\n")
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))] if command_lines(page)],
    ids=lambda page: page.name,
)
def test_the_commands_run(page, users_folder):
    for words in command_lines(page):
        if words[0] == "compare":  # against itself, since times on a busy CPU differ
            (users_folder / words[1]).write_bytes((users_folder / words[2]).read_bytes())
        done = subprocess.run([command_path(), *on_the_cpu(words)], cwd=users_folder, capture_output=True, text=True)
        if words[0] == "fit":  # reads its files, but takes only a Hopper card's times
            assert "was measured on CPU" in done.stderr
            continue
        assert done.returncode == 0, f"matmill {shlex.join(words)}\n{done.stderr}"
