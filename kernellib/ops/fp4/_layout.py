"""The sizes of the scale layouts, and the checks that the family's functions share."""

import math
from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor, is_whole
from kernellib.ops._launch.operation import choose_backend

SCALE_TYPES = (torch.uint8, torch.bfloat16)
BITS_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
TILE_ROWS, TILE_COLUMNS = 128, 4


class SfLayout(IntEnum):
    """How scales are stored: in tiles of 128 x 4 or 8 x 4, or row by row."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def padded(rows: int, columns: int, tile_rows: int = TILE_ROWS) -> tuple[int, int]:
    """The shape in whole tiles. The linear layout has a `tile_rows` of 1, and no padding."""
    tile_columns = TILE_COLUMNS if tile_rows > 1 else 1
    return (rows + tile_rows - 1) // tile_rows * tile_rows, (columns + tile_columns - 1) // tile_columns * tile_columns


def is_padded_by_expert(name: str, tiles: Tensor, shape: Sequence[int], tile_rows: int = TILE_ROWS) -> bool:
    """Whether the tiles of scales [..., M, K] pad each expert, and so differ from those of one tall matrix.

    The number of elements tells, or else the shape: two experts of 96 rows take 256 rows either way.
    """
    experts, (rows, columns) = math.prod(shape[:-2]), shape[-2:]
    tall, each = padded(experts * rows, columns, tile_rows), (*shape[:-2], *padded(rows, columns, tile_rows))
    fits_tall, fits_each = tiles.numel() == math.prod(tall), tiles.numel() == math.prod(each)
    if experts == 1 or rows % tile_rows == 0 or not math.prod(shape):
        if fits_tall:
            return False
        raise ValueError(
            f"{name} has {tiles.numel():,} elements; expected {math.prod(tall):,}, "
            f"since scales of shape {list(shape)} take {list(each)} in this layout"
        )
    if tiles.shape == tall or (fits_tall and not fits_each):
        return False
    if tiles.shape == each or (fits_each and not fits_tall):
        return True
    raise ValueError(
        f"{name} has shape {list(tiles.shape)}, which {'could be either' if fits_tall else 'is neither'} tiling of "
        f"scales of shape {list(shape)}; expected {list(each)} if each expert was padded, as the layout functions do "
        f"to a stack, or {list(tall)} if all rows were padded once, as the quantisers do"
        + (". Say which with .view" if fits_tall else "")
    )


def shuffle_block(name: str, rows: int, epilogue_tile_m: int) -> int:
    """The number of rows that are permuted among themselves."""
    if not is_whole(epilogue_tile_m) or epilogue_tile_m < 1:
        raise ValueError(f"epilogue_tile_m is {epilogue_tile_m!r}; expected a positive whole number, such as 128")
    block = 16 if epilogue_tile_m % 128 else 32
    if rows % block:
        raise ValueError(
            f"{name} has {rows} rows; expected a multiple of {block}, the rows that epilogue_tile_m={epilogue_tile_m} "
            "permutes together"
        )
    return block


def check_matrices(name: str, tensor: Tensor) -> None:
    check_is_tensor(name, tensor)
    if tensor.ndim not in (2, 3):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [M, K], or a stack [E, M, K]")


def check_scale_type(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in SCALE_TYPES:
        raise ValueError(
            f"{name} has dtype {tensor.dtype}; expected torch.uint8 or torch.bfloat16. "
            "Pass FP8 scales as .view(torch.uint8)"
        )


def check_scale_block(name: str, block: int) -> None:
    if not is_whole(block) or block not in (16, 32):
        raise ValueError(f"{name} is {block!r}; expected 16 or 32")


def uses_reference(device: torch.device) -> bool:
    backend = choose_backend(device, fastest="triton")
    if backend == "cute":
        raise ValueError("the 'cute' back end has no FP4 kernel; use 'triton' or 'reference'")
    return backend == "reference"
