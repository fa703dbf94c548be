"""FlashInfer PR 3163 and issue 4729: scales whose shape is not whole tiles, and a reshape that forgets it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernellib import audit
from kernellib.ops import fp4
from kernellib.ops.fp4._layout import TILE_COLUMNS, TILE_ROWS, padded

EPILOGUE_TILE = 128  # vLLM's.
GPT_OSS = {"gate and up": (5760, 90), "down": (2880, 90)}
# Traced rows lie this far apart, so that a masked lane's offset still tells its row and column.
ROW_STRIDE = 256


def made_up_weights(rows: int, width: int) -> Tensor:
    """bf16, with sizes that vary in slow waves, so that the eye can follow their scales through a layout."""
    y, x = torch.linspace(-1, 1, rows)[:, None], torch.linspace(-1, 1, width)
    sizes = 2 ** (2.5 * torch.cos(7 * torch.hypot(x, y)) - 7)
    return (sizes * torch.randn(rows, width, generator=torch.Generator().manual_seed(0))).bfloat16()


def shuffle(shape: Sequence[int], experts: int) -> Tensor:
    """A case. No scale is 0, so that none can pass for padding."""
    scales = torch.randint(1, 256, (experts, *shape), dtype=torch.uint8, device="cuda")
    return fp4.shuffle_matrix_sf_a(scales, EPILOGUE_TILE)


def shuffle_each(rows: int, widths: Sequence[int]) -> None:
    for columns in widths:
        scales = torch.empty(rows, ROW_STRIDE, dtype=torch.uint8, device="cuda")[:, :columns]
        fp4.shuffle_matrix_sf_a(scales, EPILOGUE_TILE)


def last_band_lanes(rows: int, widths: Sequence[int]) -> dict[int, Tensor]:
    """For each K, the last program's lanes by row and column: 2 if read and written, 1 if only written, 0 if masked."""
    if not all(1 <= columns <= 128 for columns in widths):
        raise ValueError(f"widths is {list(widths)}; expected 1 to 128 scales a row, which one program takes")
    band, lanes = (rows - 1) // TILE_ROWS, {}
    for columns, launch in zip(widths, audit.launches(shuffle_each, rows=rows, widths=widths), strict=True):
        loads, stores = (audit.trace(launch, name, program=[band]).lanes for name in ("linear_ptr", "tiled_ptr"))
        written = torch.tensor([lane.state == "live" for lane in stores], dtype=torch.uint8)
        lanes[columns] = fp4.block_scale_deinterleave(written, (TILE_ROWS, len(stores) // TILE_ROWS))
        read = torch.tensor([lane.offset for lane in loads if lane.state == "live"])
        lanes[columns][read // ROW_STRIDE % TILE_ROWS, read % ROW_STRIDE] += 1
    return lanes


def forgetful_reshape(experts: int, rows: int, columns: int) -> str:
    """What torch says to viewing a stack's tiles in the stack's own shape."""
    all_rows, all_columns = padded(rows, columns)
    try:
        torch.empty(experts * all_rows * all_columns, device="meta").view(experts, rows, columns)
    except RuntimeError as error:
        return str(error)
    return "no error: this shape is whole tiles"


def holds_a_scale(rows: int, columns: int) -> Tensor:
    """[bands, tiles of a band, bytes of a tile]: False where the layout has padding."""
    tiled = fp4.block_scale_interleave(torch.ones(rows, columns, dtype=torch.uint8))
    return tiled.bool().view(-(-rows // TILE_ROWS), -1, TILE_ROWS * TILE_COLUMNS)


def describe(matrix: str, rows: int, columns: int) -> dict[str, str]:
    """A row for a table. FlashInfer 0.7.8's shuffle asserts whole bands."""
    all_rows, all_columns = padded(rows, columns)
    return {
        "matrix": matrix,
        "scales": f"{rows:,} x {columns}",
        "padded": f"{all_rows:,} x {all_columns}",
        "padding": f"{1 - rows * columns / (all_rows * all_columns):.1%}",
        "FlashInfer": "refuses" if rows % TILE_ROWS else "takes it",
    }
