"""The grid, the cluster and the block are ones that a GPU can launch."""

import math
from collections.abc import Iterator, Sequence

from kernellib.audit.model.findings import Finding
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx import parse
from kernellib.audit.ptx.syntax import Function

# The same on every GPU from compute capability 3.0 on.
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_BLOCK_LIMITS = (1024, 1024, 64)
_MAX_THREADS = 1024
# Eight blocks are portable, and a kernel may opt in to sixteen.
_MAX_CLUSTER_BLOCKS = 16

# Each is a message and its advice.
Problems = Iterator[tuple[str, str]]


def check(launch: Launch) -> Iterator[Finding]:
    kernel = parse(launch.ptx).entry(launch.entry or launch.kernel)
    grid = list(_grid_axes(launch)) or _grid_product(launch)
    for message, advice in (*grid, *_cluster(launch, kernel), *_block(launch, kernel)):
        yield Finding("grid-limit", launch.kernel, launch.site.file, launch.site.line, message, advice)


def _spell(sizes: Sequence[int]) -> str:
    return " x ".join(f"{size:,}" for size in sizes)


def _grid_axes(launch: Launch) -> Problems:
    for axis, size, limit in zip("xyz", launch.grid, _GRID_LIMITS, strict=True):
        if size <= 0:
            message = f"Grid axis {axis} has {size:,} programs, and needs at least 1, so the launch fails."
            yield message, "Skip the launch if there is no work, or check the arithmetic that computes the grid."
        elif size > limit:
            on_x = "Move this count to axis x, which takes 2,147,483,647."
            message = f"Grid axis {axis} has {size:,} programs, and the limit is {limit:,}, so the launch fails."
            yield message, "Give each program more work." if axis == "x" else on_x


def _grid_product(launch: Launch) -> Problems:
    """Triton's launcher multiplies the axes in a C `int`, and launches only if the product is positive."""
    n_programs = math.prod(launch.grid) // math.prod(launch.cluster)
    if launch.launcher == "triton" and n_programs >= 2**31 and not 0 < n_programs % 2**32 < 2**31:
        message = f"The grid has {n_programs:,} programs. Triton counts them in int32, and silently launches nothing."
        yield message, "Give each program more work, so that there are fewer than 2,147,483,648."


def _cluster(launch: Launch, kernel: Function) -> Problems:
    cluster = _spell(launch.cluster)
    limit = min((_MAX_CLUSTER_BLOCKS, *kernel.directives.get("maxclusterrank", ())))
    if not 0 < math.prod(launch.cluster) <= limit:
        yield f"A cluster of {cluster} blocks cannot be launched.", f"Use 1 to {limit} blocks in a cluster."
    elif any(size % blocks for size, blocks in zip(launch.grid, launch.cluster, strict=True)):
        message = f"The grid of {_spell(launch.grid)} is no multiple of the cluster of {cluster}, so the launch fails."
        yield message, "Round the grid up to whole clusters, and let the extra blocks skip their work."


def _block(launch: Launch, kernel: Function) -> Problems:
    n_threads, block, required = math.prod(launch.block), _spell(launch.block), kernel.required("reqntid")
    bound = math.prod(kernel.directives.get("maxntid", (_MAX_THREADS,)))
    fits = all(0 < size <= limit for size, limit in zip(launch.block, _BLOCK_LIMITS, strict=True))
    if not fits or n_threads > _MAX_THREADS:
        message = f"No GPU has a block of {block} threads, so the launch fails."
        yield message, f"Use 1 to {_MAX_THREADS:,} threads, and at most {_BLOCK_LIMITS[2]} on axis z."
    elif n_threads > bound:
        message = f"The kernel is compiled for {bound:,} threads and the block has {n_threads:,}, so the launch fails."
        yield message, "Launch a smaller block, or raise the kernel's launch bounds."
    elif required not in (None, launch.block):
        message = f"The kernel requires a block of {_spell(required or ())} threads, not {block}, so the launch fails."
        yield message, "Launch the block that the kernel was compiled for."
