"""The ladder of deferred GDN decode: 16 steps of a batch that is large enough to be bound by memory."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

import kernellib
from kernellib.ladders import gdn as one_step
from kernellib.ladders.gdn._kernels import Call
from kernellib.ladders.ladder import Ladder, Rung, against_reference
from kernellib.ops import gdn
from kernellib.ops.gdn._deferred import cute_ring, triton_kernels
from kernellib.ops.gdn._deferred.arguments import ENTRIES

BATCH = 64


class Inputs(NamedTuple):
    call: Call
    ring: gdn.UpdateRing


def make(device: str, small: bool) -> Inputs:
    call = one_step.make(device, small, 1 if small else BATCH)
    return Inputs(call, gdn.UpdateRing.for_pool(call.pool))


def traffic(inputs: Inputs) -> dict[str, int]:
    call, ring = inputs
    entry = (ring.keys.nbytes + ring.updates.nbytes) // ENTRIES
    return {
        "each request's state, read at every step": ENTRIES * call.pool.nbytes,
        "each request's state, written once": call.pool.nbytes,
        "1 to 16 entries of the ring read, and one written": entry * (sum(range(ENTRIES + 1)) + ENTRIES),
        "q, k, v, the gates' inputs and the output": ENTRIES * sum(each.nbytes for each in (*call[:5], call.output)),
    }


def steps(step: Callable[[Inputs], object], inputs: Inputs) -> list[Tensor]:
    for _ in range(ENTRIES):
        step(inputs)
    return [inputs.call.output]


def ordinary(inputs: Inputs) -> None:
    one_step.shipped(inputs.call)


def deferred(inputs: Inputs) -> None:
    q, k, v, a, b, a_log, dt_bias, pool, slots, output = inputs.call
    gdn.gated_delta_rule_decode_deferred(q, k, v, pool, inputs.ring, slots, a_log, a, dt_bias, b, output=output)


def deferred_in_triton(inputs: Inputs) -> None:
    with kernellib.backend("triton"):
        deferred(inputs)


LADDER = Ladder(
    family="gdn_deferred",
    problem=f"{ENTRIES} steps of one token for each of {BATCH} requests, with {one_step.HEADS} heads and an fp32 state",
    make=make,
    traffic=traffic,
    error=against_reference(partial(steps, ordinary)),
    tolerance=1e-2,  # Outputs are rounded to bf16.
    rungs=(
        Rung(
            "write the state at every step",
            "This is the top rung of the ladder for one step. It runs at its own floor, and half its bytes are writes.",
            partial(steps, ordinary),
            (ordinary,),
        ),
        Rung(
            "rebuild the state from a ring",
            "A step applies the ring's entries to the stored state in registers, and stores the result only when the "
            "ring is full. This is the library's Triton kernel.",
            partial(steps, deferred_in_triton),
            (triton_kernels.replay,),
        ),
        Rung(
            "never build the state",
            "Tensor cores multiply the stored state and the ring's keys by k and q. An entry then costs a row two "
            "multiplications, and not 256. This is the shipped kernel.",
            partial(steps, deferred),
            (cute_ring.add_entries,),
            needs_gpu=True,
        ),
    ),
)
