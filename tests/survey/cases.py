"""Two kernels with 32-bit offsets of different reach, and one that is safe."""

import torch
import triton
import triton.language as tl


@triton.jit
def narrow_rows(x, WIDTH: tl.constexpr):
    tl.store(x + tl.program_id(0) * WIDTH + tl.arange(0, 128), 1.0)


@triton.jit
def narrow_wide_rows(x, WIDTH: tl.constexpr):
    tl.store(x + tl.program_id(0) * (2 * WIDTH) + tl.arange(0, 128), 1.0)


@triton.jit
def safe_rows(x, WIDTH: tl.constexpr):
    tl.store(x + tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, 128), 1.0)


@triton.jit
def scatter(x, index):
    tl.store(x + tl.load(index), 1.0)


def three_kernels(rows, width=2**20):
    x = torch.empty(rows, 2 * width, dtype=torch.float16, device="cuda")
    for kernel in (narrow_wide_rows, narrow_rows, safe_rows):
        kernel[(rows,)](x, width)


def safe(rows, width=2**20, power=1):
    # This one is freed after its launch, so it is no part of the peak.
    safe_rows[(rows,)](torch.empty(rows, width, dtype=torch.float16, device="cuda"), width)
    safe_rows[(rows,)](torch.empty(rows**power, width, dtype=torch.float32, device="cuda"), width)


def unknown_index(rows):
    scatter[(1,)](torch.empty(rows, device="cuda"), torch.empty(1, dtype=torch.int32, device="cuda"))


def refuses_small_sizes(rows):
    if rows < 4:
        raise ValueError("too few rows")
    three_kernels(rows)


def launches_nothing(rows):
    torch.empty(rows, device="cuda")


def hangs(rows):
    safe(rows)
    while rows > 100:
        pass


def stops_gradients(rows):
    torch.set_grad_enabled(False)
    safe(rows)


def trains(rows):
    (three_kernels if torch.is_grad_enabled() else safe)(rows)


def namesakes(rows, width=2**20):
    import namesake

    x = torch.empty(rows, 2 * width, dtype=torch.float16, device="cuda")
    narrow_rows[(rows,)](x, width)
    namesake.narrow_rows[(rows,)](x, 2 * width)
