"""One call of the gated delta rule, as every back end receives it, and what makes it valid."""

from itertools import pairwise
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
    step_rows: Tensor | None = None  # The row of `steps` for each request; by default, request n has row n.
    # In a ragged batch B is 1, and request n has the tokens from `starts[n]` up to `starts[n + 1]`.
    starts: Tensor | None = None
    accepted: Tensor | None = None  # With this, request n reads the slot `token_slots[n, accepted[n] - 1]`.

    @property
    def requests(self) -> int:
        return len(self.q) if self.starts is None else len(self.starts) - 1


class Options(NamedTuple):
    scale: float
    normalise: bool
    # Whether the last token's state goes to the write slot.
    write_back: bool
    first_slot: int = 0  # An index below this is padding.
    slots_name: str = "initial_state_indices"  # What the caller calls `read_slots`.


def check_tokens(checks: TensorChecks, q: Tensor, k: Tensor, v: Tensor, *gate_inputs: Tensor) -> None:
    """`gate_inputs` are a, b, A_log and dt_bias."""
    a, b, a_log, dt_bias = gate_inputs
    checks.require("q", q, "B T H K", HALF_TYPES)
    checks.require("k", k, "B T H K", HALF_TYPES)
    checks.require("v", v, "B T HV V", HALF_TYPES)
    checks.require("a", a, "B T HV", FLOAT_TYPES)
    checks.require("b", b, "B T HV", FLOAT_TYPES)
    checks.require("A_log", a_log, "HV", [torch.float32])
    checks.require("dt_bias", dt_bias, "HV", FLOAT_TYPES)
    _, tokens, key_heads, key_size = q.shape
    if not (tokens and key_heads and 1 <= key_size <= MAX_KEY_SIZE):
        raise ValueError(f"q has shape {list(q.shape)}; expected T >= 1, H >= 1 and K from 1 to {MAX_KEY_SIZE}")
    if v.shape[2] % key_heads:
        raise ValueError(f"v has HV={v.shape[2]} heads; expected a multiple of q's H={key_heads}")


def check_layouts(call: Tensors, options: Options) -> None:
    checks = TensorChecks()
    check_tokens(checks, *call[:7])
    requests = "B" if call.starts is None else _check_ragged(checks, call)
    pool_name, slots = ("state", "B") if call.read_slots is None else ("initial_state", "P")
    checks.require(pool_name, call.pool, f"{slots} HV V K", FLOAT_TYPES)
    checks.allow(options.slots_name, call.read_slots, requests, INDEX_TYPES)
    checks.allow("output_state_indices", call.write_slots, requests, INDEX_TYPES)
    checks.allow("ssm_state_indices", call.token_slots, f"{requests} columns", INDEX_TYPES)
    checks.allow("num_accepted_tokens", call.accepted, requests, INDEX_TYPES)
    checks.allow("intermediate_states_buffer", call.steps, "rows S HV V K", [call.pool.dtype])
    checks.allow("intermediate_state_indices", call.step_rows, requests, INDEX_TYPES)
    checks.require("output", call.output, "B T HV V", FLOAT_TYPES)

    batch, tokens = call.q.shape[:2]
    check_last_stride(pool_name, call.pool)
    check_writable("output", call.output)
    if options.write_back or call.token_slots is not None:
        check_writable(pool_name, call.pool)
    if call.token_slots is not None and call.starts is None and call.token_slots.shape[1] < tokens:
        shape = list(call.token_slots.shape)
        raise ValueError(f"ssm_state_indices has shape {shape}; expected a column for each of T={tokens} tokens")
    if call.steps is not None:
        if (call.step_rows is None and call.steps.shape[0] < batch) or call.steps.shape[1] < tokens:
            raise ValueError(
                f"intermediate_states_buffer has shape {list(call.steps.shape)}; "
                f"expected room for B={batch} requests of T={tokens} tokens in its first two dimensions"
            )
        check_last_stride("intermediate_states_buffer", call.steps)
        check_writable("intermediate_states_buffer", call.steps)


