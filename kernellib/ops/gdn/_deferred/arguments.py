"""The ring of updates, the calls that use it, and what makes them valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import (
    FLOAT_TYPES,
    HALF_TYPES,
    INDEX_TYPES,
    TensorChecks,
    check_indices_below,
    check_last_stride,
    check_writable,
)
from kernellib.ops.gdn._arguments import MAX_KEY_SIZE, check_one_writer, check_tokens

# A longer ring writes the state less often, but each step reads more of it. At 128 x 128 the two balance near 16.
ENTRIES = 16
MAX_TOKENS = 8
# An update can exceed the state that it changes, so it needs the range of fp32.
STATE_TYPES = (torch.float32, torch.bfloat16)


class UpdateRing(NamedTuple):
    """For each slot and head of a pool, the tokens that its stored state still lacks.

    Entry j stands for `S = decays[j] * S + outer(updates[j], keys[j])`. Every tensor starts with the slot, so a
    request moves to another slot by copying its row of the pool and of each of these.
    """

    keys: Tensor  # [P, HV, 16, K], in k's dtype.
    updates: Tensor  # [P, HV, 16, V], in the pool's dtype.
    decays: Tensor  # [P, HV, 16], fp32.
    counts: Tensor  # [P, HV, 2], int32: the entries that are certain, and after them those of the last call.

    @classmethod
    def for_pool(cls, pool: Tensor, key_dtype: torch.dtype = torch.bfloat16) -> "UpdateRing":
        """An empty ring for a pool [P, HV, V, K]. `key_dtype` is that of the calls' k."""
        TensorChecks().require("pool", pool, "P HV V K", STATE_TYPES)
        if key_dtype not in HALF_TYPES:
            raise ValueError(f"key_dtype is {key_dtype}; expected torch.bfloat16 or torch.float16")
        slots, heads, value_size, key_size = pool.shape
        return cls(
            pool.new_zeros(slots, heads, ENTRIES, key_size, dtype=key_dtype),
            pool.new_zeros(slots, heads, ENTRIES, value_size),
            pool.new_zeros(slots, heads, ENTRIES, dtype=torch.float32),
            pool.new_zeros(slots, heads, 2, dtype=torch.int32),
        )


class Stored(NamedTuple):
    """What a flush takes, and what a decode takes first."""

    slots: Tensor
    accepted: Tensor | None
    pool: Tensor
    keys: Tensor
    updates: Tensor
    decays: Tensor
    counts: Tensor


class Tensors(NamedTuple):
    slots: Tensor
    accepted: Tensor | None
    pool: Tensor
    keys: Tensor
    updates: Tensor
    decays: Tensor
    counts: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    output: Tensor


class Options(NamedTuple):
    first_slot: int  # An index below this is padding.
    scale: float
    normalise: bool


class FlushOptions(NamedTuple):
    first_slot: int
    discard: bool


def check_ring(ring: object) -> None:
    if not isinstance(ring, UpdateRing):
        raise ValueError(f"ring is a {type(ring).__name__}; expected an UpdateRing, as from UpdateRing.for_pool(pool)")


def check_stored(call: Stored | Tensors, checks: TensorChecks) -> None:
    checks.sizes |= {"entries": ENTRIES, "counts": 2}
    checks.require("initial_state", call.pool, "P HV V K", STATE_TYPES)
    checks.require("initial_state_indices", call.slots, "B", INDEX_TYPES)
    checks.allow("num_accepted_tokens", call.accepted, "B", INDEX_TYPES)
    checks.require("ring.keys", call.keys, "P HV entries K", HALF_TYPES)
    checks.require("ring.updates", call.updates, "P HV entries V", [call.pool.dtype])
    checks.require("ring.decays", call.decays, "P HV entries", [torch.float32])
    checks.require("ring.counts", call.counts, "P HV counts", [torch.int32])
    if not 1 <= call.pool.shape[3] <= MAX_KEY_SIZE:
        raise ValueError(f"initial_state has shape {list(call.pool.shape)}; expected K from 1 to {MAX_KEY_SIZE}")
    names = ("initial_state", *(f"ring.{field}" for field in UpdateRing._fields))
    for name, tensor in zip(names, call[2:7], strict=True):
        check_last_stride(name, tensor)
        check_writable(name, tensor)


def check_layouts(call: Tensors) -> None:
    checks = TensorChecks()
    check_tokens(checks, *call[7:14])
    check_stored(call, checks)
    checks.require("output", call.output, "B T HV V", FLOAT_TYPES)
    check_writable("output", call.output)
    if call.q.shape[1] > MAX_TOKENS:
        raise ValueError(f"q has T={call.q.shape[1]} tokens a request; expected at most {MAX_TOKENS}")
    if call.keys.dtype != call.k.dtype:
        raise ValueError(f"k has dtype {call.k.dtype}; expected {call.keys.dtype}, which is the ring's key_dtype")


def check_contents(call: Stored | Tensors, options: Options | FlushOptions) -> None:
    check_indices_below("initial_state_indices", call.slots, len(call.pool), "slots")
    slots = {request: [slot] for request, slot in enumerate(call.slots.tolist())}
    check_one_writer("initial_state_indices", slots, options.first_slot)
    if call.accepted is None:
        return
    if len(negative := ((call.accepted < 0) & (call.slots >= options.first_slot)).nonzero()):
        request = int(negative[0])
        raise ValueError(f"num_accepted_tokens[{request}] is {int(call.accepted[request])}; expected 0 or more")
