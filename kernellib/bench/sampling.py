"""The samplers beside FlashInfer's and vLLM's, over vocabularies, filters and distributions, and the checks' cost."""

import importlib
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from rich.console import Console
from torch import Tensor

import kernellib
from kernellib import stored
from kernellib._machine import machine
from kernellib.bench import results, timing
from kernellib.ops import sampling
from kernellib.ops._launch.layouts import guard_layouts
from kernellib.ops.sampling import _arguments, _operations, _reference

VOCABULARY, REAL_VOCABULARY = 151_936, 49_152
# The standard deviation of normal logits. Top-p 0.9 then keeps tens of tokens, thousands, or most of the vocabulary.
SPREADS = {"peaked": 5.0, "middling": 2.5, "flat": 0.3}
# Each library sums in its own order, so a token this near to a cut may fall on either side.
SLACK = 1e-4


@dataclass(frozen=True)
class Case:
    vocabulary: int
    batch: int
    shape: str = "middling"  # One of `SPREADS`, or "real" for a model's logits.
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    # As an engine calls it: from logits, with top-k first, and with a tensor for each filter.
    is_logits: bool = False

    @property
    def filters(self) -> dict[str, float]:
        return {name: value for name in ("top_k", "top_p", "min_p") if (value := getattr(self, name)) is not None}

    @property
    def function(self) -> str:
        return "_".join([*self.filters, "sampling_from", "logits" if self.is_logits else "probs"])

    @property
    def order(self) -> str:
        return "top_k_first" if self.is_logits else "joint"

    @property
    def name(self) -> str:
        filters = " and ".join(f"{name.replace('_', '-')} {value:,}" for name, value in self.filters.items()) or "plain"
        return f"{filters}{' from logits' * self.is_logits}, {self.shape}, {self.batch} x {self.vocabulary:,}"


SIZES = ((32_000, 8), (32_000, 512), (128_256, 128), (262_144, 32))
ONE_FILTER: tuple[dict[str, Any], ...] = ({"top_k": 50}, {"top_k": 1000}, {"top_p": 0.95}, {"top_p": 0.5})
FEW_CASES = tuple(Case(*size, **filters) for size in SIZES for filters in ONE_FILTER)
CASES = (
    *FEW_CASES,
    *(Case(VOCABULARY, batch, shape, top_k=20) for shape in ("peaked", "flat") for batch in (1, 256)),
    *(Case(VOCABULARY, batch, shape, top_p=0.99) for shape in ("peaked", "flat") for batch in (1, 256)),
    *(Case(VOCABULARY, 64, shape, 50, 0.9) for shape in ("peaked", "flat")),
    *(Case(REAL_VOCABULARY, 64, "real", **filters) for filters in ONE_FILTER),
    *(Case(VOCABULARY, batch, min_p=min_p) for min_p in (None, 0.05) for batch in (1, 256)),
    *(Case(VOCABULARY, batch, "middling", 50, 0.9, is_logits=True) for batch in (1, 16, 64, 256)),
    Case(VOCABULARY, 64, "flat", 1000, 0.5, is_logits=True),
    Case(REAL_VOCABULARY, 64, "real", 20, 0.95, is_logits=True),
)


