"""Bring the queries into the keys' basis, as packed fp32 rows.

A block takes 16 rows and 32 columns of the product, and each of its warps 32 terms of the sums. So a thread waits for
memory once. Each factor is split into two tf32 terms, which keeps 20 bits.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.vectors import QUAD, load_vector, store_vector

ROWS, COLUMNS = 16, 32
TF32_MASK = -(1 << 13)
# A warp's share of the product, in shared memory.
WARP_BYTES = 4 * ROWS * COLUMNS


def launch(mQuery: cute.Tensor, mRotation: cute.Tensor | None, mRotated: cute.Tensor, stream: Any) -> None:
    batch, heads, head_size = mQuery.shape
    rotate_queries(mQuery, mRotation, mRotated).launch(
        grid=(ptx.divide_up(batch * heads, ROWS), head_size // COLUMNS, 1),
        block=(head_size, 1, 1),
        smem=head_size // WARP * WARP_BYTES,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def rotate_queries(mQuery: cute.Tensor, mRotation: cute.Tensor | None, mRotated: cute.Tensor) -> None:
    """A block has a thread for each dimension. Without a rotation, it only converts."""
    batch, heads, head_size = mQuery.shape
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()
    first_row, first_quad = block[0] * ROWS, block[1] * (COLUMNS // QUAD)
    # The attention kernel reads the cache as soon as it starts, so it may only start once all earlier work is done.
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    shares_at = ptx.shared_memory()
    if const_expr(mRotation is not None):
        _multiply(mQuery, mRotation, first_row, first_quad, shares_at + ptx.divide(thread, WARP)[0] * WARP_BYTES)
        cute.arch.sync_threads()
    for first in range_constexpr(0, ROWS * COLUMNS // QUAD, head_size):
        item = first + thread
        row, quad = ptx.divide(item, COLUMNS // QUAD)
        if (row < ROWS) & (first_row + row < batch * heads):
            if const_expr(mRotation is None):
                rotated = load_vector(_row(mQuery, first_row + row), first_quad + quad)
            else:
                rotated = _add_shares(shares_at + 4 * QUAD * item, head_size // WARP)
            store_vector(_row(mRotated, first_row + row), first_quad + quad, rotated)


def _multiply(
    mQuery: cute.Tensor, mRotation: cute.Tensor, first_row: Int32, first_quad: Int32, share_at: Int32
) -> None:
    """The order of a sum's terms is free, so a lane takes 8 in a row. Product n takes column n of each quad."""
    batch, heads, _ = mQuery.shape
    warp, lane = ptx.divide(cute.arch.thread_idx()[0], WARP)
    group, member = ptx.divide(lane, 4)
    eight = 4 * warp + member
    rows = [cutlass.min(first_row + group + 8 * half, batch * heads - 1) for half in range(2)]
    queries = [load_vector(_row(mQuery, row), eight, 8) for row in rows]
    matrix = [load_vector(mRotation[8 * eight + term, None], first_quad + group) for term in range(8)]
    products: list[Sequence[Float32]] = [[Float32(0.0)] * 4] * QUAD
    for term in range(0, 8, 2):
        left, left_rest = _split([query[term + step] for step in range(2) for query in queries])
        for column in range(QUAD):
            right, right_rest = _split([matrix[term + step][column] for step in range(2)])
            if mQuery.element_type == Float32:  # The 16-bit types fit tf32.
                products[column] = ptx.mma(left_rest, right, products[column], "tf32")
            products[column] = ptx.mma(left, right, ptx.mma(left, right_rest, products[column], "tf32"), "tf32")
    for at in range(4):
        row, quad = group + 8 * (at // 2), 2 * member + at % 2
        ptx.store_vector(share_at + 4 * (row * COLUMNS + QUAD * quad), [product[at] for product in products])


def _row(mQueries: cute.Tensor, row: Int32) -> cute.Tensor:
    request, head = ptx.divide(row, mQueries.shape[1])
    return mQueries[request, head, None]


def _split(numbers: Sequence[Float32]) -> tuple[list[Int32], list[Int32]]:
    leading = [ptx.as_word(number) & TF32_MASK for number in numbers]
    return leading, [ptx.as_word(number - ptx.as_number(word)) for number, word in zip(numbers, leading, strict=True)]


def _add_shares(quad_at: Int32, warps: int) -> list[Float32]:
    shares = [ptx.load_numbers(quad_at + warp * WARP_BYTES, QUAD) for warp in range(warps)]
    return [sum(terms[1:], terms[0]) for terms in zip(*shares, strict=True)]
