"""One vLLM engine on random weights, as matmill.bench.serving drives it."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import Tensor, nn
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from matmill.bench import _random_checkpoint
from matmill.bench._layer_errors import LayerErrors

_PROMPT, _FIRST_STEPS = 32, 4
_PREFILL_PROMPTS, _COMPARED_PROMPTS = 4, 16
_LISTED_KERNELS = 24


@register_model_loader("matmill-random")
class _RandomLoader(DummyModelLoader):  # type: ignore[misc]
    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        vars(model)["random_matrices"] = _random_checkpoint.fill(model)


class Engine:
    """`folder` has the config.json. vLLM must keep its core in this process."""

    def __init__(self, folder: Path, batches: list[int], steps: int, prefill: int, **arguments: Any) -> None:
        self._batches, self._steps, self._prefill_prompt = batches, steps, -(-prefill // _PREFILL_PROMPTS)
        config = vllm.transformers_utils.config.get_config(str(folder), trust_remote_code=False)
        for name in config.architectures:  # which spares a process that imports all of vLLM to inspect it
            vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
        self._compared = max(_COMPARED_PROMPTS, max(batches) // _PROMPT + 1)  # more tokens than any graph holds
        sequences, decoded = max(*batches, self._compared), _PROMPT + _FIRST_STEPS + steps
        block = 16 if torch.cuda.is_available() else 128
        tokens = max(sequences * (decoded + block), _PREFILL_PROMPTS * (self._prefill_prompt + block)) + block
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        defaults = {
            "load_format": "matmill-random",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": max(decoded, self._prefill_prompt + 1),
            "max_num_seqs": sequences,
            "max_num_batched_tokens": max(sequences * _PROMPT, _PREFILL_PROMPTS * self._prefill_prompt),
            "kv_cache_memory_bytes": tokens * config.num_hidden_layers * config.num_key_value_heads * head * 4,
            "gpu_memory_utilization": 0.01,  # the cache's size is given, and engines share the card
            "compilation_config": {"cudagraph_capture_sizes": sorted({*batches, self._compared})},
        }
        self._llm = vllm.LLM(str(folder), **defaults | arguments)
        self._vocabulary = config.vocab_size
        (self._model,) = self._llm.apply_model(lambda model: model)
        for work in self._workloads(_FIRST_STEPS).values():
            work()

    def window(self) -> dict[str, float]:
        """Milliseconds of a step at each batch, and of the prefill."""
        short, long = self._workloads(_FIRST_STEPS), self._workloads(_FIRST_STEPS + self._steps)
        times = {name: (_ms(long[name]) - _ms(short[name])) / self._steps for name in map(str, self._batches)}
        return times | {"prefill": _ms(short["prefill"])}

    def errors(self) -> dict[str, Any]:
        """Against a pass whose products are exact. The logits are those of a decoding step, as it is timed."""
        prompts = self._prompts(self._compared, _PROMPT)
        layers = LayerErrors(self._model, self._model.random_matrices)
        with layers.watching(exact=True):
            exact = self._last_logits(prompts, 1)
        with layers.watching(exact=False):
            self._generate(prompts, 1)
        served = self._last_logits([prompt[:-1] for prompt in prompts], 2, [prompt[-1] for prompt in prompts])
        distances, rows = torch.cdist(exact, served).min(1)  # the engine may have reordered the requests
        torch.cuda.empty_cache()
        return {
            "logit_error": float((distances / exact.norm(dim=1)).median()),
            "tokens": served[rows].argmax(1).tolist(),
            "exact_tokens": exact.argmax(1).tolist(),
            "layers": list(layers.layers.values()),
        }

    def kernels(self) -> dict[str, list[dict[str, Any]]]:
        """The longest of each workload. Ours overlap their neighbours, so their sums are too large."""
        found, kinds = {}, torch.profiler.ProfilerActivity
        on_gpu = torch.cuda.is_available()
        for name, work in self._workloads(_FIRST_STEPS, prompt=1).items():
            with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profile:
                work()
            rows = [
                (e.device_time_total if on_gpu else e.self_cpu_time_total, e.count, e.key)
                for e in profile.key_averages()
            ]
            longest = sorted(rows, reverse=True)[:_LISTED_KERNELS]
            found[name] = [{"name": key[:200], "calls": calls, "us": us} for us, calls, key in longest]
        return found

    def _workloads(self, tokens: int, prompt: int = _PROMPT) -> dict[str, Callable[[], None]]:
        sizes = {str(batch): (batch, prompt, tokens) for batch in self._batches}
        sizes["prefill"] = _PREFILL_PROMPTS, self._prefill_prompt, 1
        return {name: partial(self._generate, self._prompts(*size), count) for name, (*size, count) in sizes.items()}

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        return torch.randint(self._vocabulary, (count, length), generator=torch.Generator().manual_seed(0)).tolist()

    def _generate(self, prompts: list[list[int]], tokens: int, forced: list[int] | None = None) -> None:
        greedy = partial(vllm.SamplingParams, temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        sampling = [greedy(allowed_token_ids=[token]) for token in forced] if forced else greedy()
        self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def _last_logits(self, prompts: list[list[int]], tokens: int, forced: list[int] | None = None) -> Tensor:
        steps: list[Tensor] = []
        with self._model.logits_processor.register_forward_hook(lambda *call: steps.append(call[2].float().clone())):
            self._generate(prompts, tokens, forced)
        return steps[tokens - 1]


def _ms(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1e3