def run(cases: Sequence[Case] = CASES) -> dict[str, Any]:
    """FlashInfer 0.7.8 takes over 500 s to build what the cases from logits need, so a caller may choose."""
    torch.manual_seed(0)
    peers = results.installed(["flashinfer", "vllm"])
    libraries = {"kernellib": sampling}
    if "flashinfer" in peers:
        libraries["flashinfer"] = importlib.import_module("flashinfer.sampling")
    bytes_per_us = timing.copy_bytes_per_us()
    rows = [measure(case, libraries, bytes_per_us, with_vllm="vllm" in peers) for case in cases]
    rate = round(bytes_per_us / 1e6, 3)
    return {**machine(["cutlass", *peers]), "copy_tb_per_s": rate, **host_costs("cuda"), "rows": rows}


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
    case: Case, libraries: Mapping[str, Any], bytes_per_us: float, device: str = "cuda", with_vllm: bool = False
) -> dict[str, Any]:
    logits = _make_logits(case, device)
    rotation = (logits if case.is_logits else logits.softmax(-1)).unbind()
    # A draw's time depends on its random numbers, so each launch has its own seed. No library pays for a generator.
    seeds = torch.arange(len(rotation), device=device).split(1)
    per_row = {name: torch.full((case.batch,), value, device=device) for name, value in case.filters.items()}
    per_row = {name: each.int() if name == "top_k" else each for name, each in per_row.items()}
    arguments: dict[str, Any] = {"offset": torch.zeros_like(seeds[0]), **(per_row if case.is_logits else case.filters)}
    if len(case.filters) > 1:
        arguments["filter_apply_order"] = case.order
    allowed, times, launches = _allowed(case, rotation[0]), {}, {}
    for name, library in libraries.items():
        draw = partial(getattr(library, case.function), **arguments)
        launches[name] = [partial(draw, values, seed=seed) for values, seed in zip(rotation, seeds, strict=True)]
        times[name] = _check_and_time(f"{name} on {case.name}", launches[name], allowed)
    with kernellib.backend("triton"):
        triton_us = _check_and_time(f"our Triton kernel on {case.name}", launches["kernellib"], allowed)
    if with_vllm and (case.is_logits or list(case.filters) in (["top_k"], ["top_p"])):
        times["vllm"] = _time_vllm(case, logits, per_row, allowed)
    return {
        "case": case.name,
        **vars(case),
        "kernellib_us": times.pop("kernellib"),
        "peers_us": times,
        "variants_us": {"triton": triton_us},
        "floor_us": round(rotation[0].nbytes / bytes_per_us, 2),
        "scratch_share_of_input": round(timing.extra_bytes(launches["kernellib"][0]) / rotation[0].nbytes, 4),
    }


def _make_logits(case: Case, device: str) -> Tensor:
    size = (timing.rotation_sets(case.batch * case.vocabulary * 4), case.batch)
    if case.shape != "real":
        return SPREADS[case.shape] * torch.randn(*size, case.vocabulary, device=device)
    with np.load(stored.NOTEBOOKS / "data" / "next_tokens.npz") as file:
        rows = torch.from_numpy(file["logits"]).float().to(device)
    return rows[torch.randint(len(rows), size, device=device)]


def _check_and_time(what: str, launches: Sequence[Callable[[], Tensor]], allowed: Tensor) -> float:
    if wrong := int((~allowed.gather(1, launches[0]().long()[:, None])).sum()):
        raise results.WrongResultError(f"{what} drew {wrong} of {len(allowed)} tokens that are filtered out")
    return round(timing.device_us(launches), 1)


def _time_vllm(case: Case, logits: Tensor, filters: Mapping[str, Tensor], allowed: Tensor) -> float:
    """vLLM's Triton sampler takes logits, and masks them in place. The time of the copy that it needs is taken off."""
    mask = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton").apply_top_k_top_p_triton
    gumbel = importlib.import_module("vllm.v1.worker.gpu.sample.gumbel").gumbel_sample
    rows, copy = torch.arange(case.batch, device=logits.device), torch.empty_like(logits[0])
    requests = (rows.int(), torch.ones_like(rows, dtype=torch.float32), rows, rows)

    def draw(values: Tensor) -> Tensor:
        top_k, top_p = filters.get("top_k"), filters.get("top_p")
        masked = mask(copy.copy_(values), top_k, top_p, has_topp_only_rows=top_k is None)
        return gumbel(masked, *requests, apply_temperature=False, is_drafting=False)

    with_copy = _check_and_time(f"vllm on {case.name}", [partial(draw, values) for values in logits], allowed)
    return round(with_copy - timing.device_us([partial(copy.copy_, values) for values in logits]), 1)


def _allowed(case: Case, values: Tensor) -> Tensor:
    probs = values.double().softmax(-1) if case.is_logits else values.double()
    given = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, **case.filters}
    top_k, top_p, min_p = probs.new_tensor([given["top_k"], given["top_p"] + SLACK, given["min_p"] * (1 - SLACK)])
    return _reference.kept(values.double(), probs, top_k, top_p, min_p, case.order)


def host_costs(device: str) -> dict[str, float]:
    """Time the checks of a repeated call with per-row top-k and top-p, alone and with the lookup of its plan."""
    logits, top_p = torch.zeros(64, VOCABULARY, device=device), torch.ones(64, device=device)
    top_k, tokens = top_p.int(), top_p.int()
    options, layouts = (
        _arguments.DrawOptions(True, "top_k_first", True, True),
        guard_layouts([logits, top_k, top_p, tokens]),
    )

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
