"""Watch the real sampling kernels in the interpreter: what each filter keeps, and the sweeps that find it."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import kernellib
from kernellib.ops import sampling
from kernellib.ops.sampling import _cut, _draw_kernel, _plans, _reference, _rewrite_kernels, _rows


class Sweep(NamedTuple):
    pivot: float
    blocks_read: int
    tokens_above: int
    mass_above: float


def kept_sets(probs: Tensor, top_k: int, top_p: float, min_p: float) -> dict[str, np.ndarray]:
    """What each filter keeps alone, by the float64 rules. Where a kernel writes its kept set out, it must agree."""

    def by_rule(k: int = 0, p: float = 1.0, share: float = 0.0) -> Tensor:
        k_, p_, share_ = probs.new_tensor([k, p, share], dtype=torch.float64)
        return _reference.kept(probs.double(), probs.double(), k_, p_, share_, top_k_first=False) & (probs > 0)

    by_top_k, by_top_p = by_rule(k=top_k), by_rule(p=top_p)
    with kernellib.backend("triton"):
        assert torch.equal(sampling.top_k_renorm_probs(probs, top_k) > 0, by_top_k)
        # fp32 sums may settle a token within 1e-5 of the cut either way.
        ours = sampling.top_p_renorm_probs(probs, top_p) > 0
        assert (by_rule(p=top_p - 1e-5) <= ours).all()
        assert (ours <= by_rule(p=top_p + 1e-5)).all()
    masks = {f"top-k {top_k}": by_top_k, f"top-p {top_p}": by_top_p, f"min-p {min_p}": by_rule(share=min_p)}
    return {name: mask.cpu().numpy() for name, mask in masks.items()}


def block_maxima(probs: Tensor) -> Tensor:
    """Of one row, in the kernel's blocks."""
    block = _plans.shape_of(probs[None], is_logits=False).block
    return torch.stack([each.max() for each in probs.split(block)])


def watch(call: Callable[[], Tensor]) -> tuple[Tensor, list[Sweep]]:
    """The result of a call on one row of CPU probabilities, and the sweeps that its kernel made.

    The shortlist and the proposals are made to fail, since the sweeps are what a kernel falls back on.
    """
    sweeps = []

    def sweep(row: Any, pivot: Any, shape: Any) -> Any:
        columns, count, *nearest = _rows.sweep(row, pivot, shape)
        maxima, least, masses, tokens = (each.handle.data for each in (row.maxima, pivot, columns, count))
        live, blocks = int((maxima > least).sum()), -(-row.vocabulary.handle.data.item() // shape.block)
        read = live if live < blocks - blocks // 4 else blocks
        sweeps.append(Sweep(least.item(), read, int(tokens.item()), float(masses.sum())))
        return columns, count, *nearest

    with (
        kernellib.backend("triton"),
        patch.object(_cut, "sweep", sweep),
        patch.multiple(_draw_kernel, sweep=sweep, first_kept=lambda *_: -1),
        patch.object(_rewrite_kernels, "gather", lambda *_: (None, None, False)),
    ):
        return call(), sweeps
