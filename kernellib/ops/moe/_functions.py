"""The public functions: xLLM's signature and vLLM's three, all mapped onto one operation."""

from numbers import Real

import torch
from torch import Tensor

from kernellib.ops._launch.operation import Operation, Plan, choose_backend, do_nothing
from kernellib.ops.moe import _arguments, _reference
from kernellib.ops.moe._arguments import ID_TYPES, Options, Tensors

VLLM_BIAS = "e_score_correction_bias"


def moe_fused_topk(
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    correction_bias: Tensor | None = None,
    scoring_func: str = "softmax",
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts. Returns fp32 weights and int32 ids, both [N, topk], best first.

    A tie goes to the lower id, and a NaN score counts as 0. A row's ids are distinct and in range for any input.

    Args:
        gating_output: [N, E] logits in fp32, fp16 or bf16, with E <= 1024.
        renormalize: divide a row's weights by their sum, unless that is 0.
        correction_bias: [E]. It is added to the scores for the choice, and does not enter the weights.
        scoring_func: "softmax" or "sigmoid".
    """
    return _route(gating_output, topk, renormalize, scoring_func, correction_bias, "correction_bias")[:2]


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    scoring_func: str = "softmax",
    *,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_fused_topk` without a bias. The third result is int32 [N, topk], and holds j * N + n at [n, j].

    Args:
        hidden_states: only its number of rows is used.
        indices_type: of the ids; int32 (the default), int64 or uint32.
        is_padding: bool [N]. Such a row's logits are not read, and it gets ids of -1 and weights of 0.
    """
    _arguments.check_hidden_states(hidden_states, gating_output)
    weights, ids, numbers = _route(
        gating_output, topk, renormalize, scoring_func, is_padding=is_padding, id_type=indices_type, numbered=True
    )
    assert numbers is not None
    return weights, ids, numbers


def fused_topk_bias(
    hidden_states: Tensor,
    gating_output: Tensor,
    scoring_func: str,
    e_score_correction_bias: Tensor | None,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    input_tokens: Tensor | None = None,
    hash_indices_table: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    bias_vl: Tensor | None = None,
    image_sentinel_lo: int = 0,
    *,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`moe_fused_topk`, with the weights multiplied by `routed_scaling_factor` at the end.

    Hash routing and the bias for image tokens are not supported, and `input_tokens` serves only those.
    `is_padding` is as in `fused_topk`.
    """
    lacking = {
        "hash_indices_table": hash_indices_table,
        "bias_vl": bias_vl,
        "image_sentinel_lo": image_sentinel_lo or None,
    }
    for name, value in lacking.items():
        if value is not None:
            raise ValueError(f"{name} is not supported; leave it out")
    _arguments.check_hidden_states(hidden_states, gating_output)
    bias, scale = e_score_correction_bias, routed_scaling_factor
    return _route(
        gating_output, topk, renormalize, scoring_func, bias, scale=scale, is_padding=is_padding, id_type=indices_type
    )[:2]


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_topk_bias` among the experts of each token's best groups, as in DeepSeek-V2 and V3.

    Args:
        num_expert_group: divides the experts into equal runs. Both counts must be given; 1 and 1 mean no groups.
        topk_group: how many groups to keep. A group's score is the sum of its two best biased scores, or without a
            bias its best score. A tie goes to the lower group.
        is_padding: bool [N]. Such a row's logits are not read, and it gets ids of -1 and weights of 0.
    """
    _arguments.check_hidden_states(hidden_states, gating_output)
    return _route(
        gating_output,
        topk,
        renormalize,
        scoring_func,
        e_score_correction_bias,
        groups=num_expert_group,
        kept_groups=topk_group,
        scale=routed_scaling_factor,
        is_padding=is_padding,
    )[:2]


def _route(
    logits: Tensor,
    topk: int,
    renormalize: bool,
    scoring_func: str,
    bias: Tensor | None = None,
    bias_name: str = VLLM_BIAS,
    *,
    groups: int = 1,
    kept_groups: int = 1,
    scale: float = 1.0,
    is_padding: Tensor | None = None,
    id_type: torch.dtype | None = None,
    numbered: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    _arguments.check_sizes(logits, topk, groups, kept_groups)
    topk, groups, kept_groups = int(topk), int(groups), int(kept_groups)
    if scoring_func not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring_func is {scoring_func!r}; expected 'softmax' or 'sigmoid'")
    if id_type is not None and id_type not in ID_TYPES:
        raise ValueError(f"indices_type is {id_type!r}; expected {' or '.join(map(str, ID_TYPES))}")
    if not isinstance(scale, float | int | Real):
        raise ValueError(f"routed_scaling_factor is a {type(scale).__name__}; expected a Python number")
    if isinstance(renormalize, Tensor) or renormalize not in (True, False):
        raise ValueError(f"renormalize is {renormalize!r}; expected True or False")
    shape = (logits.shape[0], topk)
    if numbered and shape[0] * topk > 2**31:
        raise ValueError(
            f"gating_output has {shape[0]:,} rows; expected at most {2**31 // topk:,}, so that the int32 "
            "token_expert_indices can number every choice. moe_fused_topk has no such limit"
        )
    weights = logits.new_empty(shape, dtype=torch.float32)
    ids = logits.new_empty(shape, dtype=id_type or torch.int32)
    numbers = logits.new_empty(shape, dtype=torch.int32) if numbered else None
    options = (scoring_func == "softmax", bool(renormalize), groups, kept_groups, float(scale), bias_name)
    _operation((logits, bias, is_padding, weights, ids, numbers), options)
    return weights, ids, numbers


def _plan(call: Tensors, options: Options) -> Plan:
    _arguments.check_call(call, options)
    backend = choose_backend(call.logits.device, fastest="triton")
    if backend == "cute":
        raise ValueError("the 'cute' back end has no routing kernel; use 'triton' or 'reference'")
    if not call.logits.numel():
        return do_nothing
    if backend == "reference":
        return lambda *tensors: _reference.route(Tensors(*tensors), options)
    from kernellib.ops.moe import _tiling

    return _tiling.plan(call, options)


# No argument holds indices, so `kernellib.checked()` has nothing to add.
_operation = Operation("moe_topk", Tensors, Options, ("weights", "ids", "token_expert_indices"), _plan, do_nothing)
