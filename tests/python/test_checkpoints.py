import io

import pytest
import torch

import matmill
from reference import GOLDEN, LAYOUTS, needs_golden


@needs_golden
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_decodes_exactly_and_multiplies(layout, device):
    weights = matmill.load(GOLDEN / layout, device)
    expectations = matmill.load(GOLDEN / f"{layout}.expected.safetensors", device)
    for key in set(expectations) - {"source"}:
        name = "down_proj.weight" if key == "dequant" else f"experts.{key.removesuffix('.dequant')}"
        w, expected = weights[f"model.layers.0.mlp.{name}"], expectations[key]
        if key.startswith("gate_up"):
            expected = torch.cat([expected[:, ::2], expected[:, 1::2]], 1)
        assert isinstance(w, matmill.ReorderedWeight) == layout.endswith("actorder")
        assert torch.equal(w.dequantize(), expected)
        x = torch.randn(*expected.shape[:-2], 5, expected.shape[-1], device=device).to(expected.dtype)
        if expected.dim() == 3:
            y = matmill.matmul(x, w.mT, out_dtype=torch.float32)
        else:
            packed = w.pack() if isinstance(w, matmill.ReorderedWeight) else matmill.pack(w)
            y = matmill.linear(x, packed, out_dtype=torch.float32)
        exact = x.double() @ expected.double().mT
        assert (y - exact).norm() < 2**-7 * exact.norm()


@needs_golden
def test_a_reordered_weight_is_saved_compiled_and_never_mistaken():
    w = matmill.load(GOLDEN / "gptq_v1_asym_actorder")["model.layers.0.mlp.down_proj.weight"]
    x = torch.randn(3, 256).half()
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    compiled = torch.compile(matmill.linear, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, torch.load(file).to("cpu")), matmill.linear(x, w))
    with pytest.raises(ValueError, match="must be 256"):
        matmill.linear(torch.randn(3, 512).half(), w)
    with pytest.raises(TypeError):
        matmill.matmul(x, w)


def test_a_damaged_or_missing_file_is_a_value_error(tmp_path):
    with pytest.raises(ValueError, match="holds neither"):
        matmill.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"\xff" * 16)
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        matmill.load(tmp_path)
