"""Bring the queries into the keys' basis, as packed fp32 rows.

A block takes 32 columns of the product, 16 rows at a time, and each of its warps 32 terms of the sums. So in a small
batch a thread waits for memory once. Each factor is split into two tf32 terms, which keeps 20 bits.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.vectors import QUAD, load_vector, load_vectors, store_vector

ROWS, COLUMNS = 16, 32
# As many as a card runs at once. With more, each block would read its part of the matrix for a single product.
WAVE_THREADS = 2**16
TF32_MASK = -(1 << 13)
# A warp's share of the product, in shared memory.
WARP_BYTES = 4 * ROWS * COLUMNS

Terms = tuple[list[Int32], list[Int32]]


def launch(mQuery: cute.Tensor, mRotation: cute.Tensor | None, mRotated: cute.Tensor, stream: Any) -> None:
    batch, heads, head_size = mQuery.shape
    strips = head_size // COLUMNS
    rotate_queries(mQuery, mRotation, mRotated).launch(
        grid=(cutlass.min(ptx.divide_up(batch * heads, ROWS), WAVE_THREADS // (strips * head_size)), strips, 1),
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
    first_quad = block[1] * (COLUMNS // QUAD)
    # The attention kernel reads the cache as soon as it starts, so it may only start once all earlier work is done.
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    warp, lane = ptx.divide(thread, WARP)
    # The order of a sum's terms is free, so a lane takes 8 in a row.
    eight, shares_at = 4 * warp + (lane & 3), ptx.shared_memory()
    matrix = None if const_expr(mRotation is None) else _load_terms(mRotation, eight, first_quad + (lane >> 2))
    step = cute.arch.grid_dim()[0] * ROWS
    ahead = _load_rows(mQuery, block[0] * ROWS, eight)
    for first_row in cutlass.range(block[0] * ROWS, batch * heads, step, unroll=1):
        if const_expr(matrix is not None):
            queries = ahead
            ahead = _load_rows(mQuery, first_row + step, eight)
            products = _multiply(queries, matrix)
            cute.arch.sync_threads()  # The last rows' shares have been read.
            _leave_share(products, shares_at + warp * WARP_BYTES)
            cute.arch.sync_threads()
        for first in range_constexpr(0, ROWS * COLUMNS // QUAD, head_size):
            item = first + thread
            row, quad = ptx.divide(item, COLUMNS // QUAD)
            if (row < ROWS) & (first_row + row < batch * heads):
                if const_expr(matrix is None):
                    rotated = load_vector(_row(mQuery, first_row + row), first_quad + quad)
                else:
                    rotated = _add_shares(shares_at + 4 * QUAD * item, head_size // WARP)
                store_vector(_row(mRotated, first_row + row), first_quad + quad, rotated)


def _load_terms(mRotation: cute.Tensor, eight: Int32, quad: Int32) -> list[list[Terms]]:
    """For each two of the lane's rows, the right operand of each of the quad's columns."""
    rows = [load_vector(mRotation[8 * eight + term, None], quad) for term in range(8)]
    return [[_split(column) for column in zip(*rows[term : term + 2], strict=True)] for term in range(0, 8, 2)]


def _load_rows(mQuery: cute.Tensor, first_row: Int32, eight: Int32) -> list[cute.TensorSSA]:
    """They keep their type, since a conversion would wait for them."""
    batch, heads, _ = mQuery.shape
    rows = [cutlass.min(first_row + (cute.arch.lane_idx() >> 2) + 8 * half, batch * heads - 1) for half in range(2)]
    return [load_vectors(_row(mQuery, row), [eight], 8).load() for row in rows]


def _multiply(queries: Sequence[cute.TensorSSA], matrix: Any) -> list[Sequence[Float32]]:
    """Product n takes column n of each quad."""
    products: list[Sequence[Float32]] = [ptx.ZEROS] * QUAD
    for pair, columns in enumerate(matrix):
        left, left_rest = _split([query[2 * pair + step].to(Float32) for step in range(2) for query in queries])
        for column, (right, right_rest) in enumerate(columns):
            if queries[0].dtype == Float32:  # The 16-bit types fit tf32.
                products[column] = ptx.mma(left_rest, right, products[column], "tf32")
            products[column] = ptx.mma(left, right, ptx.mma(left, right_rest, products[column], "tf32"), "tf32")
    return products


def _leave_share(products: Sequence[Sequence[Float32]], share_at: Int32) -> None:
    group, member = ptx.divide(cute.arch.lane_idx(), 4)
    for at in range(4):
        row, quad = group + 8 * (at // 2), 2 * member + at % 2
        ptx.store_vector(share_at + 4 * (row * COLUMNS + QUAD * quad), [product[at] for product in products])


def _row(mQueries: cute.Tensor, row: Int32) -> cute.Tensor:
    request, head = ptx.divide(row, mQueries.shape[1])
    return mQueries[request, head, None]


def _split(numbers: Sequence[Float32]) -> Terms:
    leading = [ptx.as_word(number) & TF32_MASK for number in numbers]
    return leading, [ptx.as_word(number - ptx.as_number(word)) for number, word in zip(numbers, leading, strict=True)]


def _add_shares(quad_at: Int32, warps: int) -> list[Float32]:
    shares = [ptx.load_numbers(quad_at + warp * WARP_BYTES, QUAD) for warp in range(warps)]
    return [sum(terms[1:], terms[0]) for terms in zip(*shares, strict=True)]
