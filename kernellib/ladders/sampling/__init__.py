"""Top-k sampling, from a sort to the shipped kernels. Every rung above the first reads the rows fewer times."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

import kernellib
from kernellib.ladders.ladder import Ladder, Results, Rung
from kernellib.ladders.sampling import _kernels
from kernellib.ops import sampling

ROWS, VOCABULARY, TOP_K = 64, 151_936, 50
# Between the benchmark's flat and peaked rows. The top 50 tokens hold about 8% of the mass.
DEVIATION = 2.0
WARPS = 16


class Inputs(NamedTuple):
    probs: Tensor
    k: int


def make(device: str, small: bool) -> Inputs:
    rows, vocabulary, k = (2, 9000, 5) if small else (ROWS, VOCABULARY, TOP_K)
    return Inputs((DEVIATION * torch.randn(rows, vocabulary, device=device)).softmax(-1), k)


def share_refused(inputs: Inputs, results: Results) -> float:
    """The rungs draw different tokens, so each is held to the rule of top-k. A test compares their distributions."""
    probs, k = inputs
    drawn = probs.gather(1, results[0].long().view(-1, 1))
    return float(((probs > drawn).sum(1) >= k).float().mean())


def sort(inputs: Inputs) -> Results:
    probs, k = inputs
    ranked, order = probs.sort(descending=True)
    ends = ranked.where(ranked >= ranked[:, k - 1 : k], 0).cumsum(-1)
    totals = ends[:, -1:]
    return [order.gather(1, torch.searchsorted(ends, torch.rand_like(totals) * totals)).flatten()]


def search(inputs: Inputs) -> Results:
    return _draw(_kernels.search_kernel, inputs)


def reject(inputs: Inputs) -> Results:
    return _draw(_kernels.reject_kernel, inputs)


def head_start(inputs: Inputs) -> Results:
    rows, vocabulary = inputs.probs.shape
    programs = triton.cdiv(vocabulary, _kernels.BLOCK.value * _kernels.BLOCKS_A_PROGRAM.value)
    blocks = triton.next_power_of_2(programs) * _kernels.BLOCKS_A_PROGRAM.value
    maxima = inputs.probs.new_empty(rows, blocks)
    _kernels.maxima_kernel[(rows, programs)](inputs.probs, maxima, vocabulary, BLOCKS=blocks)
    return _draw(_kernels.head_start_kernel, inputs, maxima, BLOCKS=blocks)


def shipped(inputs: Inputs) -> Results:
    tokens = sampling.top_k_sampling_from_probs(inputs.probs, inputs.k, seed=_kernels.SEED.value)
    assert isinstance(tokens, Tensor)
    return [tokens]


def shipped_in_triton(inputs: Inputs) -> Results:
    with kernellib.backend("triton"):
        return shipped(inputs)


def _draw(kernel: triton.JITFunction, inputs: Inputs, *scratch: Tensor, **constants: int) -> Results:
    rows, vocabulary = inputs.probs.shape
    tokens = inputs.probs.new_empty(rows, dtype=torch.int32)
    tiles = triton.next_power_of_2(triton.cdiv(vocabulary, _kernels.TILE.value))
    kernel[(rows,)](inputs.probs, *scratch, tokens, vocabulary, inputs.k, TILES=tiles, num_warps=WARPS, **constants)
    return [tokens]


LADDER = Ladder(
    family="sampling",
    problem=f"top-k {TOP_K} on {ROWS} rows of {VOCABULARY:,} fp32 probabilities",
    make=make,
    traffic=lambda inputs: {
        "Read each probability once": inputs.probs.nbytes,
        "Write one token for each row": len(inputs.probs) * torch.int32.itemsize,
    },
    error=share_refused,
    tolerance=0.0,
    error_name="share of wrong tokens",
    rungs=[
        Rung(
            "Sort", "Sort each row in PyTorch, keep the first k tokens, and draw from their running sum.", sort, [sort]
        ),
        Rung(
            "Search for the cut",
            "Only the k-th largest value is needed, so find it by bisection and move no token.",
            search,
            [_kernels.read_row, _kernels.draw_above, _kernels.search_kernel],
        ),
        Rung(
            "Draw, test, draw again",
            "Draw first, and count the tokens above the one drawn. If there are k or more, draw again among those.",
            reject,
            [_kernels.read_row, _kernels.draw_above, _kernels.reject_kernel],
        ),
        Rung(
            "Start from block maxima",
            "Let the whole card find each block's maximum, and start from the k-th largest of those.",
            head_start,
            [_kernels.read_row, _kernels.draw_above, _kernels.maxima_kernel, _kernels.head_start_kernel],
        ),
        Rung(
            "Skip blocks (shipped in Triton)",
            "Read again only the blocks whose maximum is above the pivot, and take the first draw from the summary.",
            shipped_in_triton,
            [],
        ),
        Rung(
            "Keep the row in a cluster (shipped for Hopper)",
            "One kernel reads each row into the shared memory of a cluster. A histogram finds the cut of top-k, and "
            "no token is read from memory twice.",
            shipped,
            [],
            needs_gpu=True,
        ),
    ],
)
