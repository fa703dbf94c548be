"""FP4 quantisation, and the row orders and scale layouts of its GEMMs, with FlashInfer's names and arguments."""

from kernellib.ops.fp4._interleave import (
    block_scale_deinterleave,
    block_scale_interleave,
    nvfp4_block_scale_interleave,
    shuffle_matrix_sf_a,
)
from kernellib.ops.fp4._layout import SfLayout
from kernellib.ops.fp4._quantize import e2m1_and_ufp8sf_scale_to_float, fp4_quantize, mxfp4_dequantize, mxfp4_quantize
from kernellib.ops.fp4._rows import (
    get_reorder_rows_for_gated_act_gemm_row_indices,
    get_shuffle_matrix_a_row_indices,
    get_shuffle_matrix_sf_a_row_indices,
    reorder_rows_for_gated_act_gemm,
    shuffle_matrix_a,
)

__all__ = [
    "SfLayout",
    "block_scale_deinterleave",
    "block_scale_interleave",
    "e2m1_and_ufp8sf_scale_to_float",
    "fp4_quantize",
    "get_reorder_rows_for_gated_act_gemm_row_indices",
    "get_shuffle_matrix_a_row_indices",
    "get_shuffle_matrix_sf_a_row_indices",
    "mxfp4_dequantize",
    "mxfp4_quantize",
    "nvfp4_block_scale_interleave",
    "reorder_rows_for_gated_act_gemm",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
]
