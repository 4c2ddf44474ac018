import re
from pathlib import Path

import pytest

from reference import GOLDEN, needs_golden


def run_examples(page):
    path = Path(__file__).parents[2] / page
    if not path.exists():
        pytest.skip("the tests were copied without the documentation")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)), names)
    assert names["y"].isfinite().all()


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/training.md", "docs/tuning.md"])
def test_the_examples_run(page):
    run_examples(page)


@needs_golden
def test_the_checkpoint_example_runs(tmp_path, monkeypatch):
    (tmp_path / "Qwen3-8B-AWQ").symlink_to(GOLDEN.absolute() / "awq_gemm")
    monkeypatch.chdir(tmp_path)
    run_examples("docs/checkpoints.md")


def test_the_conversion_examples_run_on_tiny_models_of_those_names(tmp_path, monkeypatch):
    from tiny_models import quantized_copy

    quantized_copy("qwen2", "nvfp4", tmp_path).rename(tmp_path / "Qwen3-8B-NVFP4")
    (tmp_path / "in").rename(tmp_path / "Qwen3-8B")
    monkeypatch.chdir(tmp_path)
    run_examples("docs/convert.md")
    run_examples("docs/transformers.md")


def test_getting_started_runs_on_a_tiny_model_of_that_name(tmp_path, monkeypatch):
    from tiny_models import tiny

    tiny("qwen2").save_pretrained(tmp_path / "Qwen/Qwen3-8B")
    monkeypatch.chdir(tmp_path)
    run_examples("docs/getting-started.md")
