"""Move scales between rows and 128 x 4 tiles. A program takes 128 rows of some tiles, through shared memory.

It works on words, the 4 scales that one row has in one tile. A row of 90 bytes is only 2-byte aligned, so a word is
read in pieces, as wide as the layout allows. The tiles are written 16 bytes a thread.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.operation import VECTOR_BYTES, Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops._packed import load_with_gaps, store_with_gaps
from kernellib.ops.fp4._layout import TILE_COLUMNS, TILE_ROWS

UNSIGNED = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}
# With 32 tiles, a warp reads the words of one row at a time. GPT-OSS has 23, so a program takes its rows whole.
MAX_TILES = 32
WARPS = 8


@triton.jit(do_not_specialize=["n_rows"])
def fp4_interleave_kernel(
    linear_ptr: tl.tensor,
    tiled_ptr: tl.tensor,
    n_rows: tl.tensor,
    expert_stride: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    PIECE_STRIDE: tl.constexpr,
    ROW_PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    WORD: tl.constexpr,
    TILES: tl.constexpr,
    SHUFFLE_BLOCK: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    """Strides count pieces. The two in capitals are constants, so a row's offset is compiled into its load."""
    PIECES: tl.constexpr = WORD.primitive_bitwidth // PIECE.primitive_bitwidth
    ROW_TILES: tl.constexpr = triton.cdiv(ROW_PIECES, PIECES)
    ROW_PROGRAMS: tl.constexpr = triton.cdiv(ROW_TILES, TILES)
    band, first_tile = tl.program_id(0) // ROW_PROGRAMS, tl.program_id(0) % ROW_PROGRAMS * TILES
    bands = (n_rows - 1) // 128 + 1
    # Widen before multiplying: a stack of 4,143 experts of 5760 x 90 has more than 2**31 scales.
    expert, first_row = (band // bands).to(tl.int64), (band % bands).to(tl.int64) * 128

    place = tl.arange(0, 128)[:, None]
    in_block = place % SHUFFLE_BLOCK
    row = place - in_block + in_block % 8 * (SHUFFLE_BLOCK // 8) + in_block // 8
    piece = (first_tile + tl.arange(0, TILES)[None, :]).to(tl.int64) * PIECES
    band_ptr = linear_ptr.to(tl.pointer_type(PIECE)) + expert * expert_stride + first_row * ROW_STRIDE
    word_ptr = band_ptr + piece * PIECE_STRIDE + row.to(tl.int64) * ROW_STRIDE
    has_row = row < tl.minimum(n_rows - first_row, 128).to(tl.int32)

    in_run = tl.arange(0, TILES * 128)
    run_ptr = tiled_ptr.to(tl.pointer_type(WORD)) + (band.to(tl.int64) * ROW_TILES + first_tile) * 128 + in_run
    has_tile = first_tile + in_run // 128 < ROW_TILES

    if INVERSE:
        words = tl.load(run_ptr, has_tile).reshape(TILES, 32, 4).permute(2, 1, 0).reshape(128, TILES)
        for n in tl.static_range(PIECES):
            pieces = (words >> (n * PIECE.primitive_bitwidth)).to(PIECE)
            store_with_gaps(word_ptr + n * PIECE_STRIDE, pieces, has_row & (piece + n < ROW_PIECES))
    else:
        words = tl.zeros([128, TILES], WORD)
        for n in tl.static_range(PIECES):
            pieces = load_with_gaps(word_ptr + n * PIECE_STRIDE, has_row & (piece + n < ROW_PIECES))
            words |= pieces.to(WORD) << (n * PIECE.primitive_bitwidth)
        tl.store(run_ptr, words.reshape(4, 32, TILES).permute(2, 1, 0).reshape(TILES * 128), has_tile)


def plan(linear: Tensor, tiled: Tensor, shuffle_block: int, inverse: bool) -> Plan:
    stack = linear if linear.ndim == 3 else linear[None]
    experts, rows, columns = stack.shape
    expert_stride, row_stride, column_stride = stack.stride()
    per_piece = 1
    if column_stride == 1:
        start = linear.data_ptr() % VECTOR_BYTES // linear.itemsize
        per_piece = math.gcd(TILE_COLUMNS, columns, row_stride, expert_stride, start)
    row_tiles = triton.cdiv(columns, TILE_COLUMNS)
    tiles = min(MAX_TILES, triton.next_power_of_2(row_tiles))
    programs = experts * triton.cdiv(rows, TILE_ROWS) * triton.cdiv(row_tiles, tiles)
    check_grid("the stack of scales", programs)
    word_bytes = TILE_COLUMNS * linear.itemsize
    launch = bind(
        fp4_interleave_kernel,
        linear.device,
        (programs,),
        n_rows=rows,
        expert_stride=expert_stride // per_piece,
        ROW_STRIDE=row_stride // per_piece,
        PIECE_STRIDE=column_stride,
        ROW_PIECES=columns // per_piece,
        PIECE=UNSIGNED[per_piece * linear.itemsize],
        WORD=UNSIGNED[word_bytes],
        TILES=tiles,
        SHUFFLE_BLOCK=shuffle_block,
        INVERSE=inverse,
        num_warps=min(WARPS, tiles),
        num_stages=1,
    )
    if tiled.is_contiguous() and tiled.data_ptr() % word_bytes == 0:
        return launch

    def launch_on_a_copy(linear: Tensor, tiled: Tensor) -> None:
        """For tiles in a view that cuts through words, such as `buffer[1:]`."""
        aligned = tiled.clone(memory_format=torch.contiguous_format)
        launch(linear, aligned)
        if not inverse:
            tiled.copy_(aligned)

    return launch_on_a_copy
