"""Deferred decode in Triton, for any head size, and the flush. A program takes a whole head, since it owns the ring."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.card import planned_card
from kernellib.ops._launch.operation import Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.gdn._deferred import arguments
from kernellib.ops.gdn._deferred.arguments import FlushOptions, Options, Stored, Tensors
from kernellib.ops.gdn._triton_kernel import NORM_EPSILON, _load_fp32, _offset, _softplus

ENTRIES = tl.constexpr(arguments.ENTRIES)
BLOCK_ELEMENTS, WARPS = 4096, 4


class Shape(NamedTuple):
    heads: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    first_slot: int


class Head(NamedTuple):
    """Pointers to one head's part of the pool and of the ring."""

    state: tl.tensor
    keys: tl.tensor
    updates: tl.tensor
    decays: tl.tensor
    counts: tl.tensor


@triton.jit
def _find_head(stored: tl.tuple, strides: tl.tuple, slot: tl.tensor, head: tl.tensor) -> Head:
    return Head(
        stored[0] + (slot * strides.pool[0] + head * strides.pool[1]),
        stored[1] + (slot * strides.keys[0] + head * strides.keys[1]),
        stored[2] + (slot * strides.updates[0] + head * strides.updates[1]),
        stored[3] + (slot * strides.decays[0] + head * strides.decays[1]),
        stored[4] + (slot * strides.counts[0] + head * strides.counts[1]),
    )


@triton.jit
def _count_entries(at: Head, accepted_ptr: tl.tensor, strides: tl.tuple, request: tl.tensor) -> tl.tensor:
    """The entries that count. Each number is brought into range, so that no contents can lead outside the ring."""
    certain = tl.minimum(tl.maximum(tl.load(at.counts), 0), ENTRIES)
    last_call = tl.minimum(tl.load(at.counts + 1), ENTRIES)
    if accepted_ptr is not None:
        last_call = tl.minimum(last_call, tl.load(accepted_ptr + request * strides.accepted[0]))
    return tl.minimum(certain + tl.maximum(last_call, 0).to(tl.int32), ENTRIES)


