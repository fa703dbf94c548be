"""The ladder of the FP4 scale shuffle, on the gate and up projections of one layer of GPT-OSS-120B."""

import math

import torch
from torch import Tensor

from kernellib.ladders.fp4 import _kernels
from kernellib.ladders.ladder import Ladder, Rung, against_reference
from kernellib.ops import fp4
from kernellib.ops.fp4._layout import padded

EXPERTS, ROWS, COLUMNS = 128, 5760, 90


def make(device: str, small: bool) -> Tensor:
    shape = (2, 96, COLUMNS) if small else (EXPERTS, ROWS, COLUMNS)
    return torch.randint(1, 256, shape, dtype=torch.uint8, device=device)


def traffic(scales: Tensor) -> dict[str, int]:
    experts, rows, columns = scales.shape
    tiles = experts * math.prod(padded(rows, columns))
    return {"the scales, read": scales.nbytes, "the tiles with their padding, written": tiles}


def shipped(scales: Tensor) -> list[Tensor]:
    return [fp4.shuffle_matrix_sf_a(scales, epilogue_tile_m=128)]


LADDER = Ladder(
    family="fp4",
    problem=f"Shuffling and tiling the scales of {EXPERTS} experts, each {ROWS:,} x {COLUMNS} bytes",
    make=make,
    traffic=traffic,
    error=against_reference(shipped),
    tolerance=0.0,  # Bytes are only moved.
    rungs=(
        Rung(
            "shuffle, then tile",
            "One launch copies the rows into their new order, and a second sends each byte to its place in the "
            "tiles. A lane moves one byte.",
            _kernels.launch_two_passes,
            (_kernels.source_row, _kernels.shuffle_kernel, _kernels.scatter_kernel, _kernels.launch_two_passes),
        ),
        Rung(
            "shuffle the addresses",
            "The tiling kernel reads each row from where the shuffle would have found it, so there is no copy.",
            _kernels.launch_one_pass,
            (_kernels.source_row, _kernels.scatter_kernel, _kernels.launch_one_pass),
        ),
        Rung(
            "transpose a band on the chip",
            "A program reads 128 whole rows, reorders them in shared memory, and writes their tiles as one unbroken "
            "run, 16 bytes a thread.",
            _kernels.launch_bands,
            (_kernels.source_row, _kernels.band_kernel, _kernels.launch_bands),
        ),
        Rung(
            "move words, not bytes",
            "The four scales that a row has in a tile stay together, so a lane takes them as one word. The row's "
            "length is a constant of the compiled kernel, which reads each word in the widest pieces that it allows. "
            "This is the shipped kernel.",
            shipped,
            (),
        ),
    ),
)
