"""A model's products for `matmill --model`, from the modules that Transformers builds on the meta device.

The calls follow convert()'s own plan, so what is measured and tuned is what a converted model runs.
"""

import ast
import inspect
import json
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from matmill._models.activations import find_activation
from matmill._models.experts import is_experts, is_llama4_experts, is_transposed, weight_names
from matmill._models.plan import SERVED_TOGETHER, plan_conversion, qualified
from matmill._models.selection import is_conv1d

_SHARE_AN_INPUT = (*SERVED_TOGETHER, ("q_a_proj", "kv_proj"), ("kv_proj", "gate_proj"))
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum")
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")

# How servers divide a layer among GPUs, by the end of its name.
_WHOLE = re.compile(
    r"(indexer|compressor|router|_hc)\.|(^|\.)(gate|\w*_gate|[qfg]_a_proj|kv_a_proj\w*|kv_proj|hc_\w+)$"
)
_BY_INPUTS = re.compile(r"(^|\.)((o|o_b|out|down|c|x)_proj|wo|w2|fc2|fc_out|dense|dense_4h_to_h|output_linear)$")
_BY_OUTPUTS = re.compile(
    r"(^|\.)((q|k|v|qkv|q_b|kv_b|gate|up|gate_up|dt|a|b|g|f_b|g_b)_proj|in_proj\w*|w[qkv13]|Wqkv|query_key_value|c_attn|c_fc|fc1|fc_in"
    r"|dense_h_to_4h|input_linear)$"
)


class BadParallelismError(ValueError):
    pass


class Product(NamedTuple):
    """On one GPU. A call with `experts` is a whole layer, and has the shape of its first weight."""

    name: str
    n: int
    k: int
    batches: int = 1
    experts: int = 0
    top_k: int = 0
    quantized: bool = True
    stored_plain: bool = False
    bias: bool = False
    activation: str = "none"
    down_k: int = 0
    swiglu_parameters: bool = False
    weights_on_input: bool = False
    parts: tuple[int, ...] = ()
    empty_experts: int = 0


def _share(total: int, ways: int, what: str, flag: str = "--tp") -> int:
    if total % ways:
        raise BadParallelismError(f"{what} is {total}, which {ways} GPUs cannot share equally; change {flag}")
    return total // ways


def _short(path: str) -> str:
    """`model.layers.3.mlp.down_proj` is `down`."""
    name = re.sub(r"^.*?\.\d+\.|^model\.", "", path)
    name = re.sub(
        r"\b(self_attn|attention|attn|mlp|feed_forward|block_sparse_moe)\.|_proj(?![a-z])|\.weight$", "", name
    )
    name = re.sub(r"\bshared_(experts?|mlp)\b", "shared", name)
    return name.replace("shared_expert_gate", "shared.router")


@cache
def _multiplied_attributes(kind: type) -> set[str]:
    """The names that occur in the class's matrix products. A `weight` counts wherever there is one."""
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    except (OSError, TypeError):
        return set()
    products = [
        node
        for node in nodes
        if isinstance(getattr(node, "op", None), ast.MatMult)
        or (isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _PRODUCTS)
    ]
    names = {node.attr for product in products for node in ast.walk(product) if isinstance(node, ast.Attribute)}
    return names | {"weight"} if products else names


def _expert_stacks(module: Any) -> dict[str, torch.Tensor]:
    """The first and second weights of a mixture of experts, as [experts, n, k]; or nothing.

    Without Transformers' common form, they are two stacks that the module or its children multiply by.
    """
    if is_experts(module):
        stacks = {name: getattr(module, name) for name in weight_names(module)}
        return {name: w.mT if is_transposed(module) else w for name, w in stacks.items()}
    holders = [("", module), *((name, child) for name, child in module.named_children() if hasattr(child, "weight"))]
    stacks = {
        name or leaf: w
        for name, holder in holders
        for leaf, w in holder.named_parameters(recurse=False)
        if w.dim() == 3 and leaf in _multiplied_attributes(holder.__class__)
    }
    if len(stacks) != 2:
        return {}
    (_, n, k), (_, hidden, width) = (w.shape for w in stacks.values())
    return stacks if hidden == k and n in (width, 2 * width) else {}


