"""What each filter keeps, and what a recording of a sampling kernel shows of the sweeps that find it."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import kernellib
from kernellib import stepping
from kernellib.ops import sampling
from kernellib.ops.sampling import _plans, _reference
from kernellib.stepping import Access, Recording

# Sums in fp32 may settle a token either way if the mass above it is this near to top-p.
TOP_P_SLACK = 1e-5


class Sweep(NamedTuple):
    pivot: float
    blocks_read: int
    tokens_above: int
    mass_above: float


class Pick(NamedTuple):
    weights: np.ndarray
    uniform: float
    chosen: int


def kept_by_rule(probs: Tensor, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """Which tokens the filters keep, by the reference's rules in float64."""
    k, p, share = probs.new_tensor([top_k, top_p, min_p], dtype=torch.float64)
    return _reference.kept(probs.double(), probs.double(), k, p, share) & (probs > 0)


def kept_sets(probs: Tensor, top_k: int, top_p: float, min_p: float) -> dict[str, np.ndarray]:
    """What each filter keeps alone. Where a kernel writes its kept set out, it must agree for the last row."""
    last = probs[-1:]
    with kernellib.backend("triton"):
        assert torch.equal(sampling.top_k_renorm_probs(last, top_k) > 0, kept_by_rule(last, top_k=top_k))
        ours = sampling.top_p_renorm_probs(last, top_p) > 0
    assert (kept_by_rule(last, top_p=top_p - TOP_P_SLACK) <= ours).all()
    assert (ours <= kept_by_rule(last, top_p=top_p + TOP_P_SLACK)).all()
    masks = {
        f"top-k {top_k}": kept_by_rule(probs, top_k=top_k),
        f"top-p {top_p}": kept_by_rule(probs, top_p=top_p),
        f"min-p {min_p}": kept_by_rule(probs, min_p=min_p),
    }
    return {name: mask.cpu().numpy() for name, mask in masks.items()}


def sweeps_in(recording: Recording) -> list[Sweep]:
    """Each call of `sweep` that the recorded program made."""
    ends = [step.variables for step in recording.steps if step.kind == "return" and step.function.name == "sweep"]
    return [
        Sweep(
            pivot=float(each["pivot"].data),
            blocks_read=int(each["listing"].data.end),
            tokens_above=int(each["count"].data.sum()),
            mass_above=float(each["columns"].data.sum()),
        )
        for each in ends
    ]


def picks_in(recording: Recording) -> list[Pick]:
    """Each call of `pick` that the recorded program made on one vector of weights."""
    ends = [step.variables for step in recording.steps if step.kind == "return" and step.function.name == "pick"]
    return [Pick(each["weights"].data, float(each["uniform"].data), int(each["return"].data)) for each in ends]


def tokens_drawn(recording: Recording) -> list[int]:
    """Each token that `draw` tried, in order. A first draw that fell below the pivot is -1."""
    steps = [step for step in recording.steps if step.function.name == "draw" and "token" in step.changed]
    return [int(step.variables["token"].data) for step in steps]


def blocks_read(accesses: Iterable[Access], logits: Tensor) -> np.ndarray:
    """For each row of the logits and each of its blocks, whether these accesses load any of its tokens."""
    is_read = np.zeros(logits.shape, bool)
    for access in accesses:
        if access.tensor.name == "values_ptr":
            is_read.flat[access.offsets[access.states == "live"]] = True
    starts = np.arange(0, logits.shape[1], _plans.shape_of(logits, is_logits=True).block)
    return np.logical_or.reduceat(is_read, starts, axis=1)


def reads_of(call: Callable[[], object]) -> dict[str, int]:
    """The number of values that each kernel of a sampling call loads from its input."""
    with stepping.interpreted() as run:
        call()
    return {
        kernel: sum(
            access.counts.get("live", 0)
            for access in stepping.accesses(call, kernel)
            if access.tensor.name == "values_ptr"
        )
        for kernel, _ in run.launches
    }


def rereads(logits: Tensor, temperature: float, samplers: Mapping[str, Mapping[str, Any]]) -> list[dict[str, object]]:
    """A table of how much of the logits each named set of filters reads after the summary."""
    table: list[dict[str, object]] = []
    for name, filters in samplers.items():
        reads = reads_of(partial(sampling.sample, logits, temperature=temperature, seed=1, **filters))
        again = sum(reads.values()) - reads["summarise_kernel"]
        table.append({"sampler": name, "read again": f"{again:,}", "share of the row": f"{again / logits.numel():.1%}"})
    return table
