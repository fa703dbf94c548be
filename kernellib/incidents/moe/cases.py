"""xLLM PR 983's int32 row offset, and our own router, as cases for the auditor."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kernellib import audit
from kernellib.audit import LaneTrace
from kernellib.audit.analysis.explain.lanes import accesses
from kernellib.incidents.moe.models import router

ROUTER = Path(__file__).with_name("moe_router.cu")


def router_source(widened: bool) -> str:
    source = ROUTER.read_text(encoding="utf-8")
    return source.replace("logits + row * experts", "logits + (long long)row * experts") if widened else source


def small_router(rows: int, experts: int, topk: int, widened: bool = False) -> None:
    """The CUDA C++ router, with its offset in int32 or widened to 64 bits."""
    logits = torch.empty(rows, experts, device="cuda")
    weights, ids = (torch.empty(rows, topk, dtype=dtype, device="cuda") for dtype in (torch.float32, torch.int32))
    route = audit.cuda_kernel(router_source(widened) if widened else ROUTER, "route")
    route((rows,), (experts,), logits, weights, ids, experts, topk)


def both_routers(rows: int, experts: int, topk: int) -> None:
    for widened in (False, True):
        small_router(rows, experts, topk, widened)


def trace_rows(rows: Iterable[int], experts: int, topk: int) -> list[dict[int, LaneTrace]]:
    """The lanes that load each of these rows: first with the offset in int32, then widened."""
    rows = sorted(rows)
    launches = audit.launches(both_routers, rows=rows[-1] + 1, experts=experts, topk=topk)
    return [{row: audit.trace(launch, "logits", program=[row]) for row in rows} for launch in launches]


def rows_that_fit(experts: int) -> int:
    """The number of rows whose start an int32 holds."""
    return -(-(2**31) // experts)


def our_router(rows: int, model: str) -> tuple[Tensor, Tensor]:
    chosen = router(model)
    logits = torch.randn(rows, chosen.experts, dtype=torch.bfloat16, device="cuda")
    bias = 0.1 * torch.randn(chosen.experts, device="cuda") if chosen.biased else None
    return chosen.route(logits, bias)


def safe_routers(rows: int, model: str) -> None:
    small_router(rows, router(model).experts, router(model).topk, widened=True)
    our_router(rows, model)


def each_batch(batches: Sequence[int], model: str) -> None:
    for rows in batches:
        our_router(rows, model)


def trace_first_loads(batches: Sequence[int], model: str) -> dict[str, LaneTrace]:
    """For each size of batch, the threads with which program 0 of our kernel loads its logits."""
    traces = {}
    for rows, launch in zip(batches, audit.launches(each_batch, batches=batches, model=model), strict=True):
        line = next(access for access in accesses(launch) if access.tensor == "logits_ptr").source.line
        traces[f"{rows:,} tokens"] = audit.trace(launch, "logits_ptr", line=line)
    return traces
