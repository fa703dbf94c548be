"""The order of a tile's tokens and coordinates.

A dot product does not care in which order its terms come, so nothing that was unpacked is ever moved. The tile is
only renumbered, so that what each thread holds is already its `mma` fragment (keys) or is free of bank conflicts in
shared memory (values). The query is read, and the output written, in the same order. Any numbering gives the right
result; these are the fast ones for a head size of 128 and 16-byte loads.
"""

import triton
import triton.language as tl

from kernellib.ops._packed import opaque


@triton.constexpr_function
def _lanes(head_size: int, bits: int) -> int:
    """How many threads share a token."""
    return head_size // (16 if bits == 3 else 32)


@triton.constexpr_function
def _run(bits: int, is_key: bool) -> int:
    """How many neighbouring columns a thread should hold."""
    return 8 if bits == 3 else 2 if is_key else 16


@triton.jit
def token_of_row(TILE: tl.constexpr) -> tl.tensor:
    """A load gives each warp two runs of 8 rows, half a tile apart. This makes them 16 tokens in a row."""
    rows = tl.arange(0, TILE)
    return rows % 8 + rows // (TILE // 2) * 8 + rows % (TILE // 2) // 8 * 16


@triton.jit
def in_token_order(tile: tl.tensor) -> tl.tensor:
    return tile.reshape(2, tile.shape[0] // 16, 8, tile.shape[1]).permute(1, 0, 2, 3).reshape(tile.shape)


@triton.jit
def renumber(tile: tl.tensor, BITS: tl.constexpr, IS_KEY: tl.constexpr) -> tl.tensor:
    """Put the rows in token order, and deal the columns out to the threads in runs."""
    TILE: tl.constexpr = tile.shape[0]
    D: tl.constexpr = tile.shape[1]
    LANES: tl.constexpr = _lanes(D, BITS)
    RUN: tl.constexpr = _run(BITS, IS_KEY)
    # If Triton 3.6 sees the joins that built the tile, it picks wider fragments, which clash in shared memory's banks.
    tile = opaque(tile).reshape(TILE, LANES, D // LANES // RUN, RUN)
    return in_token_order(tile.permute(0, 2, 1, 3).reshape(TILE, D))


@triton.jit
def coordinate_of_column(
    field_at: tl.tensor, D: tl.constexpr, BITS: tl.constexpr, IS_KEY: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Undoes `renumber`, then the order in which `_unpack` takes a word apart, then the field's rotation."""
    LANES: tl.constexpr = _lanes(D, BITS)
    RUN: tl.constexpr = _run(BITS, IS_KEY)
    at = tl.arange(0, D)
    at = at // RUN % LANES * (D // LANES) + at // (RUN * LANES) * RUN + at % RUN
    if not IS_KEY:
        at = at // 8 * 8 + at % 8 // 2 + at % 2 * 4  # A word's codes come as 0, 4, 1, 5, 2, 6, 3, 7.
    elif BITS == 8:
        at = at // 8 * 4 + at % 4 + at // 4 % 2 * (D // 2)  # Words come from the field's two halves in turn.
    if BITS != 3:
        at = (at - field_at % WIDTH * (8 // BITS)) & (D - 1)
    return at
