"""One vLLM engine in this process, driven a step at a time. It runs in a child of the benchmark.

The steps are those of the engine's core: scheduling, the model and the sampler. A real server turns the tokens into
responses in another process, so that work is left out.
"""

import itertools
import json
import math
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from kernellib import engines
from kernellib.bench.engines.setups import ROOM, Setup

SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
# Together these reach every branch of the sampler's adapter.
MIXED_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0.0},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.95, "min_p": 0.05},
    {"temperature": 1.2, "top_k": 20},
    {"temperature": 0.8, "top_k": 50, "presence_penalty": 0.5},
    {"temperature": 0.8, "top_p": 0.9, "seed": 7},
]
# A model with random weights agrees with no draft, unless it has only two tokens to choose from.
TWO_TOKENS = [11, 12]
PROFILED_STEPS = 10


@torch.no_grad()
def redraw(model: torch.nn.Module) -> None:
    """vLLM's dummy weights lie within 0.001, which would hide errors. These keep every activation near 1."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(0)
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if name == "A_log":
                weight.uniform_(0, math.log(16), generator=generator)
            elif name == "dt_bias":
                weight.uniform_(-7, -2, generator=generator)
            elif weight.ndim > 1:
                # Logits with a standard deviation of 2.5 are about as peaked as a real model's.
                gain = {"embed_tokens": weight.shape[-1] ** 0.5, "lm_head": 2.5}.get(path.rpartition(".")[2], 1)
                weight.normal_(0, gain * weight.shape[-1] ** -0.5, generator=generator)
            elif "norm" in path and name == "weight":
                # Gemma's form of the norm, which Qwen3-Next uses, adds 1 to its weight.
                weight.fill_(not any("Gemma" in each.__name__ for each in type(module).__mro__))


class Server:
    def start(self, setup: Setup, folder: Path) -> dict[str, Any]:
        import vllm

        started = time.monotonic()
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(setup.config))
        self._setup, self._names, self._random = setup, itertools.count(), random.Random(0)
        self._llm = vllm.LLM(str(folder), **setup.engine_options())
        self._llm.apply_model(redraw)
        self._engine = self._llm.llm_engine
        self._requests: list[str] = []
        self._tokens: Counter[str] = Counter()
        self._most_in_a_step = 0
        return {
            "seconds": round(time.monotonic() - started),
            "vllm": vllm.__version__,
            "flashinfer_sampler": bool(vllm.envs.VLLM_USE_FLASHINFER_SAMPLER),
        }

    def check(self) -> dict[str, Any]:
        """Generate through prefills, mixed batches, and decode batches of 5 and 11, which graphs pad to 8 and 16."""
        torch.cuda.synchronize()
        engines.reset()
        for sampling in [SAMPLING] * 5:
            self._add(self._random.randrange(200, 400), sampling)
        self._until_decoding()
        self._steps(16)
        for sampling in MIXED_SAMPLING:
            self._add(self._random.randrange(20, 300), sampling)
            self._steps(4)
        self._steps(16)
        numbers = {"tokens": self._tokens.total(), "most_tokens_in_a_step": self._most_in_a_step}
        return numbers | {"sites": self.report()}

    def fill(self, batch: int, context: int) -> None:
        """Replace the running requests with `batch` new ones, and bring them all past their prompts."""
        self._engine.abort_request(self._requests)
        self._steps(4)
        self._requests.clear()
        self._tokens.clear()
        for _ in range(batch):
            self._add(context, SAMPLING)
        self._until_decoding()
        self._steps(20)
        torch.cuda.synchronize()

    def time(self, steps: int) -> float:
        """Tokens a second. The engine schedules a step ahead, so the first steps only refill that pipeline."""
        self._steps(3)
        started = time.perf_counter()
        tokens = self._steps(steps)
        seconds = time.perf_counter() - started
        torch.cuda.synchronize()
        if tokens < 0.9 * steps * len(self._requests):
            raise RuntimeError(
                f"{steps} steps of {len(self._requests)} requests gave {tokens} tokens; some did not run"
            )
        return tokens / seconds

    def profile(self) -> list[dict[str, Any]]:
        """Each kernel's launches and microseconds in one decode step. The profiler sees inside a graph's replay."""
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._steps(PROFILED_STEPS)
            torch.cuda.synchronize()
        events = [event for event in profile.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
        return [
            {
                "name": event.key[:160],
                "launches": event.count / PROFILED_STEPS,
                "us": round(event.device_time_total / PROFILED_STEPS, 2),
            }
            for event in sorted(events, key=lambda event: -event.device_time_total)
        ]

    def report(self) -> dict[str, Any]:
        """The sites that did anything. One that only graphs have replayed has comparisons, but no calls."""
        return {label: site for label, site in engines.report().items() if any(site.values())}

    def _add(self, length: int, sampling: dict[str, Any]) -> None:
        from vllm import SamplingParams

        allowed = TWO_TOKENS if self._setup.speculates else None
        prompt = self._random.choices(allowed or range(self._setup.config["vocab_size"]), k=length)
        settings = SamplingParams(
            **sampling, allowed_token_ids=allowed, max_tokens=ROOM, ignore_eos=True, detokenize=False
        )
        self._requests.append(str(next(self._names)))
        self._engine.add_request(self._requests[-1], {"prompt_token_ids": prompt}, settings)

    def _steps(self, count: int) -> int:
        """Returns the number of new tokens."""
        before = self._tokens.total()
        for _ in range(count):
            for output in self._engine.engine_core.get_output().outputs:
                if new := len(output.new_token_ids):
                    self._tokens[output.request_id] += new
                    self._most_in_a_step = max(self._most_in_a_step, new)
        return self._tokens.total() - before

    def _until_decoding(self) -> None:
        for _ in range(ROOM // 2):
            if len(self._tokens) == len(self._requests):
                return
            self._steps(1)
        raise RuntimeError(f"only {len(self._tokens)} of {len(self._requests)} requests fit the KV cache")
