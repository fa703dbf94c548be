"""GDN decode beside FlashInfer, fla and vLLM, at the shapes that tensor parallelism gives the Qwen models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernellib._machine import machine
from kernellib.bench import gdn_callers as callers
from kernellib.bench import timing
from kernellib.bench.gdn_callers import Caller, Launch
from kernellib.bench.results import check_close, installed, show
from kernellib.ops.gdn._arguments import Tensors
from kernellib.ops.gdn._cute_common import HEAD_SIZE
from kernellib.ops.gdn._deferred.arguments import ENTRIES

__all__ = ["run", "show"]

USUAL_HEADS = (16, 32)
STATES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOLERANCE = 1e-2  # Outputs are rounded to bf16.


@dataclass(frozen=True)
class Case:
    state: str
    batch: int
    tokens: int = 1
    heads: tuple[int, int] = USUAL_HEADS
    # Consecutive slots are all that fla can do. Scattered ones cost every kernel a few percent.
    scattered: bool = False
    # Two ways to verify a draft: every token's state goes to the intermediate buffer, or to a slot of its own.
    keeps_steps: bool = False
    has_token_slots: bool = False
    deferred: bool = False

    @property
    def name(self) -> str:
        extras = {
            "{}/{} heads".format(*self.heads): self.heads != USUAL_HEADS,
            f"{self.tokens} tokens": self.tokens > 1,
            "scattered": self.scattered,
            "buffer": self.keeps_steps,
            "token slots": self.has_token_slots,
            "deferred": self.deferred,
        }
        return ", ".join([self.state, f"batch {self.batch}", *(text for text, applies in extras.items() if applies)])


CASES = (
    *(Case(state, batch) for state in STATES for batch in (1, 8, 32, 128, 512)),
    *(Case(state, 64, heads=heads) for state in STATES for heads in ((16, 48), (4, 8))),
    *(Case(state, 128, scattered=True) for state in STATES),
    *(Case(state, 128, 4) for state in STATES),
    Case("bf16", 128, 8),
    *(Case(state, 32, 6, (8, 16)) for state in STATES),
    *(Case(state, 128, 4, keeps_steps=True) for state in STATES),
    *(Case(state, 32, 3, has_token_slots=True) for state in STATES),
    *(Case(state, batch, deferred=True) for state in STATES for batch in (64, 128, 512)),
    *(Case(state, 128, heads=heads, deferred=True) for state in STATES for heads in ((16, 48), (8, 16), (4, 8))),
)
# Each new shape costs the peers a compilation, which for every case takes minutes. A notebook times these.
FEW_CASES = (
    *(Case(state, batch) for state in STATES for batch in (8, 128)),
    Case("bf16", 128, tokens=4),
    *(Case(state, 128, deferred=True) for state in STATES),
)


def run(cases: Sequence[Case] = CASES) -> dict[str, Any]:
    torch.manual_seed(0)
    peers = installed(["flashinfer", "fla", "vllm"])
    bytes_per_us = timing.copy_bytes_per_us()
    rows = [measure(case, peers, bytes_per_us) for case in cases]
    return {**machine(["cutlass", *peers]), "copy_tb_per_s": round(bytes_per_us / 1e6, 3), "rows": rows}


def measure(case: Case, peers: list[str], bytes_per_us: float) -> dict[str, Any]:
    calls = _rotation(case)
    can_run = {
        "flashinfer": not case.has_token_slots,
        "fla": not (case.scattered or case.keeps_steps or case.has_token_slots),
        "vllm": not case.keeps_steps,
    }
    theirs: dict[str, Caller] = {name: getattr(callers, name) for name in peers if can_run[name]}
    variants: dict[str, Caller] = {
        "triton": partial(callers.on_backend, "triton"),
        "int32 offsets": partial(callers.cute_variant, index_bits=32),
        "no early launch": partial(callers.cute_variant, early_launch=False),
    }
    times, eager = {}, {}
    for name, caller in ({"kernellib": callers.ours} | theirs | ({} if case.deferred else variants)).items():
        launches = [caller(call) for call in calls]
        _check(f"{name} on {case.name}", launches[0], calls[0])
        times[name], eager[name] = round(timing.device_us(launches), 2), launches[0]
    if case.deferred:
        times["ordinary"] = times["kernellib"]
        rotations = {"kernellib": callers.deferred(calls)}
        if "vllm" in peers:
            rotations["vllm, deferred"] = callers.vllm_deferred(calls)
        for name, launches in rotations.items():
            _check_steps(f"{name} on {case.name}", launches[:: len(calls)], calls[0])
            times[name], eager[name] = round(timing.device_us(launches), 2), launches[0]
    host_us = timing.host_us({name: launch for name, launch in eager.items() if name not in variants})
    return {
        "case": case.name,
        **vars(case),
        "kernellib_us": times.pop("kernellib"),
        "variants_us": {name: times.pop(name) for name in (*variants, "ordinary") if name in times},
        "peers_us": times,
        "floor_us": round(_bytes_moved(case, calls[0]) / bytes_per_us, 2),
        "host_us": {name: round(time, 1) for name, time in host_us.items()},
        "bytes_beyond_output": timing.extra_bytes(eager["kernellib"]) - calls[0].output.nbytes,
    }


def _rotation(case: Case) -> list[Tensors]:
    dtype, (key_heads, heads) = STATES[case.state], case.heads
    state_shape, columns = (heads, HEAD_SIZE, HEAD_SIZE), case.tokens if case.has_token_slots else 1
    sets = timing.rotation_sets(case.batch * heads * HEAD_SIZE**2 * dtype.itemsize)
    # Slot 0 is left out, since it is vLLM's null slot.
    pool = torch.randn(1 + sets * case.batch * columns, *state_shape, dtype=dtype, device="cuda")
    order = (torch.randperm if case.scattered else torch.arange)(len(pool) - 1, dtype=torch.int32, device="cuda") + 1
    a_log, dt_bias = torch.rand(heads, device="cuda").log(), torch.randn(heads, device="cuda")
    per_token = partial(torch.randn, case.batch, case.tokens, dtype=torch.bfloat16, device="cuda")
    calls = []
    for slots in order.view(sets, case.batch, columns):
        q, k, v, output = (per_token(each, HEAD_SIZE) for each in (key_heads, key_heads, heads, heads))
        inputs = (q, k, v, per_token(heads), per_token(heads), a_log, dt_bias)
        steps = per_token(*state_shape, dtype=dtype) if case.keeps_steps else None
        call = Tensors(*inputs, pool, slots[:, 0].clone(), None, None, steps, output)
        if case.has_token_slots:
            call = call._replace(token_slots=slots.clone(), accepted=torch.randint_like(slots[:, 0], 1, columns + 1))
        calls.append(call)
    return calls


def _bytes_moved(case: Case, call: Tensors) -> float:
    states = case.batch * call.pool[0].nbytes
    written: float = states * (case.tokens if case.keeps_steps or case.has_token_slots else 1)
    if case.deferred:
        # A step reads 1 to 16 entries of the ring and writes one, and one step in 16 writes the state.
        entry = call.k.nbytes + call.v.numel() * call.pool.itemsize
        written = states / ENTRIES + entry * ((1 + ENTRIES) / 2 + 1)
    return states + written + sum(each.nbytes for each in (call.q, call.k, call.v, call.a, call.b, call.output))


def _check(what: str, launch: Launch, call: Tensors) -> None:
    expected = call._replace(pool=call.pool.clone(), steps=None if call.steps is None else call.steps.normal_().clone())
    check_close(f"the output of {what}", launch(), callers.on_backend("reference", expected)(), TOLERANCE)
    slots = call.read_slots if call.token_slots is None else call.token_slots
    check_close(f"the state of {what}", call.pool[slots], expected.pool[slots], TOLERANCE)
    if call.steps is not None and expected.steps is not None:
        check_close(f"the buffer of {what}", call.steps, expected.steps, TOLERANCE)


def _check_steps(what: str, steps: list[Launch], call: Tensors) -> None:
    """Twice round the ring, against the ordinary kernel, which has been checked against the reference."""
    # The timed calls have fitted the state to their one token, which would hide a lost update.
    ordinary = callers.ours(call._replace(pool=call.pool.normal_().to(torch.float32, copy=True)))
    for launch in steps * 2:
        check_close(f"the output of {what}", launch(), ordinary(), TOLERANCE)
