"""The GDN incident as cases for the auditor and the stepper. On a GPU the int32 variant would leave its pool."""

from typing import Any

import torch

import kernellib
from kernellib.incidents.gdn.overflow import run_variant, token
from kernellib.incidents.gdn.pool import Pool
from kernellib.ops import gdn
from kernellib.ops._launch.card import played_card
from kernellib.ops._modes import Backend


def one_slot(slot: int, index_bits: int, backend: str = "triton", **layout: Any) -> None:
    """One request at `slot`, in a pool that ends there. `layout` is the fields of a `Pool`."""
    pool = Pool(**layout)
    states = _states(pool, slot + 1)
    is_stepped = played_card.get() is not None
    if not is_stepped and states.untyped_storage().device.type != "meta":
        raise RuntimeError("this case corrupts memory on a real device; pass it to the auditor or the stepper")
    run_variant(token(pool.heads, "cuda"), states, slot, index_bits, backend)


def any_slot(slots: int, batch: int = 256, tokens: int = 1, backend: Backend = "triton", **layout: Any) -> None:
    """The public function, where each request may name any slot, padding, or a slot past the end."""
    pool = Pool(**layout)
    inputs = {
        name: each.expand(batch, tokens, *each.shape[2:]).contiguous() if each.ndim > 1 else each
        for name, each in token(pool.heads, "cuda").items()
    }
    reads, writes = (torch.randint(-1, slots + 1, (batch,), dtype=torch.int32, device="cuda") for _ in range(2))
    with kernellib.backend(backend):
        gdn.gated_delta_rule_decode_pretranspose(
            **inputs,
            state=None,
            initial_state=_states(pool, slots),
            initial_state_indices=reads,
            output_state_indices=writes,
        )


def _states(pool: Pool, slots: int) -> torch.Tensor:
    memory = torch.empty(slots * pool.slot_stride, dtype=getattr(torch, pool.dtype), device="cuda")
    return memory.as_strided(pool.shape(slots), pool.strides)
