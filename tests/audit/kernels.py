"""Small kernels that the auditor's tests launch."""

import torch
import triton
import triton.language as tl


@triton.jit
def look(x):
    """Hands a tensor to the auditor, and touches nothing."""


@triton.jit
def copy(out, x, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if MASKED:
        tl.store(out + offsets, tl.load(x + offsets, offsets < n), offsets < n)
    else:
        tl.store(out + offsets, tl.load(x + offsets))


@triton.jit
def gather_rows(out, table, index, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    slot = tl.load(index + row)
    tl.store(out + row * WIDTH + columns, tl.load(table + slot * WIDTH + columns))


def cloned(x, masked=True):
    out = torch.empty_like(x)
    copy[(triton.cdiv(x.numel(), 128),)](out, x, x.numel(), BLOCK=128, MASKED=masked)
    return out


def gathered(index, slots):
    out = torch.empty(index.numel(), 64, device="cuda")
    gather_rows[(index.numel(),)](out, torch.empty(slots, 64, device="cuda"), index, WIDTH=64)
    return out
