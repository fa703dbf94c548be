"""The back ends that the family is tested on, and its layouts as index formulas."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.ops.backends import CPU, TRITON_GPU

every_backend = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU])
every_kernel = pytest.mark.parametrize(("backend", "device"), [CPU[1], TRITON_GPU])


def golden(name, device="cpu"):
    with np.load(Path(__file__).parent / "golden" / f"{name}.npz") as stored:
        return {key: torch.tensor(stored[key], device=device) for key in stored}


def random_scales(shape, dtype=torch.uint8, device="cpu"):
    """No byte is 0. As bf16 they include NaN with payloads, which must survive."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(1, 256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return bits.view(dtype)[..., 0].to(device)


def source_rows(rows, epilogue_tile_m):
    r, block = torch.arange(rows), 16 if epilogue_tile_m % 128 else 32
    return r - r % block + r % 8 * (block // 8) + r % block // 8


def tiled_by_formula(scales, tile_rows=128):
    stack = scales.cpu() if scales.ndim == 3 else scales.cpu()[None]
    e, r, c = torch.meshgrid(*map(torch.arange, stack.shape), indexing="ij")
    rows, columns = -(-stack.shape[1] // tile_rows) * tile_rows, -(-stack.shape[2] // 4) * 4
    in_tile = r % 32 * 16 + r % 128 // 32 * 4 if tile_rows == 128 else r % 8 * 4
    offsets = (e * rows + r // tile_rows * tile_rows) * columns + c // 4 * tile_rows * 4 + in_tile + c % 4
    tiled = stack.new_zeros(len(stack) * rows * columns)
    tiled[offsets] = stack
    return tiled


def assert_same_bits(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(each.cpu().flatten().contiguous().view(torch.uint8) for each in (result, expected)))
