"""The samplers beside FlashInfer's, on peaked and on flat distributions, and what the argument checks cost."""

import importlib
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from kernellib._machine import machine
from kernellib.bench import results, timing
from kernellib.ops import sampling
from kernellib.ops._launch.layouts import guard_layouts
from kernellib.ops.sampling import _arguments, _operations, _reference

VOCABULARY = 151_936
BATCHES = (1, 16, 64, 256)
# The standard deviation of the normal logits. Top-p 0.9 then keeps tens of tokens, or most of the vocabulary.
SPREADS = {"peaked": 5.0, "flat": 0.3}
# Each library sums in its own order, so a token this near to a cut may fall on either side.
SLACK = 1e-4


@dataclass(frozen=True)
class Case:
    name: str
    function: str
    filters: Mapping[str, float]
    order: str | None = None
    per_row: bool = False

    @property
    def is_logits(self) -> bool:
        return self.function.endswith("logits")


BOTH = {"top_k": 50, "top_p": 0.9}
CASES = (
    Case("plain", "sampling_from_probs", {}),
    Case("top-k", "top_k_sampling_from_probs", {"top_k": 50}),
    Case("top-p", "top_p_sampling_from_probs", {"top_p": 0.9}),
    Case("min-p", "min_p_sampling_from_probs", {"min_p": 0.05}),
    Case("joint", "top_k_top_p_sampling_from_probs", BOTH, "joint"),
    Case("logits", "top_k_top_p_sampling_from_logits", BOTH, "top_k_first"),
    Case("logits, per row", "top_k_top_p_sampling_from_logits", BOTH, "top_k_first", per_row=True),
)


def run(cases: Sequence[Case] = CASES, batches: Sequence[int] = BATCHES) -> dict[str, Any]:
    """FlashInfer 0.7.8 takes over 500 s to build what the last two cases need, so a caller may choose."""
    torch.manual_seed(0)
    peers = results.installed(["flashinfer"])
    libraries = {"kernellib": sampling} | {name: importlib.import_module(f"{name}.sampling") for name in peers}
    bytes_per_us = timing.copy_bytes_per_us()
    rows = [
        measure(case, shape, batch, libraries, bytes_per_us) for case in cases for shape in SPREADS for batch in batches
    ]
    rate = round(bytes_per_us / 1e6, 3)
    return {**machine(peers), "copy_tb_per_s": rate, **host_costs("cuda"), "rows": rows}


def show(result: dict[str, Any]) -> None:
    results.show(result)
    console, rows = Console(highlight=False), result["rows"]
    if ratios := [min(row["peers_us"].values()) / row["kernellib_us"] for row in rows if row["peers_us"]]:
        console.print(
            f"{statistics.geometric_mean(ratios):.2f}x in the geometric mean, and {min(ratios):.2f}x at worst."
        )
    scratch = max(row["scratch_share_of_input"] for row in rows)
    console.print(
        f"The checks take {result['checks_us']} µs a call, or {result['checks_and_lookup_us']} with the lookup of the "
        f"kernel. Scratch is at most {scratch:.1%} of the input."
    )


def measure(
    case: Case, shape: str, batch: int, libraries: Mapping[str, Any], bytes_per_us: float, device: str = "cuda"
) -> dict[str, Any]:
    logits = SPREADS[shape] * torch.randn(
        timing.rotation_sets(batch * VOCABULARY * 4), batch, VOCABULARY, device=device
    )
    rotation = (logits if case.is_logits else logits.softmax(-1)).unbind()
    # A draw's time depends on its random numbers, so each launch has its own seed. No library pays for a generator.
    seeds = torch.arange(len(rotation), device=device).split(1)
    arguments: dict[str, Any] = {"offset": torch.zeros_like(seeds[0])}
    for name, value in case.filters.items():
        dtype = torch.int32 if name == "top_k" else torch.float32
        arguments[name] = torch.full((batch,), value, dtype=dtype, device=device) if case.per_row else value
    if case.order:
        arguments["filter_apply_order"] = case.order
    allowed = _allowed(case, rotation[0])
    launches: dict[str, list[Callable[[], Tensor]]] = {}
    for name, library in libraries.items():
        draw = partial(getattr(library, case.function), **arguments)
        launches[name] = [partial(draw, values, seed=seed) for values, seed in zip(rotation, seeds, strict=True)]
        if wrong := int((~allowed.gather(1, launches[name][0]().long()[:, None])).sum()):
            raise results.WrongResultError(
                f"{name} on {case.name} drew {wrong} of {batch} tokens that are filtered out"
            )
    times = {name: round(timing.device_us(each), 1) for name, each in launches.items()}
    return {
        "case": f"{case.name}, {shape}, {batch}",
        "batch": batch,
        "kernellib_us": times.pop("kernellib"),
        "peers_us": times,
        "floor_us": round(rotation[0].nbytes / bytes_per_us, 2),
        "scratch_share_of_input": round(timing.extra_bytes(launches["kernellib"][0]) / rotation[0].nbytes, 4),
    }


def _allowed(case: Case, values: Tensor) -> Tensor:
    probs = values.double().softmax(-1) if case.is_logits else values.double()
    given = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, **case.filters}
    top_k, top_p, min_p = probs.new_tensor([given["top_k"], given["top_p"] + SLACK, given["min_p"] * (1 - SLACK)])
    return _reference.kept(values.double(), probs, top_k, top_p, min_p, case.order == "top_k_first")


def host_costs(device: str) -> dict[str, float]:
    """Time the checks of a repeated call with per-row top-k and top-p, alone and with the lookup of its plan."""
    logits, top_p = torch.zeros(64, VOCABULARY, device=device), torch.ones(64, device=device)
    top_k, tokens = top_p.int(), top_p.int()
    options, layouts = _arguments.DrawOptions(True, True), guard_layouts([logits, top_k, top_p, tokens])

    def check() -> None:
        _arguments.split_filters(1.0, top_k, top_p, 0.0)
        _arguments.split_seed(0, None)
        layouts.check(logits, top_k, top_p, tokens)

    def check_and_look_up() -> None:
        filters, _ = _arguments.split_filters(1.0, top_k, top_p, 0.0)
        seeds, _ = _arguments.split_seed(0, None)
        _operations._draw.find_plan((logits, *filters, None, *seeds, tokens, None), options)

    return {
        name: round(statistics.median(timeit.repeat(steps, number=1000, repeat=timing.REPLAYS)) * 1000, 2)
        for name, steps in {"checks_us": check, "checks_and_lookup_us": check_and_look_up}.items()
    }
