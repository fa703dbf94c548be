"""An entry of a table that holds a tensor's address is a pointer into that tensor."""

from collections.abc import Sequence

import numpy as np

from kernellib.audit.analysis.execution.parameters import pointer_to
from kernellib.audit.analysis.symbolic import contents
from kernellib.audit.analysis.symbolic.contents import Contents
from kernellib.audit.analysis.symbolic.expression import ZERO, Expr, remembered
from kernellib.audit.analysis.symbolic.logic import less, select
from kernellib.audit.model.records import TensorArgument


class PointerTables:
    def __init__(self, tensors: Sequence[TensorArgument]) -> None:
        # An empty tensor's address may be 0, which is also an ordinary number.
        self._tensors = [tensor for tensor in tensors if tensor.address]

    def lookup(self, table: Contents, index: Expr) -> Expr:
        """The entry, as a choice among the tensors that it may point into and an offset."""
        if (
            table.elements.itemsize != 8
            or (parts := remembered(("pointers", table), lambda: self._split(table))) is None
        ):
            return contents.lookup(table, index)
        owners, offsets = parts
        candidates = np.unique(owners.elements[owners.reachable(index)]).tolist()
        return self._choice(contents.lookup(owners, index), candidates) + contents.lookup(offsets, index)

    def _split(self, table: Contents) -> tuple[Contents, Contents] | None:
        """For each entry its tensor's place in the launch, or -1, and its distance from that tensor's address."""
        entries, owners = table.elements, np.full(len(table.elements), -1)
        if not self._tensors or int(entries.max()) < min(tensor.storage.address for tensor in self._tensors):
            return None
        for place, tensor in reversed(list(enumerate(self._tensors))):
            owners[
                (entries >= tensor.storage.address) & (entries <= tensor.storage.address + tensor.storage.nbytes)
            ] = place
        for place, tensor in reversed(list(enumerate(self._tensors))):
            owners[entries == tensor.address] = place
        if owners.max() < 0:
            return None
        bases = np.array([*(tensor.address for tensor in self._tensors), 0], object)[owners]
        offsets = entries.astype(object) - bases
        dtype = np.int64 if offsets.min() < 0 else entries.dtype
        return Contents(table.name, owners), Contents(table.name, offsets.astype(dtype))

    def _choice(self, owner: Expr, candidates: list[int]) -> Expr:
        if len(candidates) == 1:
            return ZERO if candidates[0] < 0 else pointer_to(self._tensors[candidates[0]])
        half = len(candidates) // 2
        lower, upper = self._choice(owner, candidates[:half]), self._choice(owner, candidates[half:])
        return select(less(owner, candidates[half]), lower, upper)
