"""Time launches on the device by graph replay, and calls on the host by the clock."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import triton
import triton.language as tl

from kernellib.bench.results import check_close

Launch = Callable[[], object]

# Launches rotate over this much data, four times an H200's L2 cache, so that each one reads from memory.
ROTATION_BYTES = 256 * 2**20
# A replay has a fixed cost of a few microseconds, which this many launches dilute.
MIN_LAUNCHES = 16
REPLAYS = 15
HOST_CALLS = 50


def rotation_sets(bytes_per_set: int) -> int:
    return max(2, math.ceil(ROTATION_BYTES / bytes_per_set))


def device_us(rotation: Sequence[Launch]) -> float:
    """The median time of one launch, from replays of a CUDA graph that holds the launches in turn."""
    launches = list(rotation) * math.ceil(MIN_LAUNCHES / len(rotation))
    rotation[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000 / len(launches)


def host_us(launches: Mapping[str, Launch]) -> dict[str, float]:
    """The median time that an eager call keeps Python busy. The queue is too short for the device to hold it up."""
    times: dict[str, list[float]] = {name: [] for name in launches}
    # Taking turns gives each the same share of a noisy host.
    for _ in range(REPLAYS):
        for name, launch in launches.items():
            launch()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                launch()
            times[name].append((time.perf_counter() - start) * 1e6 / HOST_CALLS)
    return {name: statistics.median(each) for name, each in times.items()}


def extra_bytes(launch: Launch) -> int:
    """The most memory that a call takes from torch's allocator, its results included."""
    launch()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    launch()
    return torch.cuda.max_memory_allocated() - before


def copy_bytes_per_us() -> float:
    """The roofline: bytes read plus bytes written by an elementwise copy of 2 GiB."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_us([lambda: torch.neg(source, out=target)])


def read_bytes_per_us() -> float:
    """The roofline of a kernel that only reads: the best rate at which a sum reads 2 GiB. A copy is slower."""
    source = torch.randn(2**29, device="cuda")
    times = [device_us([source.sum])]
    for block, warps in [(4096, 4), (8192, 8), (16_384, 8)]:
        sums = source.new_empty(len(source) // block)
        launch = partial(_sum_kernel[(len(sums),)], source, sums, block, num_warps=warps)
        launch()
        check_close("the read of memory", sums, source.view(-1, block).sum(1), 1e-4)
        times.append(device_us([launch]))
    return source.nbytes / min(times)


@triton.jit
def _sum_kernel(source_ptr: tl.tensor, sums_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    tl.store(sums_ptr + program, tl.sum(tl.load(source_ptr + program * BLOCK + tl.arange(0, BLOCK))))
