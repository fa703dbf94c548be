"""GDN decode beside FlashInfer and fla, at Qwen3-Next's shape."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernellib
from kernellib._machine import machine
from kernellib.bench import timing
from kernellib.bench.results import check_close, installed, show
from kernellib.ops import gdn
from kernellib.ops._launch.cute_launch import architecture
from kernellib.ops._modes import Backend
from kernellib.ops.gdn import _cute_plan
from kernellib.ops.gdn._arguments import Options, Tensors

__all__ = ["run", "show"]

KEY_HEADS, HEADS, HEAD_SIZE = 16, 32, 128
SCALE = HEAD_SIZE**-0.5
TOLERANCE = 1e-2  # Outputs are rounded to bf16.
# Takes a call and the first of its slots, and returns the output.
Decode = Callable[[Tensors, int], Tensor]


@dataclass(frozen=True)
class Case:
    state: str
    batch: int
    tokens: int = 1
    # Consecutive slots are all that fla can do. Scattered ones cost every kernel a few percent.
    scattered: bool = False
    # Verification of a draft: every token's state goes to the intermediate buffer, and the pool stays as it is.
    keeps_steps: bool = False

    @property
    def name(self) -> str:
        extras = {f"{self.tokens} tokens": self.tokens > 1, "scattered": self.scattered, "buffer": self.keeps_steps}
        return ", ".join([self.state, f"batch {self.batch}", *(text for text, applies in extras.items() if applies)])


CASES = (
    *(Case(state, batch) for state in ("fp32", "bf16") for batch in (1, 8, 32, 128, 512)),
    *(Case(state, 128, scattered=True) for state in ("fp32", "bf16")),
    *(Case(state, 128, tokens=4, keeps_steps=keeps) for keeps in (False, True) for state in ("fp32", "bf16")),
)
# Each new shape costs the peers a compilation, which for every case takes minutes. A notebook times these.
FEW_CASES = (*(Case(state, batch) for state in ("fp32", "bf16") for batch in (8, 128)), Case("bf16", 128, tokens=4))


def run(cases: Sequence[Case] = CASES) -> dict[str, Any]:
    torch.manual_seed(0)
    peers = installed(["flashinfer", "fla"])
    bytes_per_us = timing.copy_bytes_per_us()
    rows = [measure(case, peers, bytes_per_us) for case in cases]
    return {**machine(["cutlass", *peers]), "copy_tb_per_s": round(bytes_per_us / 1e6, 3), "rows": rows}


def measure(case: Case, peers: list[str], bytes_per_us: float) -> dict[str, Any]:
    calls = _rotation(case)
    ours: dict[str, Decode] = {"kernellib": partial(_decode, gdn)}
    theirs: dict[str, Decode] = {}
    if "flashinfer" in peers:
        theirs["flashinfer"] = partial(_decode, importlib.import_module("flashinfer.gdn_decode"))
    if "fla" in peers and not (case.scattered or case.keeps_steps):
        theirs["fla"] = _fla
    variants: dict[str, Decode] = {
        "triton": partial(_on_backend, "triton"),
        "int32 offsets": _cute_variant(calls[0], index_bits=32),
        "no early launch": _cute_variant(calls[0], early_launch=False),
    }
    times = {}
    for name, decode in (ours | theirs | variants).items():
        _check(f"{name} on {case.name}", decode, calls[0])
        launches = [partial(decode, call, number * case.batch) for number, call in enumerate(calls)]
        times[name] = round(timing.device_us(launches), 2)
    eager = {name: partial(decode, calls[0], 0) for name, decode in (ours | theirs).items()}
    return {
        "case": case.name,
        **vars(case),
        "kernellib_us": times["kernellib"],
        "peers_us": {name: times[name] for name in theirs},
        "floor_us": round(_bytes_moved(calls[0]) / bytes_per_us, 2),
        "variants_us": {name: times[name] for name in variants},
        "host_us": {name: round(time, 1) for name, time in timing.host_us(eager).items()},
        "bytes_beyond_output": timing.extra_bytes(eager["kernellib"]) - calls[0].output.nbytes,
    }


def _rotation(case: Case) -> list[Tensors]:
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[case.state]
    state_shape = (HEADS, HEAD_SIZE, HEAD_SIZE)
    sets = timing.rotation_sets(case.batch * HEADS * HEAD_SIZE**2 * dtype.itemsize)
    pool = torch.randn(sets * case.batch, *state_shape, dtype=dtype, device="cuda")
    order = torch.randperm if case.scattered else torch.arange
    a_log, dt_bias = torch.rand(HEADS, device="cuda").log(), torch.randn(HEADS, device="cuda")
    per_token = partial(torch.randn, case.batch, case.tokens, dtype=torch.bfloat16, device="cuda")
    calls = []
    for slots in order(len(pool), dtype=torch.int32, device="cuda").view(sets, case.batch):
        q, k, v, output = (per_token(heads, HEAD_SIZE) for heads in (KEY_HEADS, KEY_HEADS, HEADS, HEADS))
        a, b = per_token(HEADS), per_token(HEADS)
        steps = per_token(*state_shape, dtype=dtype) if case.keeps_steps else None
        calls.append(Tensors(q, k, v, a, b, a_log, dt_bias, pool, slots.clone(), None, None, steps, output))
    return calls


def _bytes_moved(call: Tensors) -> int:
    states = len(call.q) * call.pool[0].nbytes
    written = states if call.steps is None else call.steps.nbytes
    return states + written + sum(each.nbytes for each in (call.q, call.k, call.v, call.a, call.b, call.output))


def _check(what: str, decode: Decode, call: Tensors) -> None:
    expected = call._replace(pool=call.pool.clone(), steps=None if call.steps is None else call.steps.normal_().clone())
    check_close(f"the output of {what}", decode(call, 0), _on_backend("reference", expected, 0), TOLERANCE)
    check_close(f"the state of {what}", call.pool[call.read_slots], expected.pool[call.read_slots], TOLERANCE)
    if call.steps is not None and expected.steps is not None:
        check_close(f"the buffer of {what}", call.steps, expected.steps, TOLERANCE)


def _decode(library: Any, call: Tensors, first_slot: int) -> Tensor:
    output, _ = library.gated_delta_rule_decode_pretranspose(
        call.q,
        call.k,
        call.v,
        None,
        call.A_log,
        call.a,
        call.dt_bias,
        call.b,
        initial_state=call.pool,
        initial_state_indices=call.read_slots,
        intermediate_states_buffer=call.steps,
        disable_state_update=call.steps is not None,
    )
    return output


def _on_backend(backend: Backend, call: Tensors, first_slot: int) -> Tensor:
    with kernellib.backend(backend):
        return _decode(gdn, call, first_slot)


def _fla(call: Tensors, first_slot: int) -> Tensor:
    """fla's fastest route: in place, with no slot indices and no autograd wrapper."""
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    output, _ = fused_recurrent_gated_delta_rule_fwd(
        call.q,
        call.k,
        call.v,
        g=call.a,
        beta=call.b,
        A_log=call.A_log,
        dt_bias=call.dt_bias,
        scale=SCALE,
        initial_state=call.pool[first_slot : first_slot + len(call.q)],
        inplace_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
    )
    return output


def _cute_variant(example: Tensors, **changes: Any) -> Decode:
    """Our kernel with one compile-time choice changed. No pool here passes 2**29 elements, so int32 cannot wrap."""
    options = Options(SCALE, normalise=True, write_back=example.steps is None)
    kernel = _cute_plan.choose_kernel(example, options, architecture(example.q.device))
    compiled = _cute_plan.compile_for(example, replace(kernel, **changes))

    def decode(call: Tensors, first_slot: int) -> Tensor:
        compiled(*call, SCALE)
        return call.output

    return decode
