"""The FP4 kernels are proved clean on stacks past 2**31 elements."""

import pytest
import torch

from kernellib.ops import fp4


def empty(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype, device="cuda")


# GPT-OSS's two matrices; rows read byte by byte; several programs for a row; 8-byte words.
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(5760, 90, "uint8"), (2880, 90, "uint8"), (2880, 7, "uint8"), (4096, 448, "uint8"), (2880, 90, "bfloat16")],
)
def test_layouts(run_case, rows, columns, dtype):
    def case():
        stack = empty(2**32 // (rows * columns) + 1, rows, columns, dtype=getattr(torch, dtype))
        fp4.block_scale_interleave(stack)
        fp4.block_scale_deinterleave(fp4.shuffle_matrix_sf_a(stack, 128), stack.shape, epilogue_tile_m=128)

    assert len(run_case(case).launches) == 3


@pytest.mark.parametrize(("block", "tiled", "small_tiles"), [(32, True, False), (16, True, True), (16, False, False)])
def test_quantising_and_back(run_case, block, tiled, small_tiles):
    def case():
        weights, global_scale = empty(513 * 2880 + 1, 2880, dtype=torch.bfloat16), empty(1, dtype=torch.float32)
        codes, scales = fp4.fp4_quantize(weights, global_scale, block, block == 32, tiled, small_tiles)
        fp4.e2m1_and_ufp8sf_scale_to_float(codes, scales, global_scale, block, int(block == 16), tiled, small_tiles)

    assert len(run_case(case).launches) == 2
