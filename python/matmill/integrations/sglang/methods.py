"""Linear layers and experts.

These hold SGLang's methods and do not extend them, since its models pass by any method of a class that they know, to
fused kernels that read the parameters.
"""

import dataclasses
import logging
from typing import Any, NoReturn

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, QuantizeMethodBase
from sglang.srt.runtime_context import get_exec, get_lora, get_schedule
from torch import Tensor

import matmill
from matmill.integrations.serving import weights
from matmill.integrations.serving.tally import Tally

_LINEAR_METHODS = ("Unquantized", "Fp8", "CompressedTensors", "AWQ", "GPTQMarlin")
_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu"}
# Of MoeRunnerConfig: those that we follow, and those that do not change the result.
_KNOWN_FIELDS = """
    num_experts num_local_experts hidden_size intermediate_size_per_partition top_k params_dtype activation
    apply_router_weight_on_input routed_scaling_factor
    layer layer_id num_fused_shared_experts routing_method_type runner_backend inplace gate_up_interleaved
""".split()  # noqa: SIM905


class Method(QuantizeMethodBase):  # type: ignore[misc]
    def __init__(self, stock: Any, checkpoint: dict[str, Any] | None) -> None:
        self.stock, self.checkpoint, self.quant_config = stock, checkpoint, getattr(stock, "quant_config", None)
        self.batch_invariant = bool(get_exec().deterministic.enable_deterministic_inference)
        self.most_tokens = max(get_schedule().chunked_prefill_size or 0, get_schedule().max_prefill_tokens)
        self.is_packed = False
        self.format: str | None = None  # of its products, once they are prepared

    @staticmethod
    def refusal(stock: Any, layer: Any, name: str) -> str | None:
        raise NotImplementedError

    def read(self, layer: Any) -> dict[str, Tensor]:
        """The weights, by the prefix of their parameters. Raises ValueError for a layout that we lack."""
        raise NotImplementedError

    def prepare(self, layer: Any) -> None:
        raise NotImplementedError

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        self.stock.create_weights(*arguments, **keywords)

    def restore_weights_before_loading(self, layer: Any) -> None:
        if self.is_packed:
            _refuse_update()

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_packed:
            return
        try:
            found = self.read(layer)
        except ValueError as error:
            tally.leave(layer, str(error))
            layer.quant_method = self.stock
            self.stock.process_weights_after_loading(layer)
        else:
            for prefix, w in found.items():
                self._install(layer, w, prefix)
            self.prepare(layer)
            tally.take(layer, w, self.format)
        tally.log_when_complete()

    def _install(self, layer: Any, w: Tensor, prefix: str) -> None:
        """SGLang updates weights by writing its parameters, so a weight either is those, or refuses updates."""
        arrays = weights.arrays_of(layer, prefix)
        if not isinstance(w, matmill.QuantizedTensor):
            return
        if {part.data_ptr() for part in (w.codes, w.scales) if part is not None} == {
            a.data_ptr() for a in arrays.values()
        }:
            setattr(layer, f"matmill_{prefix}weight", w)
            return
        weights.install(layer, w, prefix)
        self.is_packed = True
        for name in arrays:
            getattr(layer, prefix + name).weight_loader = _refuse_update

    def _source(self, layer: Any) -> weights.Source:
        blocks = (getattr(owner, "weight_block_size", None) for owner in (self.stock, getattr(layer, "scheme", None)))
        return weights.Source(self.checkpoint, next(filter(None, blocks), None))


tally = Tally("SGLang", logging.getLogger("sglang.matmill"), Method)


def _refuse_update(*_: object, **__: object) -> NoReturn:
    raise RuntimeError("matmill has repacked these weights, so they cannot be updated; restart, or drop --quantization")


