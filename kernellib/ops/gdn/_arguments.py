"""One call of the gated delta rule, as every back end receives it, and what makes it valid."""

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

STATE_TYPES = (torch.float32, torch.bfloat16)
# A row of the state stays in one warp's registers.
MAX_KEY_SIZE = 1024
NORM_EPSILON = 1e-6
SOFTPLUS_LINEAR_FROM = 20.0


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    pool: Tensor
    read_slots: Tensor | None  # None in direct mode, where request n has slot n.
    write_slots: Tensor | None
    token_slots: Tensor | None
    steps: Tensor | None
    output: Tensor


class Options(NamedTuple):
    scale: float
    normalise: bool
    # Whether the last token's state goes to the write slot.
    write_back: bool


def check_layouts(call: Tensors, options: Options) -> None:
    checks = TensorChecks()
    checks.require("q", call.q, "B T H K", HALF_TYPES)
    checks.require("k", call.k, "B T H K", HALF_TYPES)
    checks.require("v", call.v, "B T HV V", HALF_TYPES)
    checks.require("a", call.a, "B T HV", FLOAT_TYPES)
    checks.require("b", call.b, "B T HV", FLOAT_TYPES)
    checks.require("A_log", call.A_log, "HV", [torch.float32])
    checks.require("dt_bias", call.dt_bias, "HV", FLOAT_TYPES)
    pool_name, slots = ("state", "B") if call.read_slots is None else ("initial_state", "P")
    checks.require(pool_name, call.pool, f"{slots} HV V K", STATE_TYPES)
    checks.allow("initial_state_indices", call.read_slots, "B", INDEX_TYPES)
    checks.allow("output_state_indices", call.write_slots, "B", INDEX_TYPES)
    checks.allow("ssm_state_indices", call.token_slots, "B T", INDEX_TYPES)
    checks.allow("intermediate_states_buffer", call.steps, "N S HV V K", [call.pool.dtype])
    checks.require("output", call.output, "B T HV V", FLOAT_TYPES)

    batch, tokens, key_heads, key_size = call.q.shape
    heads = call.v.shape[2]
    if not (tokens and key_heads and 1 <= key_size <= MAX_KEY_SIZE):
        raise ValueError(f"q has shape {list(call.q.shape)}; expected T >= 1, H >= 1 and K from 1 to {MAX_KEY_SIZE}")
    if heads % key_heads:
        raise ValueError(f"v has HV={heads} heads; expected a multiple of q's H={key_heads}")
    check_last_stride(pool_name, call.pool)
    check_writable("output", call.output)
    if options.write_back or call.token_slots is not None:
        check_writable(pool_name, call.pool)
    if call.steps is not None:
        if call.steps.shape[0] < batch or call.steps.shape[1] < tokens:
            raise ValueError(
                f"intermediate_states_buffer has shape {list(call.steps.shape)}; "
                f"expected room for B={batch} requests of T={tokens} tokens in its first two dimensions"
            )
        check_last_stride("intermediate_states_buffer", call.steps)
        check_writable("intermediate_states_buffer", call.steps)


def check_slots(call: Tensors, options: Options) -> None:
    """Every slot exists, and none that a request writes is used by another."""
    if call.read_slots is None:
        return
    name, written = "initial_state_indices", call.read_slots
    check_indices_below(name, written, len(call.pool), "slots")
    if call.token_slots is not None:
        name, written = "ssm_state_indices", call.token_slots
    elif not options.write_back:
        return
    elif call.write_slots is not None:
        name, written = "output_state_indices", call.write_slots
    check_indices_below(name, written, len(call.pool), "slots")

    reads = call.read_slots.tolist()
    writers: dict[int, int] = {}
    for request, slots in enumerate((written if written.ndim == 2 else written[:, None]).tolist()):
        for slot in slots:
            if min(slot, reads[request]) >= 0 and writers.setdefault(slot, request) != request:
                raise ValueError(
                    f"{name} sends requests {writers[slot]} and {request} to slot {slot}; expected one writer a slot"
                )
    for request, slot in enumerate(reads):
        if writers.get(slot, request) != request:
            raise ValueError(
                f"{name} sends request {writers[slot]} to slot {slot}, which request {request} reads; "
                "expected a slot that no other request uses"
            )
