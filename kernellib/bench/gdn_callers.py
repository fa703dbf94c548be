"""How each library is called for the GDN benchmark. A caller prepares a call, and returns the launch that is timed."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernellib
from kernellib.ops import gdn
from kernellib.ops._launch.cute_launch import architecture
from kernellib.ops._modes import Backend
from kernellib.ops.gdn import _cute_plan
from kernellib.ops.gdn._arguments import Options, Tensors
from kernellib.ops.gdn._cute_common import HEAD_SIZE
from kernellib.ops.gdn._deferred.arguments import ENTRIES

SCALE = HEAD_SIZE**-0.5
VLLM_KERNELS = "vllm.third_party.flash_linear_attention.ops"
# It returns the output.
Launch = Callable[[], Tensor]
Caller = Callable[[Tensors], Launch]


def ours(call: Tensors) -> Launch:
    return as_flashinfer(gdn, call) if call.token_slots is None else with_drafts(gdn, call)


def on_backend(backend: Backend, call: Tensors) -> Launch:
    launch = ours(call)

    def launch_there() -> Tensor:
        with kernellib.backend(backend):
            return launch()

    return launch_there


def cute_variant(call: Tensors, **changes: Any) -> Launch:
    """Our kernel with one compile-time choice changed. No pool here passes 2**31 elements, so int32 cannot wrap."""
    options = Options(SCALE, normalise=True, write_back=call.steps is None and call.token_slots is None)
    kernel = _cute_plan.choose_kernel(call, options, architecture(call.q.device))
    compiled = _cute_plan.compile_for(call, replace(kernel, **changes))

    def launch() -> Tensor:
        compiled(*call, SCALE)
        return call.output

    return launch


def flashinfer(call: Tensors) -> Launch:
    return as_flashinfer(importlib.import_module("flashinfer.gdn_decode"), call)


def as_flashinfer(library: Any, call: Tensors) -> Launch:
    inputs = (call.q, call.k, call.v, None, call.A_log, call.a, call.dt_bias, call.b)
    pool = {"initial_state": call.pool, "initial_state_indices": call.read_slots}
    steps = {"intermediate_states_buffer": call.steps, "disable_state_update": call.steps is not None}
    return lambda: library.gated_delta_rule_decode_pretranspose(*inputs, **pool, **steps)[0]


def fla(call: Tensors) -> Launch:
    """fla's fastest route: in place, with no autograd wrapper. It has no indices, so the slots must be consecutive."""
    module = importlib.import_module("fla.ops.gated_delta_rule.fused_recurrent")
    first_slot = int(_slots(call)[0])
    decode = partial(
        module.fused_recurrent_gated_delta_rule_fwd,
        *call[:3],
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
    return lambda: decode()[0]


def vllm(call: Tensors) -> Launch:
    batch, tokens = call.q.shape[:2]
    if tokens == 1:
        decode = importlib.import_module(
            f"{VLLM_KERNELS}.fused_recurrent"
        ).fused_recurrent_gated_delta_rule_packed_decode
        arguments = (*_packed(call), call.pool, call.output, call.read_slots, True)
        return lambda: decode(*arguments)[0]
    if call.token_slots is None:
        # It stores the state after every token, so all but the last go to the null slot.
        slots = torch.nn.functional.pad(_slots(call)[:, None], (tokens - 1, 0))
        call = call._replace(token_slots=slots, accepted=slots.new_full((batch,), tokens))
    return with_drafts(importlib.import_module(f"{VLLM_KERNELS}.fused_sigmoid_gating"), call)


def with_drafts(library: Any, call: Tensors) -> Launch:
    """The ragged call by which vLLM verifies drafts."""
    batch, tokens = call.q.shape[:2]
    decode = partial(
        library.fused_sigmoid_gating_delta_rule_update,
        call.A_log,
        call.a.flatten(0, 1),
        call.b.flatten(0, 1),
        call.dt_bias,
        *(each.flatten(0, 1)[None] for each in call[:3]),
        initial_state=call.pool,
        cu_seqlens=torch.arange(batch + 1, dtype=torch.int32, device=call.q.device) * tokens,
        ssm_state_indices=call.token_slots,
        num_accepted_tokens=call.accepted,
        use_qk_l2norm_in_kernel=True,
    )
    return lambda: decode()[0].view(call.v.shape)


def deferred(calls: list[Tensors]) -> list[Launch]:
    """A launch for each call in each of 16 steps, in which every ring is filled and flushed."""
    ring = gdn.UpdateRing.for_pool(calls[0].pool)
    decode = gdn.gated_delta_rule_decode_deferred
    step = [partial(decode, *it[:3], it.pool, ring, _slots(it), it.A_log, it.a, it.dt_bias, it.b) for it in calls]
    return [*step] * ENTRIES


def vllm_deferred(calls: list[Tensors]) -> list[Launch]:
    module = importlib.import_module(f"{VLLM_KERNELS}.fused_recurrent_replayssm")
    pool, (batch, _, key_heads, _) = calls[0].pool, calls[0].q.shape
    slots, heads = pool.shape[:2]
    ring = [pool.new_zeros(slots, each, ENTRIES, HEAD_SIZE, dtype=torch.float16) for each in (heads, key_heads)]
    ring.append(pool.new_zeros(slots, heads, ENTRIES, dtype=torch.float32))
    places = torch.arange(ENTRIES, dtype=torch.int32, device=pool.device)[:, None].repeat(1, batch)
    arguments = [(*_packed(call), pool, *ring, call.output, call.read_slots) for call in calls]

    def launch(given: tuple[Any, ...], place: Tensor, is_flush: Tensor) -> Tensor:
        return module.fused_recurrent_gated_delta_rule_replayssm(*given, place, is_flush, True)[0]

    steps = zip(places, (places == ENTRIES - 1).to(torch.int8), strict=True)
    return [partial(launch, given, *step) for step in steps for given in arguments]


def _packed(call: Tensors) -> tuple[Any, ...]:
    mixed = torch.cat([each.flatten(1) for each in call[:3]], dim=1)
    return mixed, call.a[:, 0], call.b[:, 0], call.A_log, call.dt_bias, SCALE


def _slots(call: Tensors) -> Tensor:
    assert call.read_slots is not None, "every call of the benchmark has a pool"
    return call.read_slots
