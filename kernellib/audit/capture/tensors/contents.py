"""What is known about the contents of each storage.

A tensor "on the GPU" is a meta tensor. Its storage may have a sample, which is one possible set of contents on the CPU,
and bounds, which hold for every possible set. A CPU tensor's own bytes are its sample.
"""

import weakref
from dataclasses import dataclass, field, replace

import torch

from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors.bounds import BOOLEAN, Bounds, constant, hull
from kernellib.audit.model.ranges.varying import Varying

# Samples cost time at every size of a search. Two million integers hold an index for each token of a long context.
MOST_INTEGERS = 2**21
# Floats matter only for the indices that are chosen by comparing them.
MOST_FLOATS = 2**18

INTEGERS = {torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool}


@dataclass(frozen=True)
class Known:
    """What is known about the elements of one view."""

    sample: torch.Tensor | None = None
    # The sample is the only possibility.
    exact: bool = False
    bounds: Bounds | None = None
    random_inputs: frozenset[RandomInput] = frozenset()

    def range(self) -> Bounds | None:
        return _measure(self.sample) if self.exact and self.sample is not None else self.bounds


@dataclass
class StorageState:
    """What is known about one storage. By default that is nothing, as for uninitialised memory."""

    on_device: bool
    has_sample: bool = False
    # The sample of a meta storage.
    copy: torch.UntypedStorage | None = None
    exact: bool = False
    bounds: Bounds | None = None
    bounds_dtype: torch.dtype | None = None
    random_inputs: frozenset[RandomInput] = frozenset()
    # While a storage is filled piece by piece, true for each byte that is still unknown.
    holes: torch.Tensor | None = None
    # Replaced at each write.
    version: object = field(default_factory=object)
    # The fields from here on outlast a write, since `escapes` has handed the memory to code that may keep it.
    is_exported: bool = False
    # Other code may change these real bytes, so only reading them tells what they hold.
    is_shared: bool = False
    # Addresses from `data_ptr` that no recorded launch has taken yet.
    n_addresses_out: int = 0
    # A launch may have its address from a DLPack capsule, and then accounts for none of those.
    has_capsule: bool = False

    def forget(self) -> None:
        self.has_sample = self.exact = False
        self.copy = self.bounds = self.holes = None
        self.random_inputs, self.version = frozenset(), object()


_states: weakref.WeakKeyDictionary[torch.UntypedStorage, StorageState] = weakref.WeakKeyDictionary()


def state_of(tensor: torch.Tensor) -> StorageState:
    storage = tensor.untyped_storage()
    if storage not in _states:
        _states[storage] = StorageState(True) if tensor.is_meta else StorageState(False, has_sample=True, exact=True)
    return _states[storage]


def on_device(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and state_of(tensor).on_device


def is_shared(tensor: torch.Tensor) -> bool:
    """torch cannot resize a storage that it shares with NumPy or with a Python buffer."""
    return not tensor.is_meta and (state_of(tensor).is_shared or not tensor.untyped_storage().resizable())


def is_small(tensor: torch.Tensor) -> bool:
    n_elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    if isinstance(n_elements, Varying) or isinstance(tensor.numel(), Varying):
        return False
    limit = MOST_FLOATS if tensor.is_floating_point() and on_device(tensor) else MOST_INTEGERS
    return max(n_elements, tensor.numel()) <= limit


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every element of the tensor's storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def known_of(tensor: torch.Tensor) -> Known:
    state = state_of(tensor)
    if tensor.numel() == 0:
        return Known(torch.empty(tensor.shape, dtype=tensor.dtype), exact=True)
    has_holes = state.holes is not None and _holes_under(tensor, state.holes).any()
    if has_holes or state.is_exported or state.n_addresses_out:
        return Known(bounds=BOOLEAN if tensor.dtype == torch.bool else None)
    bounds = None if is_shared(tensor) else _bounds_of_view(tensor, state)
    sample = _sample_of(tensor, state)
    if (
        sample is None
        and bounds
        and bounds.distinct
        and tensor.dim() == 1
        and len(tensor) <= MOST_INTEGERS < len(whole(tensor))
    ):
        # A permutation that is too large for a sample may be the descending one, of which any slice is known.
        places = int(tensor.storage_offset()) + torch.arange(len(tensor)) * tensor.stride(0)
        sample = (bounds.high - places * bounds.step).to(tensor.dtype) if bounds.attained else None
    return Known(sample, state.exact, bounds, state.random_inputs)


def overwrite(tensor: torch.Tensor, known: Known) -> None:
    """Record that the elements of this view have changed. A CPU tensor already holds its new values."""
    if tensor.numel() == 0:
        return
    state = state_of(tensor)
    sample = known.sample if is_small(tensor) or not tensor.is_meta else None
    if _covers_storage(tensor):
        bounds = known.range() if sample is None else known.bounds
        state.forget()
        state.has_sample, state.exact = sample is not None, known.exact and sample is not None
        state.bounds = bounds if bounds is None or tensor.is_contiguous() else bounds.shuffled()
    else:
        _merge(tensor, state, replace(known, sample=sample, bounds=known.range()))
    state.bounds_dtype, state.version = tensor.dtype, object()
    state.random_inputs |= known.random_inputs
    if not state.has_sample:
        state.copy = None
    elif tensor.is_meta and sample is not None:
        if state.copy is None:
            state.copy = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8).untyped_storage()
        _view_on(state.copy, tensor).copy_(sample)


