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
    step_rows: tuple[int, ...]
    starts: tuple[int, ...]
    accepted: tuple[int, ...]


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


@triton.jit
def _slot_in_column(slots_ptr: tl.tensor, stride: tl.tensor, column: tl.tensor, n_columns: tl.tensor) -> tl.tensor:
    """A column before the table gives padding, and one after it gives a slot that no pool has."""
    slot = tl.load(slots_ptr + column * stride, (column >= 0) & (column < n_columns), other=-1).to(tl.int64)
    return tl.where(column < n_columns, slot, 2**62)


@triton.jit(do_not_specialize=["n_slots", "n_tokens", "n_columns", "n_step_rows"])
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
    step_rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    strides: tl.tuple,
    n_slots: tl.tensor,
    n_tokens: tl.tensor,
    n_columns: tl.tensor,
    n_step_rows: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    V: tl.constexpr,
    K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    WRITE_BACK: tl.constexpr,
    FIRST_SLOT: tl.constexpr,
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

    # In a ragged batch, all the requests' tokens follow each other in batch row 0.
    batch_row, start, end = request, 0, n_tokens
    if starts_ptr is not None:
        batch_row = 0
        start = tl.minimum(tl.maximum(tl.load(starts_ptr + request * strides.starts[0]), 0), n_tokens)
        end = tl.minimum(tl.maximum(tl.load(starts_ptr + (request + 1) * strides.starts[0]), 0), n_tokens)
    if token_slots_ptr is not None:
        token_slots_ptr += request * strides.token_slots[0]

    # With 540,672 elements in a slot, an int32 offset wraps in slot 3,971. So widen the slot before multiplying it.
    read_slot = request
    if accepted_ptr is not None:
        accepted = tl.load(accepted_ptr + request * strides.accepted[0]).to(tl.int64)
        read_slot = _slot_in_column(token_slots_ptr, strides.token_slots[1], accepted - 1, n_columns)
    elif read_slots_ptr is not None:
        read_slot = tl.load(read_slots_ptr + request * strides.read_slots[0]).to(INDEX)
    write_slot = read_slot
    if write_slots_ptr is not None:
        write_slot = tl.load(write_slots_ptr + request * strides.write_slots[0]).to(INDEX)
    live = (read_slot >= FIRST_SLOT) & (read_slot < n_slots) & (write_slot < n_slots) & (start < end)
    in_tile = live & in_rows[:, None] & in_columns[None, :]
    tile = head * strides.pool[1] + rows[:, None] * strides.pool[2] + columns[None, :]
    state_offsets = read_slot * strides.pool[0] + tile
    state = tl.load(pool_ptr + state_offsets, in_tile, other=0.0).to(tl.float32)

    decay_rate = tl.exp(tl.load(a_log_ptr + head * strides.A_log[0]))
    dt_bias = tl.load(dt_bias_ptr + head * strides.dt_bias[0]).to(tl.float32)
    for step in range(end - start):
        token = tl.cast(start + step, INDEX)
        key_head = head // GROUP
        q = _load_fp32(q_ptr + _offset(strides.q, batch_row, token, key_head) + columns * strides.q[3], in_columns)
        k = _load_fp32(k_ptr + _offset(strides.k, batch_row, token, key_head) + columns * strides.k[3], in_columns)
        v = _load_fp32(v_ptr + _offset(strides.v, batch_row, token, head) + rows * strides.v[3], in_rows)
        a = tl.load(a_ptr + _offset(strides.a, batch_row, token, head)).to(tl.float32)
        b = tl.load(b_ptr + _offset(strides.b, batch_row, token, head)).to(tl.float32)
        if NORMALISE:
            q *= tl.rsqrt(tl.sum(q * q) + NORM_EPSILON)
            k *= tl.rsqrt(tl.sum(k * k) + NORM_EPSILON)

        state *= tl.exp(-decay_rate * _softplus(a + dt_bias))
        correction = tl.sigmoid(b) * (v - tl.sum(state * k[None, :], 1))
        state += correction[:, None] * k[None, :]
        output = scale * tl.sum(state * q[None, :], 1)

        if steps_ptr is not None:
            row = request
            if step_rows_ptr is not None:
                row = tl.load(step_rows_ptr + request * strides.step_rows[0]).to(INDEX)
            step_rows = _offset(strides.steps, row, token, head) + rows * strides.steps[3]
            is_row = (row >= 0) & (row < n_step_rows)
            tl.store(steps_ptr + step_rows[:, None] + columns[None, :], state, in_tile & is_row)
            output = tl.where(row < n_step_rows, output, float("nan"))
        if token_slots_ptr is not None:
            slot = _slot_in_column(token_slots_ptr, strides.token_slots[1], tl.cast(step, INDEX), n_columns)
            is_slot = (slot >= FIRST_SLOT) & (slot < n_slots)
            tl.store(pool_ptr + (slot * strides.pool[0] + tile), state, in_tile & is_slot)
            output = tl.where(slot < n_slots, output, float("nan"))
        output = tl.where(live, output, tl.where(read_slot < FIRST_SLOT, 0.0, float("nan")))
        output_rows = _offset(strides.output, batch_row, token, head) + rows * strides.output[3]
        tl.store(output_ptr + output_rows, output, in_rows)

    if WRITE_BACK:
        tl.store(pool_ptr + (write_slot * strides.pool[0] + tile), state, in_tile & (write_slot >= FIRST_SLOT))
    if starts_ptr is not None:
        # The tokens after the last request's pad the batch, and that request's programs give them their zeros.
        for spare in range(tl.where(program < tl.num_programs(0) - HEADS * TILES, n_tokens, end), n_tokens):
            spare_rows = _offset(strides.output, 0, tl.cast(spare, INDEX), head) + rows * strides.output[3]
            tl.store(output_ptr + spare_rows, 0.0, in_rows)


def plan(call: Tensors, options: Options, index_bits: int = 64) -> Plan:
    _, n_tokens, heads, value_size = call.v.shape
    key_heads, key_size = call.q.shape[2:]
    block_k = triton.next_power_of_2(key_size)
    # With no GPU to plan for, a program takes a whole head, since each program costs the interpreter time.
    block_v = triton.next_power_of_2(TILE_ELEMENTS // block_k if planned_card(call.q.device) else value_size)
    programs = call.requests * heads * triton.cdiv(value_size, block_v)
    check_grid("v", programs)
    return bind(
        gdn_decode_kernel,
        call.q.device,
        (programs,),
        strides=Strides(*((0,) if tensor is None else tensor.stride() for tensor in call)),
        n_slots=len(call.pool),
        n_tokens=n_tokens,
        n_columns=0 if call.token_slots is None else call.token_slots.shape[1],
        n_step_rows=0 if call.steps is None else len(call.steps),
        scale=options.scale,
        HEADS=heads,
        GROUP=heads // key_heads,
        V=value_size,
        K=key_size,
        BLOCK_V=block_v,
        BLOCK_K=block_k,
        NORMALISE=options.normalise,
        FIRST_SLOT=options.first_slot,
        WRITE_BACK=options.write_back,
        INDEX=tl.int64 if index_bits == 64 else tl.int32,
        num_warps=1,
        num_stages=1,
    )
