"""Deferred decode in plain torch, in fp32."""

import torch
from torch import Tensor

from kernellib.ops.gdn._arguments import NORM_EPSILON
from kernellib.ops.gdn._deferred.arguments import ENTRIES, FlushOptions, Options, Stored, Tensors
from kernellib.ops.gdn._reference import delta_step, prepare


def replay(call: Stored | Tensors, request: int, slot: int, head: int) -> tuple[Tensor, int]:
    """One head's present state, and the number of the ring's entries that went into it."""
    certain, last_call = call.counts[slot, head].clamp(0, ENTRIES).tolist()
    if call.accepted is not None:
        last_call = min(last_call, max(int(call.accepted[request]), 0))
    state, count = call.pool[slot, head].float(), min(certain + last_call, ENTRIES)
    for entry in range(count):
        at = (slot, head, entry)
        state = call.decays[at] * state + torch.outer(call.updates[at].float(), call.keys[at].float())
    return state, count


@torch.inference_mode()
def flush(call: Stored, options: FlushOptions) -> None:
    for request, slot in enumerate(call.slots.tolist()):
        if options.first_slot <= slot < len(call.pool):
            for head in range(0 if options.discard else call.pool.shape[1]):
                call.pool[slot, head] = replay(call, request, slot, head)[0]
            call.counts[slot] = 0


@torch.inference_mode()
def decode(call: Tensors, options: Options) -> None:
    _, tokens, heads, _ = call.v.shape
    q, k, v, alpha, beta = prepare(*call[7:14], normalise=options.normalise)
    # The ring keeps a key as it came, which is exact, and so the key's length goes into the update.
    raw_k = call.k.repeat_interleave(heads // call.k.shape[2], dim=2)
    norms = torch.rsqrt(raw_k.float().square().sum(-1) + NORM_EPSILON) if options.normalise else torch.ones_like(alpha)
    for n, slot in enumerate(call.slots.tolist()):
        if not options.first_slot <= slot < len(call.pool):
            call.output[n] = 0.0 if slot < options.first_slot else torch.nan
            continue
        for head in range(heads):
            state, count = replay(call, n, slot, head)
            if count + tokens > ENTRIES:
                call.pool[slot, head], count = state, 0
            call.counts[slot, head, 0], call.counts[slot, head, 1] = count, tokens
            for t in range(tokens):
                at, entry = (n, t, head), (slot, head, count + t)
                call.keys[entry], call.decays[entry] = raw_k[at], alpha[at]
                call.updates[entry] = norms[at] * beta[at] * (v[at] - alpha[at] * (state @ k[at]))
                states, outputs = delta_step(state[None], *(each[at][None] for each in (q, k, v, alpha, beta)))
                state, call.output[at] = states[0], options.scale * outputs[0]
