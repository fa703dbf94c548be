"""Follows which bytes of a `torch.empty` have been written.

One whose first use is a read stands for an input, and counts as wholly written from then on.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kernellib.audit.capture.tensors import contents
from kernellib.audit.model import regions
from kernellib.audit.model.regions import TooManyBoxesError, Written


def note_allocation(tensor: torch.Tensor) -> None:
    if contents.on_device(tensor) and tensor.untyped_storage().nbytes():
        contents.state_of(tensor).written = Written()


def note_read(tensor: torch.Tensor) -> None:
    state = contents.state_of(tensor)
    if state.written == Written() and tensor.numel():
        state.written = None


def note_write(tensor: torch.Tensor, *, is_certain: bool) -> None:
    """torch has written every element of the view, or else may have written any of them."""
    if contents.state_of(tensor).written is None:
        return
    size = tensor.element_size()
    axes = [(stride * size, count) for stride, count in zip(tensor.stride(), tensor.shape, strict=True)]
    try:
        boxes = tuple(regions.strided(int(tensor.storage_offset()) * size, size, axes))
    except TooManyBoxesError:
        boxes, is_certain = _everything(tensor), False
    add(tensor, Written(boxes if is_certain else (), boxes))


def add(tensor: torch.Tensor, more: Written | None) -> None:
    """None stands for the whole storage."""
    state = contents.state_of(tensor)
    if state.written is not None and more is not None:
        more = regions.together([state.written, more])
        state.written = more if regions.left_over(_everything(tensor), more.surely) else None
    else:
        state.written = None


def of(tensor: torch.Tensor) -> Written | None:
    """None if the storage is wholly written. Code that has its address may have written any of it."""
    state = contents.state_of(tensor)
    if state.written is not None and state.written.possibly and (state.is_exported or state.n_addresses_out):
        return replace(state.written, possibly=_everything(tensor))
    return state.written


def by_each(choices: Sequence[Written | None]) -> Written | None:
    """What is written whichever of these happens. A byte that one of them certainly skips counts as unwritten."""
    partial = list(dict.fromkeys(it for it in choices if it is not None))
    if not partial:
        return None
    surely, possibly = partial[0].surely, partial[0].possibly
    for other in partial[1:]:
        try:
            surely, possibly = (
                regions.intersection(surely, other.surely),
                regions.intersection(possibly, other.possibly),
            )
        except TooManyBoxesError:
            surely = ()
    # With nothing at all, the storage would pass for one that is yet to be used, and so for an input.
    return Written(surely, possibly or next((it.possibly for it in partial if it.possibly), ()))


def _everything(tensor: torch.Tensor) -> regions.Region:
    return regions.span(0, tensor.untyped_storage().nbytes())
