"""How each kernel of `bugs.cu` is launched, and the n from which it is wrong."""

from pathlib import Path
from typing import NamedTuple

import torch

from kernellib import audit

SOURCE = Path(__file__).with_suffix(".cu")
FLOATS = 4096


class Bug(NamedTuple):
    what: str
    kind: str
    kernels: tuple[str, ...]
    sizes: range
    first_failing: int
    blocks: int = 1
    threads: int = 128
    shared_bytes: int = 0

    def case(self, n):
        out, x = torch.empty(FLOATS, device="cuda"), torch.randn(FLOATS, device="cuda")
        for name in self.kernels:
            audit.cuda_kernel(SOURCE, name)(self.blocks, self.threads, out, x, n, shared_bytes=self.shared_bytes)


UP_TO_128, UP_TO_4 = range(1, 129), range(1, 5)
BUGS = (
    Bug("No `__syncthreads`", "race", ("missing_syncthreads",), UP_TO_128, 33),
    Bug("No `__syncwarp`", "race", ("missing_syncwarp",), UP_TO_4, 2, threads=32),
    Bug("A shared buffer is reused in the next iteration", "race", ("reused_buffer",), UP_TO_4, 2),
    Bug("A `cp.async` is read before its wait", "race", ("copy_before_wait",), UP_TO_4, 3),
    Bug("A bulk copy refills a stage that is still read", "race", ("refill_before_release",), UP_TO_4, 3),
    Bug("Two warps meet in global memory", "race", ("global_within_block",), UP_TO_128, 33),
    Bug("Two blocks write one element", "race", ("overlapping_tiles",), UP_TO_128, 65, blocks=2),
    Bug("One block reads what another writes", "race", ("shift_in_place",), UP_TO_128, 65, blocks=2),
    Bug("Only some threads reach a barrier", "barrier", ("barrier_in_branch",), UP_TO_4, 2),
    Bug("A shared array overruns into the next", "shared-bounds", ("into_next_array",), UP_TO_128, 65),
    Bug(
        "Dynamic shared memory is too small", "shared-bounds", ("past_dynamic_shared",), UP_TO_128, 65, shared_bytes=256
    ),
    Bug("A misaligned `float4` in global memory", "misaligned", ("misaligned_global",), range(4, 9), 5),
    Bug("A misaligned `float4` in shared memory", "misaligned", ("misaligned_shared",), range(4, 9), 5),
    Bug(
        "The next kernel reads an unwritten tail",
        "uninitialised",
        ("whole_tiles_only", "double_all"),
        range(64, 129),
        65,
    ),
    Bug("Stale shared cells are read", "uninitialised", ("stale_cells",), UP_TO_128, 33),
)
