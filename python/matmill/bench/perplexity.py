"""The perplexity of a language model on a text, in each format."""

import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import matmill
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


def _row(name: str, losses: Tensor, stock_losses: Tensor) -> dict[str, Any]:
    differences = losses - stock_losses
    ratio = float(differences.mean().exp())
    row = {
        "format": name,
        "perplexity": float(losses.mean().exp()),
        "change": ratio - 1,
        "standard_error": ratio * float(differences.std(correction=0)) / math.sqrt(len(losses)),
    }
    print(f"{name:16}{row['perplexity']:11.3f}{row['change']:+10.2%} ± {row['standard_error']:.2%}", flush=True)
    return row


def main(arguments: list[str] | None = None) -> int:
    parser = new_parser("matmill.bench.perplexity", __doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    add_formats(parser, "bf16,fp8-row,int4,mxfp4,nvfp4:static_6,nvfp4:mse")
    parser.add_argument("--quantize-activations", action="store_true", help="in the FP8 and FP4 formats")
    parser.add_argument("--tokens", type=positive, default=8192, help="the most to score (default: %(default)s)")
    parser.add_argument("--context", type=positive, default=1024, help="tokens in a window (default: %(default)s)")
    options = parser.parse_args(arguments)
    check_json(parser, options.json, options.text, *Path(options.model).glob("*"))
    device = use_device(parser, options.device)
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    transformers = import_transformers(parser)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids[: options.tokens + 1], device=device)
    if len(ids) < 2:
        parser.error(f"{options.text} has fewer than two tokens")
    longest = getattr(stock.config, "max_position_embeddings", math.inf)
    if options.context > longest:
        parser.error(f"--context is {options.context}, but the model takes at most {longest} tokens")

    print(f"{options.model}: {len(ids) - 1} tokens of {options.text}, in windows of {options.context}, on {device}")
    print(f"{'format':16}{'perplexity':>11}{'change':>10}")
    stock_losses = token_losses(stock, ids, options.context)
    rows = [_row(STOCK, stock_losses, stock_losses)]
    for name, conversion in options.format:
        activations = options.quantize_activations and conversion["format"] not in ("bf16", "fp16", "int4")
        model = matmill.convert(sharing_weights(stock), **conversion, quantize_activations=activations)
        rows.append(_row(name, token_losses(model, ids, options.context), stock_losses))
    if options.json:
        settings = {name: getattr(options, name) for name in ("model", "context", "quantize_activations")}
        settings |= {"text": str(options.text), "tokens": len(ids) - 1}
        write_json(options.json, {**report_header("perplexity", device), **settings, "results": rows})
    return int(not all(math.isfinite(row["perplexity"]) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
