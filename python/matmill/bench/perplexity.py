"""The perplexity of a language model on a text, in each format."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import matmill
from matmill._joining import layout_of
from matmill._native.formats import W4A8
from matmill.bench._arguments import check_json, new_parser, positive, use_device, write_json
from matmill.bench._models import STOCK, add_formats, import_transformers, report_header, sharing_weights


@torch.no_grad()
def token_losses(model: Any, ids: Tensor, context: int) -> Tensor:
    """The negative log-likelihood of each token but the first. Windows of `context` tokens do not overlap."""
    losses = []
    for inputs, targets in zip(ids[:-1].split(context), ids[1:].split(context), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none"))
    return torch.cat(losses).double()


def _bits_per_weight(model: Any) -> float:
    """Of the quantized weights, with their scales, as files hold them."""
    weights = [p for p in model.parameters() if isinstance(p, matmill.QuantizedTensor)]
    parts = [part for w in weights for part in layout_of(w)._replace(packed=False).parts(w.shape)]
    stored = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    return 8 * stored / sum(w.numel() for w in weights) if weights else 16


def _read(parser: argparse.ArgumentParser, path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {path} as UTF-8 text: {error}")


def _row(name: str, bits: float, losses: Tensor, stock_losses: Tensor) -> dict[str, Any]:
    differences = losses - stock_losses
    ratio = float(differences.mean().exp())
    row = {
        "format": name,
        "bits_per_weight": bits,
        "perplexity": float(losses.mean().exp()),
        "change": ratio - 1,
        "standard_error": ratio * float(differences.std(correction=0)) / math.sqrt(len(losses)),
    }
    print(f"{name:26}{bits:5.2f}{row['perplexity']:11.3f}{ratio - 1:+10.2%} ± {row['standard_error']:.2%}", flush=True)
    return row


def main(arguments: list[str] | None = None) -> int:
    parser = new_parser("matmill.bench.perplexity", __doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    add_formats(parser, "bf16,fp8-row,int4,mxfp4,nvfp4:static_6,nvfp4:mse")
    parser.add_argument(
        "--calibration", type=Path, metavar="FILE", help="another text, for a second row of each :search"
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--quantize-activations", action="store_true", help="in the FP8 and FP4 formats")
    how.add_argument("--decoded", action="store_true", help="PyTorch multiplies the decoded weights; faster on a CPU")
    parser.add_argument("--tokens", type=positive, default=8192, help="the most to score (default: %(default)s)")
    parser.add_argument("--context", type=positive, default=1024, help="tokens in a window (default: %(default)s)")
    options = parser.parse_args(arguments)
    paths = [options.text, *([options.calibration] if options.calibration else [])]
    check_json(parser, options.json, *paths, *Path(options.model).glob("*"))
    device = use_device(parser, options.device)
    texts = [_read(parser, path) for path in paths]
    if options.calibration and not any(each.options.get("scale_rule") == "search" for each in options.format):
        parser.error("--calibration applies to formats with the rule search, such as int4:search")
    if options.decoded and any(each.options["format"] in W4A8.values() for each in options.format):
        parser.error("--decoded leaves activations in 16 bits, so it takes no -a8 format")
    transformers = import_transformers(parser)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    tokenized = [torch.tensor(tokenizer(text, verbose=False).input_ids, device=device) for text in texts]
    for path, tokens in zip(paths, tokenized, strict=True):
        if len(tokens) < 2:
            parser.error(f"{path} has fewer than two tokens")
    ids = tokenized[0][: options.tokens + 1]
    batches = [
        window for tokens in tokenized[1:] for window in tokens[None, : options.tokens].split(options.context, 1)
    ]
    longest = getattr(stock.config, "max_position_embeddings", math.inf)
    if options.context > longest:
        parser.error(f"--context is {options.context}, but the model takes at most {longest} tokens")

    print(f"{options.model}: {len(ids) - 1} tokens of {options.text}, in windows of {options.context}, on {device}")
    print(f"{'format':26}{'bits':>5}{'perplexity':>11}{'change':>10}")
    stock_losses = token_losses(stock, ids, options.context)
    rows = [_row(STOCK, 16, stock_losses, stock_losses)]
    for name, conversion in options.format:
        activations = options.quantize_activations and conversion["format"] not in ("bf16", "fp16", "int4")
        for calibration in (None, batches) if batches and conversion.get("scale_rule") == "search" else (None,):
            model = sharing_weights(stock)
            matmill.convert(model, **conversion, quantize_activations=activations, calibration=calibration)
            label, bits = f"{name}, calibrated" if calibration else name, _bits_per_weight(model)
            if options.decoded:
                state, model = matmill.decoded_state_dict(model), sharing_weights(stock)
                model.load_state_dict({key: t.to(stock.dtype) for key, t in state.items()}, assign=True)
            rows.append(_row(label, bits, token_losses(model, ids, options.context), stock_losses))
    if options.json:
        settings = {name: getattr(options, name) for name in ("model", "context", "quantize_activations", "decoded")}
        settings |= {"text": str(options.text), "tokens": len(ids) - 1}
        settings |= {"calibration": str(options.calibration)} if batches else {}
        write_json(options.json, {**report_header("perplexity", device), **settings, "results": rows})
    return int(not all(math.isfinite(row["perplexity"]) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
