"""Runs a torch operator on the CPU, on the samples of its operands."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernellib.audit.capture.tensors import contents
from kernellib.audit.capture.tensors.samples import any_top
from kernellib.audit.capture.torch.calls import CHOOSES, CPU, Call, tensors_in
from kernellib.audit.model.ranges.varying import Varying

_MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
# Above this many elements in an operand, a half-precision product on the CPU takes tens of milliseconds.
_MOST_MULTIPLIED = 2**14


def run_on_samples(call: Call) -> list[torch.Tensor]:
    if call.name in _MATRIX_PRODUCTS and any(tensor.numel() > _MOST_MULTIPLIED for tensor in call.inputs):
        return []
    if any(isinstance(it, Varying) for it in tree_leaves((call.args, call.kwargs))):
        return []
    if not call.has_samples and not _chooses_by_unknown_scores(call):
        return []
    samples = {id(tensor): _sample(call, tensor) for tensor in call.inputs}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: samples[id(tensor)], (call.args, call.kwargs))
    if "device" in kwargs:
        kwargs["device"] = CPU
    try:
        result = call.op(*args, **kwargs)
    except (RuntimeError, IndexError):
        # The CPU lacks some operators for some types. The result is then unknown, which is always safe.
        return []
    return [samples[id(target)] for target in call.targets] or tensors_in(result)


def _chooses_by_unknown_scores(call: Call) -> bool:
    """An index that is chosen by comparing unknown floats may be any candidate, so any floats give a sample."""
    scores = call.args[0] if call.name in CHOOSES and len(call.inputs) == 1 else None
    return scores is not None and scores.is_floating_point() and scores.numel() <= contents.MOST_INTEGERS


def any_choice(call: Call, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """A sample of the indices alone, where the scores are too many to be drawn."""
    if call.name not in ("topk", "argmax", "argmin") or call.targets or call.has_samples:
        return []
    scores, chosen, axis = call.args[0], outputs[-1], call.given.get("dim", -1 if call.name == "topk" else None)
    if not (scores.is_floating_point() and scores.dim() and chosen.is_meta and contents.on_device(chosen)):
        return []
    if axis is None or not contents.is_small(chosen) or not chosen.numel():
        return []
    if call.name == "topk":
        return [torch.empty(0), any_top(chosen.shape, axis, scores.shape[axis])]
    return [torch.randint(scores.shape[axis], chosen.shape)]


def _sample(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    known = call.known.get(id(tensor))
    if known is None:
        shape = () if call.name.startswith("new_") else tensor.shape
        return torch.empty(shape, dtype=tensor.dtype)
    if known.sample is None:
        return torch.rand(tensor.shape).to(tensor.dtype)
    return known.sample.clone() if any(tensor is target for target in call.targets) else known.sample
