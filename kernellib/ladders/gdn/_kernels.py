"""The Triton rungs of GDN's ladder. They take one token, contiguous tensors and valid slots."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernellib.ops.gdn._triton_kernel import NORM_EPSILON, _softplus

HEAD_SIZE = tl.constexpr(128)


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    pool: Tensor
    slots: Tensor
    output: Tensor


@triton.jit
def prepare(call: tl.tuple, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """The pointers to this program's rows of the state, their offsets in v and the output, and the token's values."""
    request, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, HEAD_SIZE)
    slot = tl.load(call.slots + request).to(tl.int64)
    tile = call.pool + ((slot * HEADS + head) * HEAD_SIZE + rows[:, None]) * HEAD_SIZE + columns[None, :]
    request_head = request * HEADS + head
    q = tl.load(call.q + request_head // GROUP * HEAD_SIZE + columns).to(tl.float32)
    k = tl.load(call.k + request_head // GROUP * HEAD_SIZE + columns).to(tl.float32)
    a, b = tl.load(call.a + request_head).to(tl.float32), tl.load(call.b + request_head).to(tl.float32)
    alpha = tl.exp(-tl.exp(tl.load(call.A_log + head)) * _softplus(a + tl.load(call.dt_bias + head)))
    q *= tl.rsqrt((tl.sum(q * q) + NORM_EPSILON) * HEAD_SIZE)
    k *= tl.rsqrt(tl.sum(k * k) + NORM_EPSILON)
    return tile, request_head * HEAD_SIZE + rows, q[None, :], k[None, :], alpha, tl.sigmoid(b)


@triton.jit
def stepwise_kernel(
    call: tl.tuple, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr
) -> None:
    tile, rows, q, k, alpha, beta = prepare(call, HEADS, GROUP, ROWS)
    state = tl.load(tile)
    if STEP == "decay":
        state *= alpha
        tl.store(tile, state)
    if STEP == "correct":
        correction = beta * (tl.load(call.v + rows) - tl.sum(state * k, 1))
        state += correction[:, None] * k
        tl.store(tile, state)
    if STEP == "read out":
        tl.store(call.output + rows, tl.sum(state * q, 1))


@triton.jit
def fused_kernel(call: tl.tuple, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr) -> None:
    tile, rows, q, k, alpha, beta = prepare(call, HEADS, GROUP, ROWS)
    state = tl.load(tile)
    state *= alpha
    correction = beta * (tl.load(call.v + rows) - tl.sum(state * k, 1))
    state += correction[:, None] * k
    tl.store(tile, state)
    tl.store(call.output + rows, tl.sum(state * q, 1))


def launch_stepwise(call: Call) -> list[Tensor]:
    batch, _, heads, size = call.v.shape
    rows, warps = size, 4
    for step in ("decay", "correct", "read out"):
        stepwise_kernel[size // rows, heads, batch](call, heads, heads // call.k.shape[2], rows, step, num_warps=warps)
    return [call.output, call.pool]


def launch_fused(call: Call) -> list[Tensor]:
    batch, _, heads, size = call.v.shape
    rows, warps = size, 4
    fused_kernel[size // rows, heads, batch](call, heads, heads // call.k.shape[2], rows, num_warps=warps)
    return [call.output, call.pool]


def launch_small_tiles(call: Call) -> list[Tensor]:
    batch, _, heads, size = call.v.shape
    rows, warps = 8, 1
    fused_kernel[size // rows, heads, batch](call, heads, heads // call.k.shape[2], rows, num_warps=warps)
    return [call.output, call.pool]
