"""Notes which bytes a torch operator has read and written, for the check of unwritten memory."""

import torch

from kernellib.audit.capture.tensors import written
from kernellib.audit.capture.tensors.contents import Known
from kernellib.audit.capture.torch.calls import SCATTERS, UNINITIALISED, Call, tensors_in

_INDEXED_WRITES = {*SCATTERS, "index_fill", "put"}
# These use only some elements of their operands.
_PICKS = {*_INDEXED_WRITES, "index", "index_select", "gather", "embedding", "where", "masked_fill", "tril", "triu"}
_RANDOM_FILLS = {"bernoulli", "cauchy", "geometric", "log_normal"}


def note_written_bytes(call: Call, outputs: list[torch.Tensor]) -> None:
    is_indexed = call.name in _INDEXED_WRITES and bool(call.targets) and not call.outs and _only_places(call)
    fills = call.replaces_target or (call.random and bool(call.targets) and call.name in _RANDOM_FILLS)
    read = call.read[is_indexed or fills :]
    for tensor in read:
        written.note_read(tensor, is_whole=call.name not in _PICKS)
    for target in call.targets:
        if is_indexed and not fills:
            indices = _indices_by_axis(call)
            written.note_write(target, is_certain=bool(indices), indices=indices)
        else:
            # An operator that works in place may keep an unwritten value, as `add_` does, or replace it.
            written.note_write(target, is_certain=not any(target is it for it in read))
    if call.name in UNINITIALISED and not call.targets:
        written.note_allocation(outputs[0])


def _indices_by_axis(call: Call) -> dict[int, Known]:
    """Empty for `scatter_` and `put_`, whose indices do not pick whole slices."""
    if call.name == "index_put":
        return {axis: call.known[id(it)] for axis, it in enumerate(call.args[1]) if it is not None}
    if call.name in ("index_copy", "index_fill") and call.args[0].dim():
        return {call.args[1] % call.args[0].dim(): call.known[id(call.args[2])]}
    return {}


def _only_places(call: Call) -> bool:
    """Whether an indexed write neither combines values with the old ones nor picks among those with a mask."""
    has_mask = any(tensor.dtype == torch.bool for tensor in tensors_in(call.given.get("indices")))
    return not (call.given.get("accumulate") or call.given.get("reduce") or has_mask)
