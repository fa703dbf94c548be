"""Notes the integers that Python reads back, and lets the auditor choose one of them in a later call of the case."""

from dataclasses import dataclass, field
from typing import Any

import torch

from kernellib.audit.capture.frames import user_line
from kernellib.audit.capture.tensors import contents, derivations
from kernellib.audit.model.counts import DRAWS, NUMBER, WHICH, Count, Draws
from kernellib.audit.model.derivations import Derivation
from kernellib.audit.model.ranges.varying import Varying


@dataclass
class _Call:
    which: Count | None = None
    number: Any = None
    draws: Draws | None = None
    # By the version of the storage and the place in it.
    read: dict[object, Count] = field(default_factory=dict)
    chosen: object = None
    # What the chosen count is, in terms of the random integers.
    derivation: Derivation | None = None


_call = _Call()
# Those of the call that has read most, since a case is called again for each way in which its truth tests can go.
_most_read: list[Count] = []


def begin_call(sizes: dict[str, Any]) -> dict[str, Any]:
    """Returns the sizes that are the case's own."""
    global _call
    _call = _Call(sizes.get(WHICH), sizes.get(NUMBER), sizes.get(DRAWS))
    return {name: size for name, size in sizes.items() if name not in (WHICH, NUMBER, DRAWS)}


def take_read() -> tuple[Count, ...]:
    """The counts that were read since the last time that this was asked."""
    found = tuple(_most_read)
    _most_read.clear()
    return found


def place_of_draws() -> Draws | None:
    return _call.draws


def relation() -> tuple[Derivation, Any] | None:
    """The chosen count, and the number that Python was given for it."""
    return None if _call.derivation is None else (_call.derivation, _call.number)


def note(tensor: torch.Tensor, sample: torch.Tensor | None) -> object:
    """Python reads these values, which are not certain. Returns what tells them from others."""
    if tensor.dtype not in contents.INTEGERS - {torch.bool}:
        return None
    bounds, key = contents.known_of(tensor).bounds, None
    numbers = (tensor.numel(), tensor.storage_offset(), *((bounds.low, bounds.high) if bounds else ()))
    if bounds is None or any(isinstance(it, Varying) for it in numbers) or tensor.numel() != 1:
        if sample is None:
            return None
        count = Count(user_line(), None, is_sampled=True)
    else:
        key = (contents.state_of(tensor).version, tensor.storage_offset(), tensor.dtype)
        values = range(bounds.low, bounds.high + 1, bounds.step)
        count = Count(user_line(), values, sample is not None, sample is not None and int(sample) == bounds.high)
    _add(key or count, count)
    return key


def note_a_shape() -> None:
    """A result's shape depends on the sample, as that of `nonzero` does."""
    count = Count(user_line(), None, is_sampled=True)
    _add(count, count)


def _add(key: object, count: Count) -> None:
    _call.read.setdefault(key, count)
    if len(_call.read) > len(_most_read):
        _most_read[:] = _call.read.values()


def chosen_number(tensor: torch.Tensor, sample: torch.Tensor | None) -> Any:
    """The number that the auditor has chosen for this element, or None."""
    key, which = note(tensor, sample), _call.which
    if key is None or which is None:
        return None
    if _call.chosen is None and _call.read[key] == which:
        _call.chosen, _call.derivation = key, derivations.of_element(tensor)
    return _call.number if key == _call.chosen else None
