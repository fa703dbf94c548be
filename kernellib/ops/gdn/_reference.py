"""The gated delta rule in plain torch, in fp32."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from kernellib.ops.gdn._arguments import (
    NORM_EPSILON,
    SOFTPLUS_LINEAR_FROM,
    Options,
    Tensors,
    slots_to_read,
    token_ranges,
)


def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each head. The state is [HV, V, K]; returns the new one and the output."""
    state = alpha[:, None, None] * state
    correction = beta[:, None] * (v - (state * k[:, None, :]).sum(-1))
    state = state + correction[:, :, None] * k[:, None, :]
    return state, (state * q[:, None, :]).sum(-1)


def prepare(q: Tensor, k: Tensor, v: Tensor, *gate_inputs: Tensor, normalise: bool) -> list[Tensor]:
    """The arguments of `delta_step` for every request and token. `gate_inputs` are a, b, A_log and dt_bias."""
    a, b, a_log, dt_bias = gate_inputs
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    if normalise:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPSILON) for x in (q, k))
    alpha = torch.exp(-a_log.exp() * softplus(a.float() + dt_bias, threshold=SOFTPLUS_LINEAR_FROM))
    return [q, k, v.float(), alpha, torch.sigmoid(b.float())]


@torch.inference_mode()
def run(call: Tensors, options: Options) -> None:
    inputs = prepare(*call[:7], normalise=options.normalise)
    read_slots, ranges = slots_to_read(call), token_ranges(call)
    write_slots = read_slots if call.write_slots is None else call.write_slots.tolist()
    if call.starts is not None:
        call.output[0, ranges[-1].stop :] = 0.0

    for n, (read_slot, write_slot, tokens) in enumerate(zip(read_slots, write_slots, ranges, strict=True)):
        row = n if call.starts is None else 0
        if not tokens or read_slot < options.first_slot or max(read_slot, write_slot) >= len(call.pool):
            call.output[row, tokens.start : tokens.stop] = 0.0 if read_slot < options.first_slot else torch.nan
            continue
        state = call.pool[read_slot].float()
        for step, token in enumerate(tokens):
            state, output = delta_step(state, *(each[row, token] for each in inputs))
            call.output[row, token] = options.scale * output if _keep(call, options, n, step, state) else torch.nan
        if options.write_back and write_slot >= options.first_slot:
            call.pool[write_slot] = state


def _keep(call: Tensors, options: Options, request: int, step: int, state: Tensor) -> bool:
    """Store the state after a token, if the call asks for it. Returns False if its place is past the end."""
    if call.steps is not None:
        states, first = call.steps[:, step], 0
        index = request if call.step_rows is None else int(call.step_rows[request])
    elif call.token_slots is not None:
        states, first = call.pool, options.first_slot
        index = int(call.token_slots[request, step]) if step < call.token_slots.shape[1] else len(states)
    else:
        return True
    if first <= index < len(states):
        states[index] = state
    return index < len(states)
