"""The gated delta rule of SGLang's Triton back end. The slot -1 pads a batch, and slot 0 is an ordinary one."""

import functools
from typing import Any

from torch import Tensor

from kernellib.engines._comparing import Comparison, slots_of
from kernellib.engines._gdn import PACKED, PACKED_PARAMETERS, verify_packed
from kernellib.engines._sites import Site
from kernellib.ops import gdn

KERNEL = "sglang.srt.layers.attention.linear.kernels.gdn_triton"
BACKEND = "sglang.srt.layers.attention.linear.gdn_backend"
VERIFY_PARAMETERS = """self A_log dt_bias q k v a b ssm_states cache_indices query_start_loc intermediate_states_buffer
    intermediate_state_indices cache_steps retrieve_parent_token u_states_buffer k_states_buffer g_states_buffer
    kwargs"""
INPUTS = ("A_log", "dt_bias", "q", "k", "v", "a", "b")


def target_verify(kernel: Any, *arguments: Any, **call: Any) -> Tensor:
    """Run a chain of drafts from each request's state, and store every token's state. The pool stays as it is."""
    call.update(zip(INPUTS, arguments, strict=False))
    if call["retrieve_parent_token"] is not None:
        raise ValueError("the drafts form a tree, and ours runs chains")
    if call["intermediate_states_buffer"] is None or call.get("u_states_buffer") is not None:
        raise ValueError("lossless verification stores each token's update, and ours its state")
    if kernel._recurrent_kwargs:
        raise ValueError("this model rounds the write gate to the input's type, and ours keeps it in fp32")
    # SGLang refuses ragged drafts on GDN models, and a request that pads a graph's batch has the slot -1.
    requests, tokens = len(call["query_start_loc"]) - 1, call["cache_steps"]
    if call["q"].shape[:2] != (1, requests * tokens):
        raise ValueError(
            f"q has shape {list(call['q'].shape)}, and not {tokens} tokens for each of {requests} requests"
        )
    q, k, v = (call[name][0].unflatten(0, (requests, tokens)) for name in "qkv")
    a, b = (call[name].reshape(requests, tokens, v.shape[2]) for name in "ab")
    output, _ = gdn.gated_delta_rule_mtp(
        q,
        k,
        v,
        call["ssm_states"],
        call["cache_indices"][:requests],
        call["A_log"],
        a,
        call["dt_bias"],
        b,
        intermediate_states_buffer=call["intermediate_states_buffer"],
        intermediate_state_indices=call["intermediate_state_indices"][:requests],
    )
    return output.flatten(0, 1)[None]


def verify_drafts(comparison: Comparison, *arguments: Any, **call: Any) -> Tensor:
    requests, buffer = len(call["query_start_loc"]) - 1, call["intermediate_states_buffer"]
    regions = [] if buffer is None else [slots_of(buffer, call["intermediate_state_indices"][:requests])]
    ours, theirs = comparison.run_both(arguments, call, regions)
    live = call["cache_indices"][:requests] >= 0
    outputs = [each.result.reshape(requests, -1) for each in (ours, theirs)]
    comparison.note_values("output", outputs[0], outputs[1], live)
    comparison.note_values("state", ours.written[0], theirs.written[0], live)
    return ours.result


SITES = (
    Site(
        "gdn",
        (KERNEL,),
        PACKED,
        functools.partial(gdn.fused_recurrent_gated_delta_rule_packed_decode, null_slot=False),
        functools.partial(verify_packed, 0),
        PACKED_PARAMETERS,
        f"sglang.kernels.ops.attention.fla.fused_recurrent:{PACKED}",
    ),
    Site(
        "gdn",
        (KERNEL,),
        "TritonGDNKernel.target_verify",
        target_verify,
        verify_drafts,
        VERIFY_PARAMETERS,
        needs={KERNEL: "_recurrent_kwargs", BACKEND: "ragged_verify_compact_enabled"},
        called_in=BACKEND,
    ),
    Site(
        "gdn",
        (KERNEL,),
        "fused_recurrent_linear_replayssm_decode",
        lacking="ReplaySSM keeps a ring of updates in the engine's own layout, which ours does not read",
    ),
)
