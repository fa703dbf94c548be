"""A launch that stands for those at every size of a part."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from kernellib.audit.model.ranges.parts import Tracker
from kernellib.audit.model.ranges.varying import Varying, bounds_of, polynomial_of
from kernellib.audit.model.records import Launch, TensorArgument, ValueRange


class VaryingParameter(bytes):
    """It has no bytes, so code that does not look for `number` takes the parameter for unknown."""

    number: Varying

    @classmethod
    def of(cls, number: Varying) -> Self:
        parameter = cls()
        parameter.number = number
        return parameter


@dataclass(frozen=True, kw_only=True)
class VaryingProgression(ValueRange):
    """Element i is `first + i * difference`, as in the offsets of requests that all have the searched length."""

    first: int
    difference: int


class SuspectSize(BaseException):
    """A check has a counterexample at this size. An ordinary run there confirms and explains it."""

    def __init__(self, size: int) -> None:
        self.size = size


@dataclass(frozen=True, kw_only=True)
class RangedLaunch(Launch):
    """Its grid, and the extents, shapes and strides of its tensors, may be `Varying`."""

    tracker: Tracker
    # By tensor, the ends of a range of values that depend on the size. Its `values` hold those at every size.
    value_limits: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The analysis notes here, by a storage's address, a size at which the launch may leave some of it unwritten.
    partly_written_at: dict[int, int] = field(default_factory=dict)


def over_the_part(launch: Launch, tracker: Tracker) -> RangedLaunch:
    tensors = tuple(map(_with_widest_values, launch.tensors))
    limits = {
        old.name: (values.low, values.high)
        for old, new in zip(launch.tensors, tensors, strict=True)
        if new is not old and (values := old.storage.values) is not None
    }
    given: dict[str, Any] = {it.name: getattr(launch, it.name) for it in fields(Launch)} | {"tensors": tensors}
    return RangedLaunch(**given, tracker=tracker, value_limits=limits)


def _with_widest_values(tensor: TensorArgument) -> TensorArgument:
    values = tensor.storage.values
    if values is None or not any(isinstance(it, Varying) for it in (values.low, values.high, values.step)):
        return tensor
    widest = replace(values, low=bounds_of(values.low).low, high=bounds_of(values.high).high)
    if isinstance(values.low, Varying) or isinstance(values.step, Varying):
        widest = replace(widest, step=1, ordered=False)
        if values.ordered or polynomial_of(values.low) == polynomial_of(values.high):
            widest = VaryingProgression(**vars(widest), first=values.low, difference=values.step * values.ordered)
    return replace(tensor, storage=replace(tensor.storage, values=widest))
