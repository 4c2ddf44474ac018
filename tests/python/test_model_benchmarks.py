import json
import math
from pathlib import Path

import pytest
import torch

import matmill
from matmill._models import fusion
from matmill.bench import decode, perplexity
from tiny_models import tiny, tiny_config, transformers


def expect_the_released_fields(path):
    """No code of ours reads these files, so what users' scripts read must keep its name."""
    new = json.loads(path.read_text())
    old = json.loads((Path(__file__).parents[1] / "released/0.1" / f"{new['schema'].split('/')[0]}.json").read_text())
    assert new["schema"] == old["schema"]
    assert old.keys() <= new.keys()
    assert old["results"][1].keys() <= new["results"][1].keys()


def run_decode(kind, folder, device, *flags):
    torch.compiler.reset()
    tiny_config(kind).save_pretrained(folder)
    compiler = "eager" if device == "cpu" else "inductor"
    short = ["--prompt", "12", "--steps", "4", "--windows", "2", "--compiler", compiler, "--device", device]
    status = decode.main(["--model", str(folder), "--json", str(folder / "out.json"), *short, *flags])
    return status, json.loads((folder / "out.json").read_text())["results"]


def test_decoding_is_checked_and_timed(tmp_path, device):
    status, (stock, int4) = run_decode("llama", tmp_path, device, "--format", "INT4:64", "--batch", "2")
    assert (status, stock["speed"], int4["format"]) == (0, 1, "int4:64")
    assert int4["logit_error"] < 0.02
    expect_the_released_fields(tmp_path / "out.json")
    assert int4["tokens_per_second"] == pytest.approx(2e3 / int4["step_ms"])
    assert int4["speed"] == pytest.approx(stock["step_ms"] / int4["step_ms"])


def test_wrong_logits_get_no_figure(tmp_path, monkeypatch, capsys):
    right = fusion.joined_product
    monkeypatch.setattr(fusion, "joined_product", lambda *arguments: right(*arguments).flip(-1))
    status, (_, ours) = run_decode("llama", tmp_path, "cpu", "--format", "bf16")
    assert (status, ours["status"]) == (1, "wrong")
    assert "tokens_per_second" not in ours
    assert "WRONG" in capsys.readouterr().out


@torch.no_grad()  # as in the benchmark; with gradients, SwiGLU is not fused and rounds elsewhere
def test_perplexity_is_that_of_the_models_own_loss(tmp_path):
    words = {f"w{index}": index for index in range(96)}
    tokenizers = pytest.importorskip("tokenizers")
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(tmp_path)
    tiny("llama").save_pretrained(tmp_path)
    ids = torch.randint(96, (1, 50))
    (tmp_path / "text").write_text("\r\n".join(f"w{index}" for index in ids[0]), encoding="utf-8-sig")
    flags = ["--tokens", "40", "--context", "20", "--format", "nvfp4:static_6", "--device", "cpu"]
    assert perplexity.main([str(tmp_path), str(tmp_path / "text"), "--json", str(tmp_path / "out"), *flags]) == 0
    expect_the_released_fields(tmp_path / "out")

    models = tiny("llama"), matmill.convert(tiny("llama"), "nvfp4", scale_rule="static_6")
    windows = torch.cat([ids[:, :21], ids[:, 20:41]])
    for model, row in zip(models, json.loads((tmp_path / "out").read_text())["results"], strict=True):
        assert row["perplexity"] == pytest.approx(math.exp(model(windows, labels=windows).loss.item()), rel=1e-3)

    (tmp_path / "out").unlink()
    (tmp_path / "other").write_text("w5 w9 w3")
    flags += ["--format", "int4:32:search", "--calibration", str(tmp_path / "other"), "--decoded"]
    assert perplexity.main([str(tmp_path), str(tmp_path / "text"), "--json", str(tmp_path / "out"), *flags]) == 0
    row = json.loads((tmp_path / "out").read_text())["results"][-1]
    converted = matmill.convert(tiny("llama"), "int4", group_size=32, calibration=[torch.tensor([[5, 9, 3]])])
    model = tiny("llama")
    model.load_state_dict(matmill.decoded_state_dict(converted))
    assert (row["format"], row["bits_per_weight"]) == ("int4:32:search, calibrated", 4.5)
    assert row["perplexity"] == pytest.approx(math.exp(model(windows, labels=windows).loss.item()), rel=1e-3)


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (decode, ["--format", "int4:48"], "group_size is 48"),
        (decode, ["--steps", "0"], "above zero"),
        (decode, [], "too large for the CPU"),
        (decode, ["--model", __file__], "cannot build a language model"),
        (perplexity, ["model", "no-such-text"], "cannot read no-such-text"),
    ],
)
def test_bad_arguments_are_named(command, arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([*arguments, "--device", "cpu"])
    assert message in capsys.readouterr().err
