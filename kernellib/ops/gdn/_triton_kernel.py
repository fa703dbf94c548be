"""The gated delta rule in Triton. A program keeps some rows of one head's state in registers for all the tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.card import planned_card
from kernellib.ops._launch.operation import Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.gdn import _arguments
from kernellib.ops.gdn._arguments import Options, Tensors

NORM_EPSILON = tl.constexpr(_arguments.NORM_EPSILON)
SOFTPLUS_LINEAR_FROM = tl.constexpr(_arguments.SOFTPLUS_LINEAR_FROM)
# One warp holds a tile, so each of its 32 threads keeps 32 of these elements in registers.
TILE_ELEMENTS = 1024


class Strides(NamedTuple):
    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    a: tuple[int, ...]
    b: tuple[int, ...]
    A_log: tuple[int, ...]
    dt_bias: tuple[int, ...]
    pool: tuple[int, ...]
    read_slots: tuple[int, ...]
    write_slots: tuple[int, ...]
    token_slots: tuple[int, ...]
    steps: tuple[int, ...]
    output: tuple[int, ...]


@triton.jit
def _offset(strides: tl.tuple, request: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return request * strides[0] + token * strides[1] + head * strides[2]


@triton.jit
def _load_fp32(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # Adding 1 to a small e would lose its digits. Below 0.01, three terms of the series have a relative error of 3e-7.
    e = tl.exp(x)
    return tl.where(x > SOFTPLUS_LINEAR_FROM, x, tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e)))


@triton.jit(do_not_specialize=["n_slots", "n_tokens"])
def gdn_decode_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    read_slots_ptr: tl.tensor,
    write_slots_ptr: tl.tensor,
    token_slots_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    output_ptr: tl.tensor,
    strides: tl.tuple,
    n_slots: tl.tensor,
    n_tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    V: tl.constexpr,
    K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    WRITE_BACK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    request = (program // (HEADS * TILES)).to(INDEX)
    head = (program // TILES % HEADS).to(INDEX)
    rows = (program % TILES * BLOCK_V + tl.arange(0, BLOCK_V)).to(INDEX)
    columns = tl.arange(0, BLOCK_K).to(INDEX)
    in_rows = rows < V
    in_columns = columns < K

    # With 540,672 elements in a slot, an int32 offset wraps in slot 3,971. So widen the slot before multiplying it.
    read_slot = request
    if read_slots_ptr is not None:
        read_slot = tl.load(read_slots_ptr + request * strides.read_slots[0]).to(INDEX)
    write_slot = read_slot
    if write_slots_ptr is not None:
        write_slot = tl.load(write_slots_ptr + request * strides.write_slots[0]).to(INDEX)
    live = (read_slot >= 0) & (read_slot < n_slots) & (write_slot < n_slots)
    in_tile = live & in_rows[:, None] & in_columns[None, :]
    tile = head * strides.pool[1] + rows[:, None] * strides.pool[2] + columns[None, :]
    state_offsets = read_slot * strides.pool[0] + tile
    state = tl.load(pool_ptr + state_offsets, in_tile, other=0.0).to(tl.float32)

    decay_rate = tl.exp(tl.load(a_log_ptr + head * strides.A_log[0]))
    dt_bias = tl.load(dt_bias_ptr + head * strides.dt_bias[0]).to(tl.float32)
    for step in range(n_tokens):
        token = tl.cast(step, INDEX)
        q = _load_fp32(q_ptr + _offset(strides.q, request, token, head // GROUP) + columns * strides.q[3], in_columns)
        k = _load_fp32(k_ptr + _offset(strides.k, request, token, head // GROUP) + columns * strides.k[3], in_columns)
        v = _load_fp32(v_ptr + _offset(strides.v, request, token, head) + rows * strides.v[3], in_rows)
        a = tl.load(a_ptr + _offset(strides.a, request, token, head)).to(tl.float32)
        b = tl.load(b_ptr + _offset(strides.b, request, token, head)).to(tl.float32)
        if NORMALISE:
            q *= tl.rsqrt(tl.sum(q * q) + NORM_EPSILON)
            k *= tl.rsqrt(tl.sum(k * k) + NORM_EPSILON)

        state *= tl.exp(-decay_rate * _softplus(a + dt_bias))
        correction = tl.sigmoid(b) * (v - tl.sum(state * k[None, :], 1))
        state += correction[:, None] * k[None, :]
        output = scale * tl.sum(state * q[None, :], 1)

        if steps_ptr is not None:
            step_rows = _offset(strides.steps, request, token, head) + rows * strides.steps[3]
            tl.store(steps_ptr + step_rows[:, None] + columns[None, :], state, in_tile)
        if token_slots_ptr is not None:
            slot = tl.load(token_slots_ptr + request * strides.token_slots[0] + token * strides.token_slots[1])
            slot = slot.to(INDEX)
            tl.store(pool_ptr + (slot * strides.pool[0] + tile), state, in_tile & (slot >= 0) & (slot < n_slots))
            output = tl.where(slot < n_slots, output, float("nan"))
        output = tl.where(live, output, tl.where(read_slot < 0, 0.0, float("nan")))
        tl.store(output_ptr + _offset(strides.output, request, token, head) + rows * strides.output[3], output, in_rows)

    if WRITE_BACK:
        tl.store(pool_ptr + (write_slot * strides.pool[0] + tile), state, in_tile & (write_slot >= 0))


def plan(call: Tensors, options: Options, index_bits: int = 64) -> Plan:
    batch, n_tokens, heads, value_size = call.v.shape
    key_heads, key_size = call.q.shape[2:]
    block_k = triton.next_power_of_2(key_size)
    # With no GPU to plan for, a program takes a whole head, since each program costs the interpreter time.
    block_v = triton.next_power_of_2(TILE_ELEMENTS // block_k if planned_card(call.q.device) else value_size)
    programs = batch * heads * triton.cdiv(value_size, block_v)
    check_grid("v", programs)
    return bind(
        gdn_decode_kernel,
        call.q.device,
        (programs,),
        strides=Strides(*((0,) if tensor is None else tensor.stride() for tensor in call)),
        n_slots=len(call.pool),
        n_tokens=n_tokens,
        scale=options.scale,
        HEADS=heads,
        GROUP=heads // key_heads,
        V=value_size,
        K=key_size,
        BLOCK_V=block_v,
        BLOCK_K=block_k,
        NORMALISE=options.normalise,
        WRITE_BACK=options.write_back,
        INDEX=tl.int64 if index_bits == 64 else tl.int32,
        num_warps=1,
        num_stages=1,
    )