class _Description:
    def __init__(self, model: Any, tp: int, ep: int) -> None:
        self.model, self.config, self.tp, self.ep = model, model.config.get_text_config(), tp, ep
        self.plan = plan_conversion(model, skip=(), quantize_head=False, fuse=True)
        self.weights: Counter[Product] = Counter()
        self.calls: Counter[Product] = Counter()
        self.not_derived: dict[str, str] = {}
        self.embedding_elements = 0
        self.within_experts: set[nn.Module] = set()
        settings = getattr(model.config, "quantization_config", None) or {}
        lists = (settings.get(key) or () for key in ("ignore", "modules_to_not_convert", "exclude_modules"))
        self.ignored = [pattern for patterns in lists for pattern in patterns]

        _share(getattr(self.config, "num_attention_heads", None) or tp, tp, "num_attention_heads")
        children: dict[str, dict[str, Product]] = {}
        for path, module in self._modules_of_a_step():
            for name, product in self._products(path, module):
                owner, _, child = name.rpartition(".")
                children.setdefault(owner, {})[child] = product
        for owner, products in children.items():
            self._add_weights(owner, dict(products))
            self._add_calls(owner, dict(products))
        matrices = [m.weight for _, m in self._modules_of_a_step() if isinstance(m, nn.Linear)]
        if len(set(matrices)) < len(matrices):
            self.not_derived["the memory of shared layers"] = "each counts once for every place that has it"
        if ep > 1 and not any(call.experts for call in self.calls):
            raise BadParallelismError(f"--ep is {ep}, but the model has no experts; leave it out")

    def _modules_of_a_step(self) -> Iterator[tuple[str, nn.Module]]:
        """A shared module comes once for each place. Towers and encoders are left out."""
        within = set(self.model.get_decoder().modules()) if self.config is not self.model.config else None
        for path, module in self.model.named_modules(remove_duplicate=False):
            if within is None or module in within or module is self.model.get_output_embeddings():
                yield path, module

    def _products(self, path: str, module: Any) -> Iterator[tuple[str, Product]]:
        head = self.model.get_output_embeddings()
        if module in self.within_experts:
            return
        if (stacks := _expert_stacks(module)) and (top_k := self._top_k(path)):
            self._add_experts(path, module, stacks, top_k)
        elif isinstance(module, nn.Embedding):
            if "per_layer" in path:
                self.not_derived["the memory of per-layer embeddings"] = "they are made to be kept off the GPU"
            elif module.weight is not getattr(head, "weight", None):
                self.embedding_elements += -(-module.num_embeddings // self.tp) * module.embedding_dim
        elif module is head:
            n, k = module.weight.shape
            yield path, Product("head", -(-n // self.tp), k, quantized=False, bias=module.bias is not None)
        elif not isinstance(module, nn.modules.conv._ConvNd):
            for leaf, w in module.named_parameters(recurse=False):
                name = path if leaf == "weight" else f"{path}.{leaf}"
                if w.dim() == 2 and (isinstance(module, nn.Linear) or leaf in _multiplied_attributes(module.__class__)):
                    yield name, self._dense(name, module, *(w.mT if is_conv1d(module) else w).shape)
                elif w.dim() >= 2 and w.numel() > 64 * self.config.hidden_size:
                    self.not_derived[_short(name)] = f"matmill does not know how {type(module).__name__} uses it"

    def _dense(self, path: str, module: Any, n: int, k: int) -> Product:
        is_router = self.plan.kept.get(path) == "a router"
        name = re.sub(r"\bgate$", "router", _short(path)) if is_router else _short(path)
        product = Product(
            name, n, k, quantized=path in self.plan.layers, stored_plain=self._is_ignored(path),
            bias=getattr(module, "bias", None) is not None,
        )  # fmt: skip
        if (batches := getattr(module, "n_groups", 1)) > 1 and isinstance(module, nn.Linear):
            return product._replace(n=n // batches, batches=_share(batches, self.tp, f"the groups of {name}"))
        if self.tp == 1 or is_router or _WHOLE.search(path):
            return product
        if _BY_INPUTS.search(path):
            return product._replace(k=_share(k, self.tp, f"the input of {name}"))
        if _BY_OUTPUTS.search(path):
            return product._replace(n=self._rows_of_a_gpu(path, n))
        self.not_derived[f"the share of {name}"] = "it is counted whole on each GPU"
        return product

    def _rows_of_a_gpu(self, path: str, n: int) -> int:
        """Where there are fewer key and value heads than GPUs, each GPU has a copy of one."""
        owner, _, leaf = path.rpartition(".")
        size = getattr(self.model.get_submodule(owner), "head_dim", None)
        if size and leaf in ("k_proj", "v_proj", "wk", "wv") and n % size == 0:
            return size if self.tp % (n // size) == 0 else size * _share(n // size, self.tp, "num_key_value_heads")
        if (
            size
            and leaf in ("qkv_proj", "query_key_value")
            and 0 < n // size - self.config.num_attention_heads < 2 * self.tp
        ):
            return size * (self.config.num_attention_heads // self.tp + 2)
        return _share(n, self.tp, f"the width of {_short(path)}")

    def _is_ignored(self, path: str) -> bool:
        """Whether a quantized checkpoint left it in 16 bits."""
        return any(
            re.match(pattern[3:], path) if pattern.startswith("re:") else fnmatchcase(f".{path}.", f"*.{pattern}.*")
            for pattern in self.ignored
        )

    def _top_k(self, path: str) -> int:
        holders = [*self.model.get_submodule(path.rpartition(".")[0]).modules(), self.config]
        return next((k for holder in holders for name in _TOP_K if type(k := getattr(holder, name, None)) is int), 0)

    def _add_experts(self, path: str, module: Any, stacks: dict[str, torch.Tensor], top_k: int) -> None:
        """Those that convert() does not know count as a server would run them."""
        if self.tp % self.ep and self.ep % self.tp:
            raise BadParallelismError(f"--tp is {self.tp} and --ep is {self.ep}; one must be a multiple of the other")
        self.within_experts.update(child for name, child in module.named_children() if name in stacks)
        (_, n, k), (count, _, width) = (w.shape for w in stacks.values())
        ways = max(self.tp // self.ep, 1)
        n, width = (_share(size, ways, "an expert's width") for size in (n, width))
        experts = _share(count, self.ep, "the number of experts", "--ep")
        common = Product(
            _short(path), n, k, experts=experts, top_k=top_k, stored_plain=self._is_ignored(path),
            quantized=path in self.plan.layers or not is_experts(module), bias=getattr(module, "has_bias", False),
            empty_experts=getattr(self.config, "zero_expert_num", None) or 0,  # LongCat's, which only copy x
        )  # fmt: skip
        first, second = (_short(f"{path}.{name}") for name in stacks)
        self.weights[common._replace(name=first)] += 1
        self.weights[common._replace(name=second, n=k, k=width)] += 1
        has_function = is_experts(module) or (hasattr(module, "act_fn") and n == 2 * width)
        activation = (has_function and find_activation(module)) or "none"
        layer = common._replace(
            down_k=width,
            activation=activation if isinstance(activation, str) else "swiglu",
            swiglu_parameters=not isinstance(activation, str),
            weights_on_input=is_llama4_experts(module),
        )
        self.calls[layer] += 1

    def _add_weights(self, owner: str, products: dict[str, Product]) -> None:
        """As a server holds them: all that share an input are one."""
        for members in _SHARE_AN_INPUT:
            _join(products, owner, [member for member in members if member in products])
        self.weights.update(products.values())

    def _add_calls(self, owner: str, products: dict[str, Product]) -> None:
        for group in self.plan.groups:
            if group.owner == owner and group.obstacle is None:
                _join(products, owner, list(group.members))
        swiglu = self.plan.swiglus.get(owner)
        if swiglu is not None and not products.keys() & set(swiglu.inputs[1:]):
            products[swiglu.inputs[0]] = products[swiglu.inputs[0]]._replace(activation="swiglu")
        self.calls.update(products.values())


def _join(products: dict[str, Product], owner: str, members: list[str]) -> None:
    """Puts one product in the place of the first, if they are alike."""
    parts = [products[member] for member in members]
    if len(parts) < 2 or len({part._replace(name="", n=0) for part in parts}) > 1:
        return
    words = [_short(member).removeprefix("in_").removesuffix("_with_mqa") for member in members]
    name = _short(qualified(owner, ("" if all(len(word) == 1 for word in words) else "_").join(words)))
    rows = tuple(part.n for part in parts)
    products[members[0]] = parts[0]._replace(name=name, n=sum(rows), parts=rows)
    for member in members[1:]:
        del products[member]


def _build(config: Any) -> Any:
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{config.model_type} is not a decoder-only language model")
    text = config.get_text_config()
    if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "quantization_config", None):
        config = text  # towers may need other packages, but a checkpoint names its layers within the whole model
    for kind, known in (
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ):
        if type(config) in known:
            with torch.device("meta"):
                model = kind.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
            model.config.quantization_config = getattr(config, "quantization_config", None)
            return model
    raise ValueError(f"{config.model_type} is not a language model")


def describe(model: str, tp: int, ep: int) -> dict[str, Any]:
    """`model` is a config.json, its folder or a name on the hub. No code from any of them is run."""
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    found = _Description(_build(config), tp, ep)
    tables = {"weights": found.weights, "calls": found.calls}
    return {
        **{key: [{**p._asdict(), "count": count} for p, count in table.items()] for key, table in tables.items()},
        "embedding_elements": found.embedding_elements,
        "not_derived": [f"{part}: {why}" for part, why in found.not_derived.items()],
        "config": json.loads(config.to_json_string(use_diff=False)),
    }


def main() -> None:
    """For the command, which gives the model, TP, EP and a file for the answer."""
    model, tp, ep, path = sys.argv[1:]
    try:
        answer = describe(model, int(tp), int(ep))
    except BadParallelismError as error:
        answer = {"refusal": str(error)}
    except Exception as error:  # building a model can raise anything, and the command has its own parser
        answer = {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}
    Path(path).write_text(json.dumps(answer))
