"""xLLM PR 983's int32 row offset, and our own router, as cases for the auditor."""

from pathlib import Path

import torch

from kernellib import audit
from kernellib.audit import LaneTrace, analysis
from kernellib.incidents.moe_models import router

ROUTER = Path(__file__).with_name("moe_router.cu")
WARP = 32


def router_source(widened: bool) -> str:
    source = ROUTER.read_text(encoding="utf-8")
    return source.replace("logits + row * experts", "logits + (long long)row * experts") if widened else source


def small_router(rows: int, experts: int, topk: int, widened: bool = False) -> None:
    """The CUDA C++ router, with its offset in int32 or widened to 64 bits."""
    logits = torch.empty(rows, experts, device="cuda")
    weights, ids = (torch.empty(rows, topk, dtype=dtype, device="cuda") for dtype in (torch.float32, torch.int32))
    route = audit.cuda_kernel(router_source(widened) if widened else ROUTER, "route")
    route((rows,), (WARP,), logits, weights, ids, experts, topk)


def our_router(rows: int, model: str) -> None:
    chosen = router(model)
    bias = torch.empty(chosen.experts, device="cuda") if chosen.biased else None
    chosen.route(torch.empty(rows, chosen.experts, dtype=torch.bfloat16, device="cuda"), bias)


def first_and_last_row(rows: int, model: str) -> dict[str, LaneTrace]:
    """The lanes with which our kernel loads the logits, in a batch small enough that a row has a program to itself."""
    (launch,) = audit.launches(our_router, rows=rows, model=model)
    if launch.grid[0] != rows:
        raise ValueError(f"{rows} rows of {model} share {launch.grid[0]} programs; expected a small batch of long rows")
    load = next(access for access in analysis.accesses(launch) if access.tensor == "logits_ptr")
    return {f"row {row} of {rows}": analysis.trace(launch, load, (row, 0, 0), []) for row in (0, rows - 1)}