def _check_ragged(checks: TensorChecks, call: Tensors) -> str:
    """Returns the name of the dimension that counts the requests."""
    checks.require("cu_seqlens", call.starts, "offsets", INDEX_TYPES)
    if len(call.q) != 1:
        raise ValueError(f"q has shape {list(call.q.shape)}; with cu_seqlens, expected [1, tokens, H, K]")
    if call.requests < 1:
        raise ValueError(f"cu_seqlens has {call.requests + 1} entries; expected one for each request, and one more")
    checks.sizes["N"] = call.requests
    return "N"


def token_ranges(call: Tensors) -> list[range]:
    """Each request's tokens. Offsets are brought inside the batch, as the kernels do. This reads device memory."""
    if call.starts is None:
        return [range(call.q.shape[1])] * len(call.q)
    return [range(*pair) for pair in pairwise(call.starts.clamp(0, call.q.shape[1]).tolist())]


def slots_to_read(call: Tensors) -> list[int]:
    """Each request's first state. This reads device memory."""
    if call.accepted is None or call.token_slots is None:
        return list(range(call.requests)) if call.read_slots is None else call.read_slots.tolist()
    return [
        -1 if accepted < 1 else len(call.pool) if accepted > len(slots) else slots[accepted - 1]
        for slots, accepted in zip(call.token_slots.tolist(), call.accepted.tolist(), strict=True)
    ]


def check_contents(call: Tensors, options: Options) -> None:
    """Every index names something that exists, and nothing that a request writes is used by another."""
    if call.read_slots is None:
        return
    lengths = [len(tokens) for tokens in token_ranges(call)]
    _check_counts(call, lengths)
    check_indices_below(options.slots_name, call.read_slots, len(call.pool), "slots")
    reads = {n: slot for n, slot in enumerate(slots_to_read(call)) if slot >= options.first_slot and lengths[n]}
    if call.steps is not None and call.step_rows is not None:
        check_indices_below("intermediate_state_indices", call.step_rows, len(call.steps), "rows")
        rows = call.step_rows.tolist()
        check_one_writer("intermediate_state_indices", {n: [rows[n]] for n in reads}, 0, "row")
    name, written = options.slots_name, call.read_slots
    if call.token_slots is not None:
        name, written = "ssm_state_indices", call.token_slots
    elif not options.write_back:
        return
    elif call.write_slots is not None:
        name, written = "output_state_indices", call.write_slots
    check_indices_below(name, written, len(call.pool), "slots")
    slots = (written if written.ndim == 2 else written[:, None]).tolist()
    writers = check_one_writer(name, {n: slots[n][: lengths[n]] for n in reads}, options.first_slot)
    for request, slot in reads.items():
        if writers.get(slot, request) != request:
            raise ValueError(
                f"{name} sends request {writers[slot]} to slot {slot}, which request {request} reads; "
                "expected a slot that no other request uses"
            )


def check_one_writer(name: str, written: dict[int, list[int]], first: int, unit: str = "slot") -> dict[int, int]:
    """`written` has the slots of each request, of which those below `first` are padding. Returns each one's writer."""
    writers: dict[int, int] = {}
    for request, slots in written.items():
        for slot in slots:
            if slot >= first and writers.setdefault(slot, request) != request:
                raise ValueError(
                    f"{name} sends requests {writers[slot]} and {request} to {unit} {slot}; "
                    f"expected one writer a {unit}"
                )
    return writers


def _check_counts(call: Tensors, lengths: list[int]) -> None:
    if call.starts is not None:
        starts, total = call.starts.tolist(), call.q.shape[1]
        if starts[0] != 0 or starts[-1] > total or starts != sorted(starts):
            raise ValueError(f"cu_seqlens is {call.starts}; expected offsets that rise from 0 to at most {total}")
    if call.token_slots is not None:
        columns = call.token_slots.shape[1]
        if max(lengths, default=0) > columns:
            raise ValueError(f"a request has {max(lengths)} tokens; ssm_state_indices has slots for {columns}")
        if call.accepted is not None and (call.accepted > columns).any():
            raise ValueError(f"num_accepted_tokens is {call.accepted}; expected at most {columns} for each request")
