"""What is known about the contents of each storage.

A tensor "on the GPU" is a meta tensor. Its shadow may hold a sample, which is one possible set of contents on the CPU,
and bounds, which hold for every possible set. A CPU tensor is its own sample, and needs no shadow while that is exact.
"""

import weakref
from dataclasses import dataclass, field, replace

import torch

from kernellib.audit.capture.bounds import BOOLEAN, Bounds, constant, hull
from kernellib.audit.capture.recording import Draw

# Samples cost time at every size of a search. Two million integers hold an index for each token of a long context.
MOST_INTEGERS = 2**21
# Floats matter only for the indices that are chosen by comparing them.
MOST_FLOATS = 2**18

INTEGERS = {torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool}


@dataclass(frozen=True)
class Facts:
    """What is known about the elements of one view."""

    sample: torch.Tensor | None = None
    # The sample is the only possibility.
    exact: bool = False
    bounds: Bounds | None = None
    draws: frozenset[Draw] = frozenset()

    def range(self) -> Bounds | None:
        return _measure(self.sample) if self.exact and self.sample is not None else self.bounds


@dataclass
class Shadow:
    """The default knows nothing, which is right for uninitialised memory."""

    on_device: bool
    has_sample: bool = False
    # The sample of a meta storage.
    copy: torch.UntypedStorage | None = None
    exact: bool = False
    bounds: Bounds | None = None
    bounds_dtype: torch.dtype | None = None
    draws: frozenset[Draw] = frozenset()
    # True for each byte that nothing else here describes, while a storage is filled piece by piece.
    holes: torch.Tensor | None = None
    # Replaced at each write.
    version: object = field(default_factory=object)

    def forget(self) -> None:
        self.has_sample = self.exact = False
        self.copy = self.bounds = self.holes = None
        self.draws, self.version = frozenset(), object()


_shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, Shadow] = weakref.WeakKeyDictionary()


def shadow_of(tensor: torch.Tensor) -> Shadow:
    storage = tensor.untyped_storage()
    if storage not in _shadows:
        _shadows[storage] = Shadow(True) if tensor.is_meta else Shadow(False, has_sample=True, exact=True)
    return _shadows[storage]


def on_device(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and shadow_of(tensor).on_device


def is_small(tensor: torch.Tensor) -> bool:
    n_elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    limit = MOST_FLOATS if tensor.is_floating_point() and on_device(tensor) else MOST_INTEGERS
    return max(n_elements, tensor.numel()) <= limit


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every element of the tensor's storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def facts_of(tensor: torch.Tensor) -> Facts:
    shadow = shadow_of(tensor)
    if tensor.numel() == 0:
        return Facts(torch.empty(tensor.shape, dtype=tensor.dtype), exact=True)
    if shadow.holes is not None and _holes_under(tensor, shadow.holes).any():
        return Facts(bounds=BOOLEAN if tensor.dtype == torch.bool else None)
    bounds = _bounds_of_view(tensor, shadow)
    sample = _sample_of(tensor, shadow)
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
    return Facts(sample, shadow.exact, bounds, shadow.draws)


def overwrite(tensor: torch.Tensor, facts: Facts) -> None:
    """Record that the elements of this view have changed. A CPU tensor already holds its new values."""
    if tensor.numel() == 0:
        return
    shadow = shadow_of(tensor)
    sample = facts.sample if is_small(tensor) or not tensor.is_meta else None
    if _covers_storage(tensor):
        bounds = facts.range() if sample is None else facts.bounds
        shadow.forget()
        shadow.has_sample, shadow.exact = sample is not None, facts.exact and sample is not None
        shadow.bounds = bounds if bounds is None or tensor.is_contiguous() else bounds.shuffled()
    else:
        _merge(tensor, shadow, replace(facts, sample=sample, bounds=facts.range()))
    shadow.bounds_dtype, shadow.version = tensor.dtype, object()
    shadow.draws |= facts.draws
    if not shadow.has_sample:
        shadow.copy = None
    elif tensor.is_meta and sample is not None:
        if shadow.copy is None:
            shadow.copy = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8).untyped_storage()
        _view_on(shadow.copy, tensor).copy_(sample)


