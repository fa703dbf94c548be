"""xLLM PR 983's int32 row offset, and our own router, as cases for the auditor."""

from collections.abc import Iterable
from pathlib import Path

import torch

from kernellib import audit
from kernellib.audit import LaneTrace, analysis
from kernellib.incidents.moe_models import router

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


def our_router(rows: int, model: str) -> None:
    chosen = router(model)
    bias = torch.empty(chosen.experts, device="cuda") if chosen.biased else None
    chosen.route(torch.empty(rows, chosen.experts, dtype=torch.bfloat16, device="cuda"), bias)


def safe_routers(rows: int, model: str) -> None:
    small_router(rows, router(model).experts, router(model).topk, widened=True)
    our_router(rows, model)


def first_and_last_row(rows: int, model: str) -> dict[str, LaneTrace]:
    """The lanes with which our kernel loads the logits, in a batch small enough that a row has a program to itself."""
    (launch,) = audit.launches(our_router, rows=rows, model=model)
    if launch.grid[0] != rows:
        raise ValueError(f"{rows} rows of {model} share {launch.grid[0]} programs; expected a small batch of long rows")
    load = next(access for access in analysis.accesses(launch) if access.tensor == "logits_ptr")
    return {f"row {row} of {rows}": analysis.trace(launch, load, (row, 0, 0), []) for row in (0, rows - 1)}
