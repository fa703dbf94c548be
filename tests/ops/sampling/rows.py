"""Distributions, and the keep rules in numpy's float64, independent of the library's reference."""

import numpy as np
import pytest
import torch

from tests.ops.backends import CPU, CUTE_GPU, TRITON_GPU

is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = [*CUTE_GPU.marks, pytest.mark.skipif(not is_hopper, reason="needs a Hopper GPU")]
HOPPER = pytest.param(*CUTE_GPU.values, id="cute", marks=needs_hopper)
every_backend = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU])
every_kernel = pytest.mark.parametrize(("backend", "device"), [CPU[1], TRITON_GPU])
# The Hopper kernel draws tokens, and rewrites no rows.
every_sampler = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU, HOPPER])


def make_logits(shape, vocabulary, rows=1):
    noise = torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    # Rounding to bf16 leaves many ties, as a model's logits have.
    return {"peaked": noise * 5, "flat": noise * 0.3, "tied": (noise * 3).bfloat16().float()}[shape]


def above(row):
    """For each token, the count and the sum of the strictly larger ones."""
    values, where, counts = np.unique(-row.double().cpu().numpy(), return_inverse=True, return_counts=True)
    sums = -values * counts
    return (np.cumsum(counts) - counts)[where], np.concatenate([[0], np.cumsum(sums)[:-1]])[where]


def kept_probs(probs, top_k=0, top_p=1.0, min_p=0.0, order="top_k_first"):
    """One row after the filters, renormalised."""
    count, mass = above(probs)
    probs = probs.double().cpu().numpy()
    keep = count < (top_k if top_k > 0 else len(probs))
    by_min_p = probs >= min_p * probs.max()
    if order == "min_p_first":
        keep &= by_min_p
    if top_p < 1:
        keep &= mass < top_p * (1 if order == "joint" else probs[keep].sum())
    keep &= by_min_p
    return probs * keep / probs[keep].sum()
