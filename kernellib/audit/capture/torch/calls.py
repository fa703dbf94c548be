"""One call of a torch operator: the tensors that it reads and changes, and what is known of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import contents
from kernellib.audit.capture.tensors.bounds import Bounds
from kernellib.audit.capture.tensors.contents import Known

# What "cuda" is turned into. The index tells it from the plain "meta" that torch copies from a tensor.
GPU = torch.device("meta", 0)
CPU = torch.device("cpu")
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
CHOOSES = {"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"}
SCATTERS = {"index_put", "scatter", "index_copy"}
# These take only the shape from their first argument.
_OVERWRITES = {"copy", "fill", "zero", "random", "normal", "uniform", "exponential"}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Call:
    """One call of an operator that makes or changes values."""

    def __init__(
        self, op: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, Any], narrowed: dict[int, Bounds]
    ) -> None:
        self.op, self.name, self.args, self.kwargs, self.narrowed = op, name, args, kwargs, narrowed
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        changed = [
            argument for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write
        ]
        self.targets = tensors_in([given.get(argument.name) for argument in changed])
        self.outs = {argument.name for argument in changed if argument.kwarg_only}
        self.inputs = tensors_in((args, kwargs))
        shape_only = name.endswith("_like") or name.startswith("new_") or (name in _OVERWRITES and bool(self.targets))
        read = tensors_in((args[shape_only:], {key: value for key, value in kwargs.items() if key not in self.outs}))
        self.read, self.given = read, given
        self.known = {id(tensor): contents.known_of(tensor) for tensor in read}
        self.replaces_target = name in SCATTERS and bool(self.targets) and self._scatters_everywhere(given)
        if self.replaces_target:
            blank = torch.zeros(args[0].shape, dtype=args[0].dtype) if contents.is_small(args[0]) else None
            self.known[id(args[0])] = Known(blank, exact=True)
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.exact = not self.random and all(known.exact for known in self.known.values())
        self.random_inputs = frozenset[RandomInput]().union(*(known.random_inputs for known in self.known.values()))
        self.has_samples = all(known.sample is not None for known in self.known.values())

    def _scatters_everywhere(self, given: dict[str, Any]) -> bool:
        """As in `inverse[order] = positions`, after which nothing is left of an uninitialised `inverse`."""
        target, indices = self.args[0], given.get("indices", [given.get("index")])
        if given.get("accumulate") or given.get("reduce") or self.outs or target.dim() != 1:
            return False
        if sum(tensor is target for tensor in self.inputs) > 1 or indices[0].dtype == torch.bool:
            return False
        index = self.known[id(indices[0])]
        if index.exact and index.sample is not None:
            return (index.sample % max(len(target), 1)).unique().numel() == len(target)
        bounds = index.bounds
        is_permutation = bounds is not None and bounds.distinct and (bounds.low, bounds.high) == (0, len(target) - 1)
        return is_permutation and indices[0].numel() == len(target)
