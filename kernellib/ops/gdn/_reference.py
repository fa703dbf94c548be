"""The gated delta rule in plain torch, in fp32."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from kernellib.ops.gdn._arguments import NORM_EPSILON, SOFTPLUS_LINEAR_FROM, Options, Tensors


def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each head. The state is [HV, V, K]; returns the new one and the output."""
    state = alpha[:, None, None] * state
    correction = beta[:, None] * (v - (state * k[:, None, :]).sum(-1))
    state = state + correction[:, :, None] * k[:, None, :]
    return state, (state * q[:, None, :]).sum(-1)


@torch.inference_mode()
def run(call: Tensors, options: Options) -> None:
    batch, tokens, heads, _ = call.v.shape
    q, k = (x.float().repeat_interleave(heads // x.shape[2], dim=2) for x in (call.q, call.k))
    if options.normalise:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPSILON) for x in (q, k))
    alpha = torch.exp(-call.A_log.exp() * softplus(call.a.float() + call.dt_bias, threshold=SOFTPLUS_LINEAR_FROM))
    beta = torch.sigmoid(call.b.float())
    read_slots = list(range(batch)) if call.read_slots is None else call.read_slots.tolist()
    write_slots = read_slots if call.write_slots is None else call.write_slots.tolist()

    for n, (read_slot, write_slot) in enumerate(zip(read_slots, write_slots, strict=True)):
        if read_slot < 0 or max(read_slot, write_slot) >= len(call.pool):
            call.output[n] = 0.0 if read_slot < 0 else torch.nan
            continue
        state = call.pool[read_slot].float()
        for t in range(tokens):
            state, output = delta_step(state, q[n, t], k[n, t], call.v[n, t].float(), alpha[n, t], beta[n, t])
            call.output[n, t] = options.scale * output
            if call.steps is not None:
                call.steps[n, t] = state
            token_slot = -1 if call.token_slots is None else int(call.token_slots[n, t])
            if token_slot >= len(call.pool):
                call.output[n, t] = torch.nan
            elif token_slot >= 0:
                call.pool[token_slot] = state
        if options.write_back and write_slot >= 0:
            call.pool[write_slot] = state
