"""The gated delta rule of Qwen3-Next and Qwen3.5. Slot 0 pads a batch, and is never read or written."""

import functools
from typing import Any

import torch

from kernellib.engines._comparing import Comparison, live_tokens, slots_of
from kernellib.engines._gdn import PACKED, PACKED_PARAMETERS, verify_packed
from kernellib.engines._sites import Site
from kernellib.ops import gdn

LAYER = ("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",)
KERNELS = "vllm.third_party.flash_linear_attention.ops"
UPDATE = "fused_sigmoid_gating_delta_rule_update"
UPDATE_PARAMETERS = """A_log a b dt_bias q k v beta threshold scale initial_state inplace_final_state cu_seqlens
    ssm_state_indices num_accepted_tokens use_qk_l2norm_in_kernel is_kda beta_scale"""


def update(*arguments: Any, **call: Any) -> Any:
    offsets, slots = call.get("cu_seqlens"), call.get("ssm_state_indices")
    if offsets is not None and slots is not None and slots.shape[0] >= offsets.shape[0]:
        # In a mixed batch the indices go on, with the slots of the requests that are in prefill.
        call["ssm_state_indices"] = slots[: offsets.shape[0] - 1]
    return gdn.fused_sigmoid_gating_delta_rule_update(*arguments, **call)


def verify_update(comparison: Comparison, *arguments: Any, **keywords: Any) -> Any:
    call = dict(zip(UPDATE_PARAMETERS.split(), arguments, strict=False)) | keywords
    offsets = call["cu_seqlens"]
    requests = len(offsets) - 1
    slots = call["ssm_state_indices"][:requests].reshape(requests, -1)
    ours, theirs = comparison.run_both((), call, [slots_of(call["initial_state"], slots)])
    accepted = call.get("num_accepted_tokens")
    columns = torch.zeros_like(slots[:, 0]) if accepted is None else (accepted[:requests] - 1).clamp(min=0)
    live = live_tokens(call["q"].shape[1], offsets, slots.gather(1, columns.long()[:, None])[:, 0] > 0)
    comparison.note_values("output", ours.result[0][0], theirs.result[0][0], live)
    comparison.note_values("state", ours.written[0], theirs.written[0])
    return ours.result


SITES = (
    Site(
        "gdn",
        LAYER,
        PACKED,
        gdn.fused_recurrent_gated_delta_rule_packed_decode,
        functools.partial(verify_packed, 1),
        PACKED_PARAMETERS,
        f"{KERNELS}.fused_recurrent:{PACKED}",
    ),
    Site(
        "gdn",
        LAYER,
        UPDATE,
        update,
        verify_update,
        UPDATE_PARAMETERS,
        f"{KERNELS}.fused_sigmoid_gating:{UPDATE}",
    ),
    Site(
        "gdn",
        LAYER,
        "QwenGatedDeltaNetAttention._forward_core_decode_spec_fused_norm",
        lacking="it fuses the norm into speculation, and ours does not; VLLM_GDN_DECODE_KERNEL=triton switches to ours",
    ),
    Site(
        "gdn",
        LAYER,
        "QwenGatedDeltaNetAttention._replayssm_decode",
        lacking="ReplaySSM keeps a ring of updates in the engine's own layout, which ours does not read",
    ),
)