class LinearMethod(Method):
    @staticmethod
    def refusal(stock: Any, layer: Any, name: str) -> str | None:
        if type(stock).__name__.removesuffix("LinearMethod") not in _LINEAR_METHODS:
            return type(stock).__name__
        return weights.linear_refusal(layer, name) or ("float32" if layer.params_dtype == torch.float32 else None)

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *rest: Any, **keywords: Any
    ) -> None:
        self._sizes = list(output_partition_sizes), input_size_per_partition
        super().create_weights(layer, input_size_per_partition, output_partition_sizes, *rest, **keywords)

    def read(self, layer: Any) -> dict[str, Tensor]:
        return {"": weights.matrix(weights.arrays_of(layer), *self._sizes, self._source(layer))}

    def prepare(self, layer: Any) -> None:
        w, bias = weights.held(layer), getattr(layer, "bias", None)
        self.format = weights.product_format(layer, w)
        self.amax = weights.static_amax([getattr(layer, "input_scale", None)], self.format)

        def largest_products() -> None:
            for added in (None,) if bias is None else (None, bias):
                self.apply(
                    layer, torch.zeros(self.most_tokens, w.shape[1], dtype=layer.params_dtype, device=w.device), added
                )

        weights.warm((self.format, weights.kind_of(w, bias, self.amax)), largest_products)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.apply_into(layer, x, None, bias)

    def apply_into(self, layer: Any, x: Tensor, output: Tensor | None, bias: Tensor | None = None) -> Tensor:
        w, invariant = weights.held(layer), self.batch_invariant
        return matmill.linear(x, w, bias, out=output, format=self.format, batch_invariant=invariant, x_amax=self.amax)


class ExpertsMethod(Method, FusedMoEMethodBase):  # type: ignore[misc]
    @staticmethod
    def refusal(stock: Any, layer: Any, name: str) -> str | None:
        config, runner = layer.moe_runner_config, get_moe_runner_backend()
        is_fp4_or_mx = getattr(stock, "is_fp4_expert", False) or getattr(stock, "use_mxfp8", False)
        if type(stock).__name__ not in ("UnquantizedFusedMoEMethod", "Fp8MoEMethod") or is_fp4_or_mx:
            return type(stock).__name__
        if config.activation not in _ACTIVATIONS:
            return f"the activation {config.activation}"
        for field in dataclasses.fields(config):
            if field.name not in _KNOWN_FIELDS and getattr(config, field.name) != field.default:
                return f"the field {field.name}"
        if not (get_moe_a2a_backend().is_none() and (runner.is_auto() or runner.is_triton())):
            return "all-to-all kernels, or a runner that was asked for"
        moe = get_exec().moe
        if layer.with_bias or get_lora().enable_lora or moe.enable_eplb or moe.enable_paged_experts:
            return "biases, adapters, load balancing or paging"
        return None

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.stock.create_moe_runner(layer, moe_runner_config)
        self.runner = self.stock.runner

    def read(self, layer: Any) -> dict[str, Tensor]:
        if not (layer.runner_backend and layer.runner_backend.is_triton()):  # whose inputs and scaling we follow
            raise ValueError(f"the runner {layer.runner_backend}")
        _, hidden, width = layer.w2_weight.shape
        sizes = {"w13_": ([width] * 2, hidden), "w2_": ([hidden], width)}
        return {p: weights.stack(weights.arrays_of(layer, p), *size, self._source(layer)) for p, size in sizes.items()}

    def prepare(self, layer: Any) -> None:
        first, second = weights.held(layer, "w13_"), weights.held(layer, "w2_")
        self.format = weights.product_format(layer, first)
        scales = [getattr(layer, f"{prefix}input_scale", None) for prefix in ("w13_", "w2_")]
        self.amax = weights.static_amax(scales, self.format)
        weights.warm(
            (self.format, layer.moe_runner_config.activation, layer.top_k, weights.kind_of(first, second, self.amax)),
            lambda: self._run(layer, *weights.largest_batch(layer, first, self.most_tokens, len(first))),
        )

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing = dispatch_output.topk_output  # its ids are this rank's own, or -1
        return StandardCombineInput(
            self._run(layer, dispatch_output.hidden_states, routing.topk_weights, routing.topk_ids)
        )

    def _run(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        config = layer.moe_runner_config
        y = matmill.moe(
            x,
            weights.held(layer, "w13_"),
            weights.held(layer, "w2_"),
            topk_ids,
            topk_weights,
            activation=_ACTIVATIONS[config.activation],
            weights_on_input=config.apply_router_weight_on_input,
            activation_amax=self.amax,
            format=self.format,
            batch_invariant=self.batch_invariant,
        )
        return y if config.routed_scaling_factor in (None, 1) else y.mul_(config.routed_scaling_factor)
