"""The row orders of the weights. Each is a transposed view, so one copy by torch does it on every back end."""

import torch
from torch import Tensor

from kernellib.ops.fp4._layout import BITS_OF_SIZE, check_matrices, check_scale_block, check_scale_type, shuffle_block
from kernellib.ops.fp4._reference import deal_rows


def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """int64 [M] on the CPU: row r of the shuffled matrix is row `indices[r]` of [M, K] or [E, M, K].

    Rows move within groups of 32 if `epilogue_tile_m` is a multiple of 128, and else of 16. M holds whole groups.
    """
    check_matrices("input_tensor", input_tensor)
    return shuffle_matrix_a(_row_numbers(input_tensor), epilogue_tile_m).flatten()


def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """The same indices, for uint8 or bf16 scales. They do not depend on `num_elts_per_sf`, which is 16 or 32."""
    check_matrices("input_tensor", input_tensor)
    check_scale_type("input_tensor", input_tensor)
    check_scale_block("num_elts_per_sf", num_elts_per_sf)
    return get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)


def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """A copy of [M, K] or [E, M, K], of any dtype, with its rows as `get_shuffle_matrix_a_row_indices` orders them."""
    check_matrices("input_tensor", input_tensor)
    block = shuffle_block("input_tensor", input_tensor.shape[-2], epilogue_tile_m)
    return _dealt(input_tensor, 8, block // 8)


def get_reorder_rows_for_gated_act_gemm_row_indices(x: Tensor) -> Tensor:
    """int64 [M] on the CPU: 0, M/2, 1, M/2 + 1, and so on, which puts each gate row beside its up row."""
    check_matrices("x", x)
    return reorder_rows_for_gated_act_gemm(_row_numbers(x)).flatten()


def reorder_rows_for_gated_act_gemm(x: Tensor) -> Tensor:
    """A copy of [M, K] or [E, M, K] in which the two halves of the rows alternate. It comes before the shuffle."""
    check_matrices("x", x)
    if x.shape[-2] % 2:
        raise ValueError(f"x has {x.shape[-2]} rows; expected an even number, half for each side of the gate")
    return _dealt(x, 2, max(1, x.shape[-2] // 2))


def _row_numbers(matrices: Tensor) -> Tensor:
    return torch.arange(matrices.shape[-2], device="cpu")[:, None]


def _dealt(matrices: Tensor, piles: int, pile_rows: int) -> Tensor:
    # torch has no copy kernel for some narrow types, such as packed FP4.
    bits = matrices.view(BITS_OF_SIZE.get(matrices.itemsize, matrices.dtype))
    return deal_rows(bits, piles, pile_rows).view(matrices.dtype)
