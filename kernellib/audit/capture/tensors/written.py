"""Follows which bytes of a `torch.empty` have been written.

One whose first use is a read stands for an input, and counts as wholly written from then on.
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from kernellib.audit.analysis.coverage.integer_sets import progressions
from kernellib.audit.capture import frames, recording
from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import contents
from kernellib.audit.capture.tensors.contents import Known
from kernellib.audit.model import regions
from kernellib.audit.model.cells import short_place
from kernellib.audit.model.regions import Region, TooManyBoxesError
from kernellib.audit.model.written import Source, Written, together

Named = Sequence[tuple[str, torch.Tensor]]


class _Integers(NamedTuple):
    """The contents that a storage had when a kernel read it to decide what to store."""

    version: object
    dtype: torch.dtype
    random_inputs: frozenset[RandomInput]


class _State(NamedTuple):
    # Its formulas name their sources by their places in `integers`.
    written: Written
    integers: tuple[_Integers, ...] = ()


# A storage that counts as wholly written has no entry.
_states: weakref.WeakKeyDictionary[torch.UntypedStorage, _State] = weakref.WeakKeyDictionary()


def note_allocation(tensor: torch.Tensor) -> None:
    if contents.on_device(tensor) and tensor.untyped_storage().nbytes():
        _states[tensor.untyped_storage()] = _State(Written())


def note_read(tensor: torch.Tensor, *, is_whole: bool) -> None:
    """torch has read every element of the view, or else some. What it makes of them counts as written."""
    state = _states.get(tensor.untyped_storage())
    if state is None or not tensor.numel():
        return
    if not state.written.possibly:
        add(tensor, None)
    elif is_whole and not _has_escaped(tensor):
        with contextlib.suppress(TooManyBoxesError):
            if regions.difference(_boxes(tensor, {}), state.written.possibly):
                where = frames.user_line()
                recording.current().note(
                    f"torch's own operator at {short_place(where.file, where.line)} takes a tensor with elements that "
                    "nothing wrote. Only the loads of kernels are checked, so its result counts as written."
                )


def note_write(tensor: torch.Tensor, *, is_certain: bool, indices: Mapping[int, Known] | None = None) -> None:
    """torch has written the view, or else may have written any of it. `indices` pick places along some of its axes."""
    if tensor.untyped_storage() not in _states:
        return
    picked = {axis: it for axis, it in (indices or {}).items() if not _is_permutation(it, tensor.shape[axis])}
    samples = {axis: it.sample for axis, it in picked.items() if it.exact and it.sample is not None}
    is_certain = (
        is_certain and len(samples) == len(picked) and (len(indices or ()) < 2 or len(picked) == len(indices or ()))
    )
    try:
        boxes = _boxes(tensor, samples)
    except TooManyBoxesError:
        boxes, is_certain = _everything(tensor), False
    add(tensor, Written.exactly(boxes) if is_certain else Written.within(boxes))


def _is_permutation(index: Known, size: int) -> bool:
    bounds, sample = index.bounds, index.sample
    is_whole = sample is not None and sample.numel() == size
    return is_whole and bounds is not None and bounds.distinct and (bounds.low, bounds.high) == (0, size - 1)


def _boxes(tensor: torch.Tensor, indices: Mapping[int, torch.Tensor]) -> Region:
    size = tensor.element_size()
    axes = [(stride * size, count) for stride, count in zip(tensor.stride(), tensor.shape, strict=True)]
    starts = np.array(int(tensor.storage_offset()) * size)
    for axis, index in indices.items():
        starts = starts + index.numpy().astype(np.int64) % max(tensor.shape[axis], 1) * axes[axis][0]
    whole = [it for axis, it in enumerate(axes) if axis not in indices]
    found = progressions(starts) if starts.size else ()
    return tuple(box for start, picked in found for box in regions.strided(start, size, (*whole, *picked)))


def add(tensor: torch.Tensor, more: Written | None, launched: Named = ()) -> None:
    """None stands for the whole storage. The formulas of `more` name tensors among those `launched`."""
    state = _states.pop(tensor.untyped_storage(), None)
    if state is None or more is None:
        return
    by_name, integers = dict(launched), list(state.integers)
    if any(source.tensor not in by_name for formula in more.formulas for source in formula.sources):
        more = more.without_formulas()

    def numbered(source: Source) -> Source:
        read = _integers(by_name[source.tensor])
        integers.extend([read] * (read not in integers))
        return source._replace(tensor=str(integers.index(read)))

    formulas = tuple(replace(it, sources=tuple(map(numbered, it.sources))) for it in more.formulas)
    written = replace(together([state.written, replace(more, formulas=formulas)]), notes=more.notes)
    if regions.left_over(_everything(tensor), written.surely):
        _states[tensor.untyped_storage()] = _State(written, tuple(integers))


def of(tensor: torch.Tensor, launched: Named) -> Written | None:
    """None if the storage is wholly written."""
    state = _states.get(tensor.untyped_storage())
    if state is None:
        return None
    if state.written.possibly and _has_escaped(tensor):
        return replace(Written.within(_everything(tensor)), surely=state.written.surely)
    present = {_integers(it): name for name, it in launched if not _has_escaped(it)} if state.integers else {}

    def named(source: Source) -> Source:
        read = state.integers[int(source.tensor)]
        # Integers that come from one random input, or that Python has read, cannot be chosen apart.
        others = [it.random_inputs for it in (*present, *state.integers) if it != read]
        is_tied = any(it.read_at or it.without_repeats for it in read.random_inputs)
        is_free = source.is_free and not is_tied and all(map(read.random_inputs.isdisjoint, others))
        return Source(present.get(read, f"an earlier launch's index {source.tensor}"), is_free)

    formulas = tuple(replace(it, sources=tuple(map(named, it.sources))) for it in state.written.formulas)
    return replace(state.written, formulas=formulas)


def _integers(tensor: torch.Tensor) -> _Integers:
    state = contents.state_of(tensor)
    return _Integers(state.version, tensor.dtype, state.random_inputs)


def _has_escaped(tensor: torch.Tensor) -> bool:
    """Whether code that is not followed has its address, and so may have written any of it."""
    state = contents.state_of(tensor)
    return state.is_exported or bool(state.n_addresses_out)


def _everything(tensor: torch.Tensor) -> Region:
    return regions.span(0, tensor.untyped_storage().nbytes())
