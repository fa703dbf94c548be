"""Top-k routing of bf16 logits beside vLLM's CUDA kernels, and for DeepSeek-V3 beside FlashInfer's too."""

import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

import kernellib
from kernellib._machine import machine
from kernellib.bench import results, timing
from kernellib.ops import moe
from kernellib.ops.moe import _tiling
from kernellib.ops.moe._arguments import Options, Tensors

TOKENS = (1, 128, 4096, 65_536)
GROUPS, KEPT_GROUPS, SCALE = 8, 4, 2.5
# For one token, a million sets of inputs would be needed to overflow the L2 cache. That is not worth it, since in a
# server the router's GEMM has just put the logits there.
MAX_SETS = 256
TOLERANCE = 1e-2  # FlashInfer's weights are bf16.
# Each library has its own exponential, so two experts that nearly tie may swap.
ROWS_THAT_MAY_DIFFER = 0.02
# Takes the logits, and returns the weights, the ids and whatever else it writes.
Route = Callable[[Tensor], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Case:
    name: str
    experts: int
    topk: int
    grouped: bool = False


CASES = (
    Case("128 experts", 128, 8),
    Case("256 experts", 256, 8),
    Case("512 experts", 512, 10),
    Case("DeepSeek-V3", 256, 8, grouped=True),
)


def run() -> dict[str, Any]:
    torch.manual_seed(0)
    peers = results.installed(["vllm", "flashinfer"])
    card, bytes_per_us = machine(peers), timing.copy_bytes_per_us()
    rows = [measure(case, tokens, peers, bytes_per_us) for case in CASES for tokens in TOKENS]
    return {**card, "copy_tb_per_s": round(bytes_per_us / 1e6, 3), "rows": rows}


def show(result: dict[str, Any]) -> None:
    results.show(result)
    if ratios := [row["peers_us"]["vllm"] / row["kernellib_us"] for row in result["rows"] if "vllm" in row["peers_us"]]:
        mean = statistics.geometric_mean(ratios)
        summary = f"Against vLLM: {mean:.2f}x in the geometric mean, from {min(ratios):.2f}x to {max(ratios):.2f}x."
        Console().print(summary, highlight=False)


def measure(case: Case, tokens: int, peers: list[str], bytes_per_us: float, device: str = "cuda") -> dict[str, Any]:
    sets = min(MAX_SETS, timing.rotation_sets(tokens * case.experts * 2))
    rotation = torch.randn(sets, tokens, case.experts, dtype=torch.bfloat16, device=device).unbind()
    bias = 0.1 * torch.randn(case.experts, device=device) if case.grouped else None
    ours: Route = partial(_ours, case.topk, bias)
    theirs: dict[str, Route] = {"vllm": partial(_vllm, case.topk, bias)} if "vllm" in peers else {}
    if "flashinfer" in peers and case.grouped:
        theirs["flashinfer"] = partial(_flashinfer, case.topk, bias)
    with kernellib.backend("reference"):
        expected = ours(rotation[0])
    times = {}
    for name, route in {"kernellib": ours, **theirs, "late": _late_launch(rotation[0], bias, expected)}.items():
        _check(f"{name} on {case.name}", route(rotation[0]), expected)
        times[name] = round(timing.device_us([partial(route, logits) for logits in rotation]), 2)
    written = sum(result.nbytes for result in expected)
    allocated = timing.extra_bytes(lambda: [*map(torch.empty_like, expected)])  # torch hands out whole blocks.
    return {
        "case": f"{case.name}, {tokens:,} token{'s' * (tokens > 1)}",
        "tokens": tokens,
        "kernellib_us": times["kernellib"],
        "peers_us": {name: times[name] for name in theirs},
        "floor_us": round((rotation[0].nbytes + written) / bytes_per_us, 4),
        "variants_us": {"no early launch": times["late"]},
        "bytes_beyond_output": timing.extra_bytes(partial(ours, rotation[0])) - allocated,
    }


def _check(what: str, result: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    """The order within a row is free."""
    (ids, order), (right_ids, right_order) = result[1].sort(), expected[1].sort()
    close = torch.isclose(result[0].float().gather(1, order), expected[0].gather(1, right_order), rtol=TOLERANCE)
    wrong = int((~close | (ids != right_ids)).any(1).sum())
    if wrong > ROWS_THAT_MAY_DIFFER * len(ids):
        raise results.WrongResultError(f"{what} differs from the reference in {wrong:,} of {len(ids):,} rows")


def _ours(topk: int, bias: Tensor | None, logits: Tensor) -> tuple[Tensor, ...]:
    if bias is None:
        return moe.fused_topk(logits, logits, topk, True)
    return moe.grouped_topk(logits, logits, topk, True, GROUPS, KEPT_GROUPS, "sigmoid", SCALE, bias)


def _late_launch(like: Tensor, bias: Tensor | None, expected: tuple[Tensor, ...]) -> Route:
    """Our kernel, without overlapping its launch with the kernel before."""
    weights, ids, *numbers = map(torch.zeros_like, expected)
    call = Tensors(like, bias, None, weights, ids, numbers[0] if numbers else None)
    sizes = (1, 1, 1.0) if bias is None else (GROUPS, KEPT_GROUPS, SCALE)
    launch = _tiling.plan(call, Options(bias is None, True, *sizes, "bias"), early_launch=False)

    def route(logits: Tensor) -> tuple[Tensor, ...]:
        launch(logits, *call[1:])
        return weights, ids

    return route


@cache
def _vllm_operators() -> Any:
    """The library that vLLM's routers call, loaded without the rest of its server."""
    spec = importlib.util.find_spec("vllm")
    folders = spec and spec.submodule_search_locations
    libraries = [library for folder in folders or () for library in Path(folder).glob("_moe_C*.so")]
    if not libraries:
        raise RuntimeError("the installed vLLM has no _moe_C library; install its CUDA build, or uninstall it")
    torch.ops.load_library(libraries[0])
    return torch.ops._moe_C


def _vllm(topk: int, bias: Tensor | None, logits: Tensor) -> tuple[Tensor, ...]:
    if bias is not None:
        sigmoid = 1
        return _vllm_operators().grouped_topk(logits, GROUPS, KEPT_GROUPS, topk, True, SCALE, bias, sigmoid)
    outputs = _outputs(logits, topk, torch.float32, torch.int32, torch.int32)
    _vllm_operators().topk_softmax(*outputs, logits, True, None, None)
    return outputs


def _flashinfer(topk: int, bias: Tensor | None, logits: Tensor) -> tuple[Tensor, ...]:
    outputs = _outputs(logits, topk, logits.dtype, torch.int32)
    route = importlib.import_module("flashinfer.fused_moe").fused_topk_deepseek
    route(logits, bias, GROUPS, KEPT_GROUPS, topk, SCALE, *outputs)
    return outputs


def _outputs(logits: Tensor, topk: int, *dtypes: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty((len(logits), topk), dtype=dtype) for dtype in dtypes)
