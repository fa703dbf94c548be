"""A routing call, as every back end receives it, and what makes it valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import FLOAT_TYPES, TensorChecks, check_is_tensor, is_whole

MAX_EXPERTS = 1024
ID_TYPES = (torch.int32, torch.int64, torch.uint32)


class Tensors(NamedTuple):
    logits: Tensor
    bias: Tensor | None
    is_padding: Tensor | None
    weights: Tensor
    ids: Tensor
    token_expert_indices: Tensor | None


class Options(NamedTuple):
    softmax: bool  # Otherwise sigmoid.
    renormalize: bool
    groups: int
    kept_groups: int
    scale: float
    bias_name: str  # Each library has its own name for the bias, and an error message must use the caller's.


def check_sizes(logits: Tensor, topk: int, groups: int, kept_groups: int) -> None:
    """This runs on every call: these sizes shape the outputs, and the cache of plans takes 4.0 for 4."""
    check_is_tensor("gating_output", logits)
    if logits.ndim != 2 or not 1 <= logits.shape[1] <= MAX_EXPERTS:
        raise ValueError(f"gating_output has shape {list(logits.shape)}; expected [N, E] with 1 <= E <= {MAX_EXPERTS}")
    experts = logits.shape[1]
    if not is_whole(groups) or groups < 1 or experts % int(groups):
        raise ValueError(f"num_expert_group is {groups!r}; expected a divisor of the {experts} experts, or 1 for none")
    if not is_whole(kept_groups) or not 1 <= kept_groups <= groups:
        raise ValueError(f"topk_group is {kept_groups!r}; expected a whole number from 1 to num_expert_group={groups}")
    candidates = experts // int(groups) * int(kept_groups)
    if not is_whole(topk) or not 1 <= topk <= candidates:
        raise ValueError(f"topk is {topk!r}; expected a whole number from 1 to {candidates}, the experts to pick from")


def check_call(call: Tensors, options: Options) -> None:
    checks = TensorChecks()
    checks.require("gating_output", call.logits, "N E", FLOAT_TYPES)
    checks.allow(options.bias_name, call.bias, "E", FLOAT_TYPES)
    checks.allow("is_padding", call.is_padding, "N", [torch.bool])
    if call.bias is not None and options.kept_groups < options.groups == checks.sizes["E"]:
        raise ValueError(
            f"num_expert_group is {options.groups}, one expert a group; expected at least two with a bias, "
            "where a group's score is the sum of its best two"
        )


def check_hidden_states(hidden_states: Tensor, logits: Tensor) -> None:
    check_is_tensor("hidden_states", hidden_states)
    check_is_tensor("gating_output", logits)
    if hidden_states.shape[:1] != logits.shape[:1]:
        raise ValueError(
            f"hidden_states has shape {list(hidden_states.shape)}; "
            f"expected one row for each of gating_output's, whose shape is {list(logits.shape)}"
        )
