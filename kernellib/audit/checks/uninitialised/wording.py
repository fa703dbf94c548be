"""Describes a load of unwritten memory, or why one could not be ruled out."""

from dataclasses import replace

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import VERBS, gap, location_of, name_of
from kernellib.audit.checks.subject import View
from kernellib.audit.checks.uninitialised.memory import Memory
from kernellib.audit.checks.uninitialised.reading import UnwrittenRead
from kernellib.audit.model import regions
from kernellib.audit.model.findings import Assumption, Finding, Gap, Unwritten
from kernellib.audit.model.records import TensorArgument


def assumption(view: View, load: MemoryAccess, index: str) -> Assumption:
    source = location_of(load.instruction, view.launch).source
    statement = f"The values of {index} point only at elements of {load.tensor.name} that have been written."
    return Assumption(view.launch.kernel, source.file, source.line, statement)


def accumulator(view: View, update: MemoryAccess) -> Assumption:
    source = location_of(update.instruction, view.launch).source
    statement = (
        f"{update.tensor.name} is an input that already holds values. It comes from torch.empty, and this atomic "
        "update is its first use: if it is an accumulator, it needs torch.zeros."
    )
    return Assumption(view.launch.kernel, source.file, source.line, statement)


def unproved(memory: Memory, load: MemoryAccess, found: UnwrittenRead | None) -> Gap:
    if found is not None:
        reason = f"reads {_place(memory, found)}, which nothing wrote, but the value may be discarded"
    elif memory.unpredictable:
        reason = "may read what nothing wrote: it is filled at places that depend on values that are not followed"
    elif regions.left_over(memory.before.possibly, memory.before.surely):
        reason = "may read what nothing wrote: which of its elements were written before this launch is not known"
    else:
        reason = "may read what nothing wrote: no store is known to come first for each of its bytes"
    return gap(memory.view.launch, load.instruction, f"the {name_of(load)} {reason}")


def finding(memory: Memory, found: UnwrittenRead) -> Finding:
    access, tensor = found.access, found.access.tensor
    start = tensor.address - tensor.storage.address
    own = [box for store in memory.stores for box in memory.touched_by(store).possibly]
    boxes = regions.left_over(regions.span(0, memory.nbytes), [*memory.before.possibly, *own])
    if not any(found.byte in box for box in boxes):
        boxes = regions.at_least([*boxes, *regions.span(found.byte, found.byte + tensor.itemsize)])
    moved = tuple(box.moved(-start) for box in boxes)
    unwritten = Unwritten(memory.shared, found.byte - start, moved, tensor.itemsize, tensor.shape, tensor.strides)
    writer = "no thread of the block has written" if memory.shared else "nothing has written"
    message = f"This line {VERBS[access.operation]} {_place(memory, found)}, which {writer}, and the value is used."
    if memory.shared:
        advice = "Shared memory holds what an earlier block left. Fill it first, or guard the load as the store is."
    else:
        advice = (
            f"{tensor.name} comes from torch.empty and is only partly written. Check the grid and the mask of the "
            "kernel that fills it, mask this load, or allocate it with torch.zeros."
        )
    described = memory.view.explainer.access("uninitialised", access, found.replay)
    return replace(described, message=message, advice=advice, unwritten=unwritten)


def _place(memory: Memory, found: UnwrittenRead) -> str:
    tensor = found.access.tensor
    offset = found.byte - (tensor.address - tensor.storage.address)
    if memory.shared:
        return f"byte {offset:,} of {tensor.name}"
    index = _index_of(offset // tensor.itemsize, tensor)
    return f"element {offset // tensor.itemsize:,} of {tensor.name}" if index is None else f"{tensor.name}{index}"


def _index_of(element: int, tensor: TensorArgument) -> list[int] | None:
    """The element's index in a view of several axes, if the view has it."""
    index = [0] * len(tensor.shape)
    for axis in sorted(range(len(index)), key=lambda axis: -tensor.strides[axis]):
        if tensor.shape[axis] > 1 and tensor.strides[axis] > 0:
            index[axis], element = divmod(element, tensor.strides[axis])
    is_inside = element == 0 and all(0 <= it < size for it, size in zip(index, tensor.shape, strict=True))
    return index if is_inside and len(index) > 1 else None
