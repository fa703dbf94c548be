"""FlashInfer PR 3230: a slot index times the slot stride, in int32. Runs our kernels with either index type.

`python -m kernellib.incidents.gdn.overflow FILE` measures the damage on a GPU with 28 GB, and stores it.
"""

import json
import mmap
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kernellib
from kernellib._files import write_whole
from kernellib._machine import machine
from kernellib.incidents.gdn.pool import HEAD_ELEMENTS, HEAD_SIZE, KEY_HEADS, Pool
from kernellib.ops import gdn
from kernellib.ops.gdn import _triton_kernel
from kernellib.ops.gdn._arguments import Options, Tensors

# The farthest that an int32 offset reaches before the pool's start.
GUARD_ELEMENTS = 2**31
SENTINEL = 0.25
MAP_NORESERVE = 0x4000  # Python names it from 3.13.
OPTIONS = Options(scale=HEAD_SIZE**-0.5, normalise=True, write_back=True)


@dataclass(frozen=True)
class Damage:
    """What one decode step at `slot` changed."""

    slot: int
    # Heads of the slot that hold the reference's new state.
    heads_right: int
    # The offset, in elements from the pool's start, of each head's worth of memory that changed outside the slot.
    stray_offsets: list[int]


def allocate(elements: int, dtype: torch.dtype, device: str) -> Tensor:
    """On a CPU this takes address space only, so a pool of any size costs just the pages that are touched."""
    if torch.device(device).type != "cpu":
        return torch.empty(elements, dtype=dtype, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, flags=flags), dtype=dtype)


def token(heads: int, device: str) -> dict[str, Any]:
    """Seeded inputs for one token of one request, by their names in the public functions."""
    generator = torch.Generator().manual_seed(0)
    vector_heads = {"q": KEY_HEADS, "k": KEY_HEADS, "v": heads}
    shapes = {name: (1, 1, n, HEAD_SIZE) for name, n in vector_heads.items()} | dict.fromkeys("ab", (1, 1, heads))
    inputs = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}
    inputs |= {name: torch.randn(heads, generator=generator) for name in ("A_log", "dt_bias")}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def run_variant(inputs: dict[str, Any], states: Tensor, slot: int, index_bits: int, backend: str) -> None:
    """The real kernel, compiled with `index_bits` for its offsets. With 32, `states` needs a guard before it."""
    slots = torch.tensor([slot], dtype=torch.int32, device=states.device)
    unused: dict[str, Any] = dict.fromkeys(("write_slots", "token_slots", "steps"))
    call = Tensors(**inputs, **unused, pool=states, read_slots=slots, output=torch.empty_like(inputs["v"]))
    if backend == "cute":
        from kernellib.ops.gdn import _cute_plan

        _cute_plan.plan(call, OPTIONS, index_bits)(*call)
    else:
        _triton_kernel.plan(call, OPTIONS, index_bits)(*call)


def damage(pool: Pool, slot: int, *, index_bits: int, backend: str = "triton", device: str = "cpu") -> Damage:
    """Decode one token at `slot`, inside an allocation that also holds every place where an int32 offset can land.

    A GPU searches the whole allocation for changes. A CPU has too little memory, so it searches the slot and the
    places that an int32 or a uint32 offset gives.
    """
    if slot < 0:
        raise ValueError(f"slot is {slot}; expected 0 or more")
    guard = allocate(GUARD_ELEMENTS + (slot + 1) * pool.slot_stride, getattr(torch, pool.dtype), device)
    states = guard.as_strided(pool.shape(slot + 1), pool.strides, GUARD_ELEMENTS)
    own = pool.head_offsets(slot)
    if guard.is_cuda:
        searched = {start: guard[start : start + 2**28] for start in range(0, len(guard), 2**28)}
    else:
        offsets = {*own, *pool.head_offsets(slot, "int32"), *pool.head_offsets(slot, "uint32")}
        searched = {GUARD_ELEMENTS + at: guard[GUARD_ELEMENTS + at :][:HEAD_ELEMENTS] for at in sorted(offsets)}
    for piece in searched.values():
        piece.fill_(SENTINEL)

    inputs = token(pool.heads, device)
    with kernellib.backend("reference"):
        _, expected = gdn.gated_delta_rule_decode_pretranspose(**inputs, state=states[slot:].clone())
    run_variant(inputs, states, slot, index_bits, backend)

    changed = [
        start + head * HEAD_ELEMENTS - GUARD_ELEMENTS
        for start, piece in searched.items()
        for head in (piece.view(-1, HEAD_ELEMENTS) != SENTINEL).any(1).nonzero().flatten().tolist()
    ]
    right = torch.isclose(states[slot], expected[0], rtol=1e-2, atol=1e-4).flatten(1).all(1)
    return Damage(slot, int(right.sum()), [offset for offset in changed if offset not in own])


def measure() -> dict[str, Any]:
    slots = {Pool(32, "float32", 1): (3970, 3971, 3972, 7943, 7944, 8191), Pool(32, "bfloat16"): (4095, 4096, 4196)}
    rows = [
        {"pool": asdict(pool), "backend": backend, "index_bits": bits}
        | asdict(damage(pool, slot, index_bits=bits, backend=backend, device="cuda"))
        for pool in slots
        for slot in slots[pool]
        for backend in ("cute", "triton")
        for bits in (32, 64)
    ]
    return machine(["cutlass"]) | {"rows": rows}


if __name__ == "__main__":
    write_whole(Path(sys.argv[1]), json.dumps(measure()) + "\n")
