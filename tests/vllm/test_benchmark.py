"""python -m matmill.bench.serving, on tiny models."""

import copy
import json

import pytest

import matmill
from matmill.bench import serving
from matmill.bench._engine import Engine
from matmill.bench._random_checkpoint import MODELS

SMALL = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
SMALL |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_hidden_layers": 2}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(MODELS["Qwen3-30B-A3B"] | SMALL))
    return tmp_path / "model.json"


def test_both_engines_are_compared_and_timed(model, tmp_path, capsys):
    brief = ["--batch", "1,2", "--prefill", "16", "--steps", "2", "--windows", "1", "--kernels"]
    eager = ["--engine", '{"enforce_eager": true}']
    assert serving.main([f"{model}:bf16", "--json", str(tmp_path / "out.json"), *brief, *eager]) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert row["speed"].keys() == {"1", "2", "decode", "prefill"}
    assert row["stock"]["exact_tokens"] == row["matmill"]["exact_tokens"]
    assert all(0 < serving.worst_error(row[side]) < 0.01 for side in ("stock", "matmill"))
    assert [("matmill" in json.dumps(row[side]["kernels"])) for side in ("stock", "matmill")] == [False, True]
    assert "layer 1: tokens rerouted" in capsys.readouterr().out
    for spoil in (lambda side: side, lambda side: side["layers"][1]["errors"]):
        ours = copy.deepcopy(row["matmill"])
        spoil(ours).update({key: 0.5 for key in spoil(ours) if key.endswith(("error", "experts"))})
        assert not serving.is_right(ours, row["stock"])


@pytest.mark.usefixtures("without_stock_kernels", "engine")
@pytest.mark.parametrize(("format", "limit"), [("int4", 0.01), ("fp8-block", 0.07), ("fp8-row", 0.07)])
def test_a_wrong_product_shows_in_its_layer(format, limit, model, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(serving._case(f"{model}:{format}").config))
    engine = Engine(tmp_path, [1], 1, 4, quantization="matmill", enforce_eager=True)
    found = engine.errors()
    assert len(set(found["exact_tokens"])) > 8
    assert max(serving.worst_error(found), found["logit_error"]) < limit
    monkeypatch.setattr(matmill, "moe", lambda *a, moe=matmill.moe, **k: 2 * moe(*a, **k))
    errors = engine.errors()["layers"][1]["errors"]
    assert [name for name, error in errors.items() if error > limit] == ["mlp.experts.routed_experts"]


@pytest.mark.parametrize("case", ["Qwen3-8B", "Qwen3-8B:int3", "none.json:int4", "Qwen3-8B:int4:0"])
def test_a_bad_case_is_refused(case, capsys):
    with pytest.raises(SystemExit):
        serving.main([case])
    assert "MODEL:FORMAT[:LAYERS]: " in capsys.readouterr().err