def _merge(tensor: torch.Tensor, shadow: Shadow, facts: Facts) -> None:
    blank = not shadow.has_sample and shadow.bounds is None
    if _overlaps(tensor) or (blank and not is_small(tensor)):
        shadow.forget()
    elif facts.sample is None and facts.bounds is None:
        if blank or not is_small(tensor):
            shadow.forget()
        else:
            _set_holes(tensor, shadow, True)
    elif blank:
        shadow.has_sample, shadow.exact = facts.sample is not None, facts.exact and facts.sample is not None
        shadow.bounds = facts.bounds and facts.bounds.shuffled()
        shadow.holes = torch.ones(tensor.untyped_storage().nbytes(), dtype=torch.bool)
        _set_holes(tensor, shadow, False)
    else:
        exact = shadow.exact and facts.exact and facts.sample is not None
        shadow.bounds = None if exact else hull(_bounds_of_storage(tensor, shadow), facts.bounds)
        shadow.has_sample, shadow.exact = shadow.has_sample and facts.sample is not None, exact
        if shadow.holes is not None:
            _set_holes(tensor, shadow, False)


def _set_holes(tensor: torch.Tensor, shadow: Shadow, unknown: bool) -> None:
    if shadow.holes is None:
        shadow.holes = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.bool)
    _holes_under(tensor, shadow.holes).fill_(unknown)
    if not shadow.holes.any():
        shadow.holes = None


def _holes_under(tensor: torch.Tensor, holes: torch.Tensor) -> torch.Tensor:
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return holes.as_strided((*tensor.shape, size), (*strides, 1), int(tensor.storage_offset()) * size)


def _view_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


def _sample_of(tensor: torch.Tensor, shadow: Shadow) -> torch.Tensor | None:
    if not shadow.has_sample:
        return None
    return tensor.detach() if shadow.copy is None else _view_on(shadow.copy, tensor)


def _bounds_of_storage(tensor: torch.Tensor, shadow: Shadow) -> Bounds | None:
    elements = whole(tensor)
    sample = _sample_of(elements, shadow)
    if sample is None or not shadow.exact:
        return shadow.bounds if shadow.bounds_dtype == tensor.dtype else None
    return _measure(sample if shadow.holes is None else sample[~_holes_under(elements, shadow.holes).any(-1)])


def _bounds_of_view(tensor: torch.Tensor, shadow: Shadow) -> Bounds | None:
    bounds = shadow.bounds if shadow.bounds_dtype == tensor.dtype else None
    if bounds is None:
        return BOOLEAN if tensor.dtype == torch.bool else None
    if bounds.ordered:
        first = int(tensor.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        low, high = (bounds.low + element * bounds.step for element in (first, last))
        if tensor.dim() == 1 and tensor.stride(0) > 0:
            return Bounds(low, high, bounds.step * tensor.stride(0), low == high, ordered=True)
        return Bounds(low, high, bounds.step, low == high, ordered=tensor.is_contiguous())
    return bounds.loosened() if _overlaps(tensor) else bounds


def _measure(sample: torch.Tensor) -> Bounds | None:
    if sample.dtype not in INTEGERS or sample.numel() == 0:
        return None
    low, high = int(sample.min()), int(sample.max())
    return constant(low) if low == high else Bounds(low, high)


def _overlaps(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _covers_storage(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes() and not _overlaps(tensor)


def fitted(bounds: Bounds | None, dtype: torch.dtype) -> Bounds | None:
    """The bounds, if the type holds them. Values that wrapped on the way in are unknown."""
    if bounds is None or dtype not in INTEGERS:
        return None
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bounds if low <= bounds.low <= bounds.high <= high else None