@triton.jit
def replay(
    at: Head, strides: tl.tuple, rows: tl.tensor, count: tl.tensor, is_stored: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Return these rows of the present state, and put them in the pool if `is_stored`."""
    columns = tl.arange(0, SHAPE.block_columns)
    in_rows, in_columns = rows < SHAPE.rows, columns < SHAPE.columns
    tile_ptr, in_tile = at.state + rows[:, None] * strides.pool[2] + columns[None, :], in_rows[:, None] & in_columns
    state = _load_fp32(tile_ptr, in_tile)
    for step in range(count):
        entry = tl.cast(step, tl.int64)
        key = _load_fp32(at.keys + entry * strides.keys[2] + columns, in_columns)
        update = _load_fp32(at.updates + entry * strides.updates[2] + rows, in_rows)
        state = tl.load(at.decays + entry) * state + update[:, None] * key[None, :]
    tl.store(tile_ptr, state, in_tile & is_stored)
    return state


@triton.jit(do_not_specialize=["n_slots"])
def flush_kernel(
    slots_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    strides: tl.tuple,
    n_slots: tl.tensor,
    SHAPE: tl.constexpr,
    DISCARD: tl.constexpr,
) -> None:
    request, head = (tl.program_id(0) // SHAPE.heads).to(tl.int64), (tl.program_id(0) % SHAPE.heads).to(tl.int64)
    slot = tl.load(slots_ptr + request * strides.slots[0]).to(tl.int64)
    if (slot >= SHAPE.first_slot) & (slot < n_slots):
        at = _find_head((pool_ptr, keys_ptr, updates_ptr, decays_ptr, counts_ptr), strides, slot, head)
        if not DISCARD:
            count = _count_entries(at, accepted_ptr, strides, request)
            for first in range(0, tl.where(count > 0, SHAPE.rows, 0), SHAPE.block_rows):
                replay(at, strides, (first + tl.arange(0, SHAPE.block_rows)).to(tl.int64), count, count > 0, SHAPE)
            # Every warp must have read the counts before one of them clears them.
            tl.debug_barrier()
        tl.store(at.counts + tl.arange(0, 2), 0)


@triton.jit(do_not_specialize=["n_slots", "n_tokens"])
def deferred_kernel(
    slots_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    output_ptr: tl.tensor,
    strides: tl.tuple,
    n_slots: tl.tensor,
    n_tokens: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    request, head = (tl.program_id(0) // SHAPE.heads).to(tl.int64), (tl.program_id(0) % SHAPE.heads).to(tl.int64)
    slot = tl.load(slots_ptr + request * strides.slots[0]).to(tl.int64)
    columns = tl.arange(0, SHAPE.block_columns).to(tl.int64)
    in_columns = columns < SHAPE.columns
    if (slot >= SHAPE.first_slot) & (slot < n_slots):
        at = _find_head((pool_ptr, keys_ptr, updates_ptr, decays_ptr, counts_ptr), strides, slot, head)
        count = _count_entries(at, accepted_ptr, strides, request)
        is_full = count + n_tokens > ENTRIES
        first_entry = tl.where(is_full, 0, count).to(tl.int64)
        decay_rate = tl.exp(tl.load(a_log_ptr + head * strides.A_log[0]))
        dt_bias = tl.load(dt_bias_ptr + head * strides.dt_bias[0]).to(tl.float32)
        for first in range(0, SHAPE.rows, SHAPE.block_rows):
            rows = (first + tl.arange(0, SHAPE.block_rows)).to(tl.int64)
            state = replay(at, strides, rows, count, is_full, SHAPE)
            # After a flush the new entries replace old ones, which every warp must have read by then.
            tl.debug_barrier()
            is_last = first + SHAPE.block_rows >= SHAPE.rows
            for step in range(n_tokens):
                token = tl.cast(step, tl.int64)
                q_at, k_at = (
                    _offset(strides.q, request, token, head // GROUP),
                    _offset(strides.k, request, token, head // GROUP),
                )
                q = _load_fp32(q_ptr + q_at + columns * strides.q[3], in_columns)
                k = _load_fp32(k_ptr + k_at + columns * strides.k[3], in_columns)
                v = _load_fp32(
                    v_ptr + _offset(strides.v, request, token, head) + rows * strides.v[3], rows < SHAPE.rows
                )
                a = tl.load(a_ptr + _offset(strides.a, request, token, head)).to(tl.float32)
                b = tl.load(b_ptr + _offset(strides.b, request, token, head)).to(tl.float32)
                norm = 1.0
                if NORMALISE:
                    q *= tl.rsqrt(tl.sum(q * q) + NORM_EPSILON)
                    norm = tl.rsqrt(tl.sum(k * k) + NORM_EPSILON)
                alpha = tl.exp(-decay_rate * _softplus(a + dt_bias))
                state *= alpha
                update = norm * tl.sigmoid(b) * (v - norm * tl.sum(state * k[None, :], 1))
                state += update[:, None] * k[None, :]
                output_rows = _offset(strides.output, request, token, head) + rows * strides.output[3]
                tl.store(output_ptr + output_rows, scale * tl.sum(state * q[None, :], 1), rows < SHAPE.rows)
                entry = first_entry + token
                tl.store(at.updates + entry * strides.updates[2] + rows, update, rows < SHAPE.rows)
                # All the rows need the old keys and decays, so only the last tile stores the new ones.
                tl.store(at.keys + entry * strides.keys[2] + columns, k, in_columns & is_last)
                tl.store(at.decays + entry, alpha, is_last)
        tl.store(at.counts, first_entry.to(tl.int32))
        tl.store(at.counts + 1, n_tokens)
    else:
        for first in range(0, SHAPE.rows, SHAPE.block_rows):
            rows = (first + tl.arange(0, SHAPE.block_rows)).to(tl.int64)
            for step in range(n_tokens):
                output_rows = _offset(strides.output, request, tl.cast(step, tl.int64), head) + rows * strides.output[3]
                tl.store(
                    output_ptr + output_rows, tl.where(slot < SHAPE.first_slot, 0.0, float("nan")), rows < SHAPE.rows
                )


def _bind(kernel: Any, call: Stored | Tensors, first_slot: int, **fixed: object) -> Plan:
    n_slots, heads, rows, columns = call.pool.shape
    block_columns = triton.next_power_of_2(columns)
    # With no GPU to plan for, the tile is a whole head, since each pass of a loop costs the interpreter time.
    block_rows = triton.next_power_of_2(
        min(rows, BLOCK_ELEMENTS // block_columns) if planned_card(call.pool.device) else rows
    )
    check_grid("initial_state_indices", len(call.slots) * heads)
    return bind(
        kernel,
        call.pool.device,
        (len(call.slots) * heads,),
        strides=type(call)(*((0,) if tensor is None else tensor.stride() for tensor in call)),  # type: ignore[arg-type]
        n_slots=n_slots,
        SHAPE=Shape(heads, rows, columns, block_rows, block_columns, first_slot),
        num_warps=WARPS,
        num_stages=1,
        **fixed,
    )


def plan_flush(call: Stored, options: FlushOptions) -> Plan:
    return _bind(flush_kernel, call, options.first_slot, DISCARD=options.discard)


def plan_decode(call: Tensors, options: Options) -> Plan:
    sizes = {"n_tokens": call.q.shape[1], "GROUP": call.v.shape[2] // call.q.shape[2]}
    return _bind(deferred_kernel, call, options.first_slot, scale=options.scale, NORMALISE=options.normalise, **sizes)
