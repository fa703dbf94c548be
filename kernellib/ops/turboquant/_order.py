"""The order of a tile's tokens and coordinates.

A dot product does not care in which order its terms come, so unpacked numbers need not move between threads. The tile's
rows and columns are only renumbered. For keys, each thread then holds what the tensor cores expect of it. For values,
the threads then write to different banks of shared memory. The query is read, and the output written, in the same
order. Any numbering gives the right result; these are the fast ones for a head size of 128 and 16-byte loads.
"""

import triton
import triton.language as tl

from kernellib.ops._packed import opaque


@triton.constexpr_function
def _threads_per_token(head_size: int, bits: int) -> int:
    """How many threads share a token. Each thread loads 16 codes of 3 bits, or 32 wider ones."""
    return head_size // (16 if bits == 3 else 32)


@triton.constexpr_function
def _run_length(bits: int, is_key: bool) -> int:
    """How many neighbouring columns a thread should hold."""
    return 8 if bits == 3 else 2 if is_key else 16


@triton.jit
def token_of_row(TILE: tl.constexpr) -> tl.tensor:
    """Which token each row loads. A warp loads two runs of 8 rows, half a tile apart, and needs 16 tokens in a row."""
    rows = tl.arange(0, TILE)
    return rows % 8 + rows // (TILE // 2) * 8 + rows % (TILE // 2) // 8 * 16


@triton.jit
def in_token_order(tile: tl.tensor) -> tl.tensor:
    """Undo `token_of_row`, so that row i holds token i."""
    return tile.reshape(2, tile.shape[0] // 16, 8, tile.shape[1]).permute(1, 0, 2, 3).reshape(tile.shape)


@triton.jit
def renumber(tile: tl.tensor, BITS: tl.constexpr, IS_KEY: tl.constexpr) -> tl.tensor:
    """Put the rows in token order, and deal the columns out to the threads in runs."""
    TILE: tl.constexpr = tile.shape[0]
    D: tl.constexpr = tile.shape[1]
    THREADS: tl.constexpr = _threads_per_token(D, BITS)
    RUN: tl.constexpr = _run_length(BITS, IS_KEY)
    # If Triton 3.6 sees the joins that built the tile, it picks a layout that has bank conflicts in shared memory.
    tile = opaque(tile).reshape(TILE, THREADS, D // THREADS // RUN, RUN)
    return in_token_order(tile.permute(0, 2, 1, 3).reshape(TILE, D))


@triton.jit
def coordinate_of_column(
    field_at: tl.tensor, D: tl.constexpr, BITS: tl.constexpr, IS_KEY: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Which coordinate each column holds. This undoes `renumber`, then the unpacking of words, then the roll."""
    THREADS: tl.constexpr = _threads_per_token(D, BITS)
    RUN: tl.constexpr = _run_length(BITS, IS_KEY)
    at = tl.arange(0, D)
    at = at // RUN % THREADS * (D // THREADS) + at // (RUN * THREADS) * RUN + at % RUN
    if not IS_KEY:
        at = at // 8 * 8 + at % 8 // 2 + at % 2 * 4  # A word's codes come as 0, 4, 1, 5, 2, 6, 3, 7.
    elif BITS == 8:
        at = at // 8 * 4 + at % 4 + at // 4 % 2 * (D // 2)  # Words come from the field's two halves in turn.
    if BITS != 3:
        at = (at - field_at % WIDTH * (8 // BITS)) & (D - 1)
    return at
