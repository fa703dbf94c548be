"""Gives each storage a mock address, and describes a launch's tensors and their known contents to the analysis."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kernellib.audit.capture.tensors import contents, simulated, written
from kernellib.audit.capture.tensors.bounds import Bounds, hull
from kernellib.audit.capture.tensors.contents import Known
from kernellib.audit.capture.tensors.names import choose_names, variable_names
from kernellib.audit.model.findings import Write
from kernellib.audit.model.ranges.varying import bounds_of
from kernellib.audit.model.records import Storage, TensorArgument, ValueRange

# Wider than any wrapped 32-bit offset reaches, so that a stray address never lands in a neighbour.
_SPACING = 2**38
_FIRST_ADDRESS = 2**46
_next_address = _FIRST_ADDRESS

Named = tuple[str, torch.Tensor]


class _View(NamedTuple):
    names: tuple[str, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Allocation(NamedTuple):
    address: int
    dtype: torch.dtype
    views: dict[int, _View]


_allocations: weakref.WeakKeyDictionary[torch.UntypedStorage, _Allocation] = weakref.WeakKeyDictionary()


@contextmanager
def unmocked() -> Iterator[None]:
    """Let the auditor's own code see meta tensors for what they are."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def storage_address(storage: torch.UntypedStorage, dtype: torch.dtype = torch.uint8) -> int:
    global _next_address
    if storage not in _allocations:
        _allocations[storage] = _Allocation(_next_address, dtype, {})
        _next_address += (bounds_of(storage.nbytes()).high // _SPACING + 2) * _SPACING
    return _allocations[storage].address


def address_of(tensor: torch.Tensor) -> int:
    return (
        storage_address(tensor.untyped_storage(), tensor.dtype) + int(tensor.storage_offset()) * tensor.element_size()
    )


def hand_out(tensor: torch.Tensor) -> int:
    """The tensor's address, for code that may pass it to a kernel as a number."""
    address = address_of(tensor)
    view = _View(variable_names(tensor), tensor.dtype, tuple(tensor.shape), tensor.stride())
    _allocations[tensor.untyped_storage()].views[address] = view
    return address


def pointed_at(words: Iterable[int], tensors: Sequence[Named]) -> list[Named]:
    """The other tensors that a kernel can reach: through an address among `words`, or in a table of addresses."""
    known = {address_of(tensor) for _, tensor in tensors}
    found = [view for word in dict.fromkeys(words) if word not in known and (view := _view_at(word))]
    names = choose_names([names for names, _ in found], [name for name, _ in tensors])
    reached = [(name, tensor) for name, (_, tensor) in zip(names, found, strict=True)]
    for name, tensor in [*tensors, *reached]:
        table = contents.known_of(tensor).sample if tensor.dtype in (torch.int64, torch.uint64) else None
        if table is not None:
            values = table.view(torch.int64).flatten()
            places = ((values >= _FIRST_ADDRESS) & (values < _next_address)).nonzero().flatten().tolist()
            reached += [(f"*{name}[{place}]", view[1]) for place in places if (view := _view_at(int(values[place])))]
    for _, tensor in reached:
        state = contents.state_of(tensor)
        if state.n_addresses_out and not state.has_capsule:
            state.n_addresses_out -= 1
    return reached


def _view_at(pointer: int) -> tuple[tuple[str, ...], torch.Tensor] | None:
    """The view whose address was handed out, or else the whole storage that `pointer` lies in."""
    if not _FIRST_ADDRESS <= pointer < _next_address:
        return None
    for storage, allocation in list(_allocations.items()):
        if 0 <= (offset := pointer - allocation.address) <= storage.nbytes():
            if view := allocation.views.get(pointer):
                tensor = torch.empty(0, dtype=view.dtype, device=storage.device)
                return view.names, tensor.set_(storage, offset // view.dtype.itemsize, view.shape, view.strides)
            names = tuple(name for view in allocation.views.values() for name in view.names)
            return names, torch.empty(0, dtype=allocation.dtype, device=storage.device).set_(storage)
    return None


def has_no_repeats(tensors: Sequence[Named]) -> bool:
    return any(source.without_repeats for _, tensor in tensors for source in contents.state_of(tensor).random_inputs)


def describe(
    tensors: Sequence[Named], cautious: bool
) -> tuple[tuple[TensorArgument, ...], tuple[TensorArgument, ...] | None]:
    """The arguments of a launch. If a range among them is only a bound, also the arguments with sampled contents."""
    storages = {storage_address(tensor.untyped_storage(), tensor.dtype): tensor for _, tensor in tensors}
    by_address = {address: _known_integers(tensor) for address, tensor in storages.items()}
    uses = Counter(source for known in by_address.values() for source in known.random_inputs)
    for source in uses:
        source.reached_a_kernel = True

    declared, sampled = {}, {}
    for address, tensor in storages.items():
        known = by_address[address]
        blank = Storage(address, tensor.untyped_storage().nbytes(), written=written.of(tensor, tensors))
        # Values are not free if two tensors come from one random input, or if Python has read its sample.
        free = all(
            uses[source] == 1 and source.read_at is None and not (cautious and source.without_repeats)
            for source in known.random_inputs
        )
        bounds = known.bounds if free or known.bounds is None else known.bounds.loosened()
        declared[address] = sampled[address] = replace(blank, values=_value_range(bounds, tensor.element_size()))
        if known.sample is not None and (known.exact or bounds is None or not bounds.attained):
            data = known.sample.view(torch.uint8).numpy().tobytes().ljust(blank.nbytes, b"\0")
            sampled[address] = replace(blank, contents=data)
            if known.exact:
                declared[address] = sampled[address]
    return _arguments(tensors, declared), _arguments(tensors, sampled) if sampled != declared else None


def _known_integers(tensor: torch.Tensor) -> Known:
    return Known() if tensor.is_floating_point() or tensor.is_complex() else contents.known_of(contents.whole(tensor))


def _value_range(bounds: Bounds | None, itemsize: int) -> ValueRange | None:
    if bounds is None:
        return None
    ordered = bounds.ordered and not bounds.constant
    attained = bounds.attained or bounds.constant
    return ValueRange(bounds.low, bounds.high, itemsize, bounds.step, attained, ordered, bounds.distinct)


def _arguments(tensors: Sequence[Named], storages: dict[int, Storage]) -> tuple[TensorArgument, ...]:
    return tuple(
        TensorArgument(
            name=name,
            storage=storages[storage_address(tensor.untyped_storage())],
            address=address_of(tensor),
            dtype=str(tensor.dtype).removeprefix("torch."),
            itemsize=tensor.element_size(),
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
        )
        for name, tensor in tensors
    )


def apply_writes(tensors: Sequence[Named], writes: Iterable[Write]) -> None:
    """Replace what was known about the storages that a kernel may have written."""
    storages = {storage_address(tensor.untyped_storage()): contents.whole(tensor) for _, tensor in tensors}
    for write in writes:
        elements = storages[write.storage_address]
        written.add(elements, write.written, tensors)
        if not write.only_reads:
            contents.overwrite(elements, _after(write, elements) if elements.dtype in contents.INTEGERS else Known())


def _after(write: Write, elements: torch.Tensor) -> Known:
    if write.contents:
        return Known(torch.frombuffer(bytearray(write.contents), dtype=elements.dtype, count=len(elements)), exact=True)
    if isinstance(write, simulated.SampledWrite):
        sample = torch.frombuffer(bytearray(write.sample), dtype=elements.dtype, count=len(elements))
        return Known(sample, bounds=_bounds_after(write, elements), random_inputs=write.random_inputs)
    return Known(bounds=_bounds_after(write, elements))


def _bounds_after(write: Write, elements: torch.Tensor) -> Bounds | None:
    stored = write.values
    if stored is None or stored.itemsize != elements.element_size():
        return None
    untouched = [] if write.complete else [contents.known_of(elements).range()]
    return contents.fitted(hull(Bounds(stored.low, stored.high, stored.step), *untouched), elements.dtype)