def _merge(tensor: torch.Tensor, state: StorageState, known: Known) -> None:
    blank = not state.has_sample and state.bounds is None
    if overlaps(tensor) or (blank and not is_small(tensor)):
        state.forget()
    elif known.sample is None and known.bounds is None:
        if blank or not is_small(tensor):
            state.forget()
        else:
            _set_holes(tensor, state, True)
    elif blank:
        state.has_sample, state.exact = known.sample is not None, known.exact and known.sample is not None
        state.bounds = known.bounds and known.bounds.shuffled()
        state.holes = torch.ones(tensor.untyped_storage().nbytes(), dtype=torch.bool)
        _set_holes(tensor, state, False)
    else:
        exact = state.exact and known.exact and known.sample is not None
        state.bounds = None if exact else hull(_bounds_of_storage(tensor, state), known.bounds)
        state.has_sample, state.exact = state.has_sample and known.sample is not None, exact
        if state.holes is not None:
            _set_holes(tensor, state, False)


def _set_holes(tensor: torch.Tensor, state: StorageState, unknown: bool) -> None:
    if state.holes is None:
        state.holes = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.bool)
    _holes_under(tensor, state.holes).fill_(unknown)
    if not state.holes.any():
        state.holes = None


def _holes_under(tensor: torch.Tensor, holes: torch.Tensor) -> torch.Tensor:
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return holes.as_strided((*tensor.shape, size), (*strides, 1), int(tensor.storage_offset()) * size)


def _view_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


def _sample_of(tensor: torch.Tensor, state: StorageState) -> torch.Tensor | None:
    if not state.has_sample or any(isinstance(it, Varying) for it in (*tensor.shape, tensor.storage_offset())):
        return None
    return tensor.detach() if state.copy is None else _view_on(state.copy, tensor)


def _bounds_of_storage(tensor: torch.Tensor, state: StorageState) -> Bounds | None:
    elements = whole(tensor)
    sample = _sample_of(elements, state)
    if sample is None or not state.exact:
        return state.bounds if state.bounds_dtype == tensor.dtype else None
    return _measure(sample if state.holes is None else sample[~_holes_under(elements, state.holes).any(-1)])


def _bounds_of_view(tensor: torch.Tensor, state: StorageState) -> Bounds | None:
    bounds = state.bounds if state.bounds_dtype == tensor.dtype else None
    if bounds is None:
        return BOOLEAN if tensor.dtype == torch.bool else None
    if bounds.ordered:
        first = int(tensor.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        low, high = (bounds.low + element * bounds.step for element in (first, last))
        if tensor.dim() == 1 and tensor.stride(0) > 0:
            return Bounds(low, high, bounds.step * tensor.stride(0), low == high, ordered=True)
        return Bounds(low, high, bounds.step, low == high, ordered=tensor.is_contiguous())
    return bounds.loosened() if overlaps(tensor) else bounds


def _measure(sample: torch.Tensor) -> Bounds | None:
    if sample.dtype not in INTEGERS or sample.numel() == 0:
        return None
    low, high = int(sample.min()), int(sample.max())
    return constant(low) if low == high else Bounds(low, high)


def overlaps(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _covers_storage(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes() and not overlaps(tensor)


def fitted(bounds: Bounds | None, dtype: torch.dtype) -> Bounds | None:
    """The bounds, if the type holds them. Values that wrapped on the way in are unknown."""
    if bounds is None or dtype not in INTEGERS:
        return None
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bounds if low <= bounds.low <= bounds.high <= high else None
