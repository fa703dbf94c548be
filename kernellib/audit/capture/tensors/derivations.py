"""Remembers how torch computed each tensor of integers, so that a launch knows how its tensors depend on each other."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from kernellib.audit.analysis.symbolic.derived import bounds_of, settled
from kernellib.audit.analysis.symbolic.expression import expression_pool
from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import contents, layouts
from kernellib.audit.capture.tensors.bounds import BOOLEAN, Bounds, constant
from kernellib.audit.capture.tensors.derivation_rules import ARITHMETIC, CASTS, RULES, Elements, truth
from kernellib.audit.model.derivations import Derivation, Draw, Operation, draws_in
from kernellib.audit.model.ranges.varying import Varying
from kernellib.audit.model.records import Launch

# A longer history is dropped, and the tensor then counts as a draw of its own, within its bounds.
_MOST_OPERATIONS = 300
# The first operand of these gives only the shape.
_OVERWRITES = ("copy", "fill")
# These operands choose elements, and keep their own types.
_SELECTORS = {"where": 0, "masked_fill": 1, "gather": 2, "index_select": 2, "index": 1, "index_put": 1}
# With each reduction, the operation that holds an element within its result.
_EXTREMES: dict[str, Operation] = {"max": "min", "amax": "min", "min": "max", "amin": "max"}


class _Limit(NamedTuple):
    """A number is the largest or smallest of the first `length` of `values`, so clamping them to it changes none."""

    values: Derivation
    length: int
    clamp: Operation


@dataclass(frozen=True, eq=False)
class _Source:
    """What a storage held that no rule describes. It becomes a `Draw` at a launch."""

    length: int
    bounds: Bounds
    random_inputs: frozenset[RandomInput]
    limit: _Limit | None = None


class _Entry(NamedTuple):
    version: object
    dtype: torch.dtype
    values: Derivation


_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] = weakref.WeakKeyDictionary()


def follow(op: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[[], Any]) -> Any:
    """Calls `run`, which runs the operator, and notes what its result is made of."""
    leaves = tree_leaves((args, kwargs))
    tensors = [it for it in leaves if isinstance(it, torch.Tensor)]
    if name not in (*RULES, *_EXTREMES) or not all(map(_can_follow, tensors)) or all(map(_is_exact, tensors)):
        return run()
    if name in _EXTREMES:
        return _follow_extreme(tensors[0], _EXTREMES[name], run()) if len(tensors) == 1 else run()
    if not all(_is_integer(it, name) for it in leaves if isinstance(it, int | float | complex | torch.SymInt)):
        return run()
    if name in ("index", "index_put") and any(it is not None and it.dtype == torch.uint8 for it in args[1]):
        # torch takes such an index for a mask.
        return run()
    options = {key: value for key, value in kwargs.items() if key != "out"}
    target = kwargs.get("out", args[0]) if op._schema.is_mutable else None
    if target is not None and (contents.overlaps(target) or not target.numel()):
        return run()
    read = (None, *args[1:]) if name in _OVERWRITES else args
    operands, named = tree_map(_operand, (read, options))
    before = None if target is None else (_of_storage(target), len(contents.whole(target)))
    result = run()
    if not isinstance(result, torch.Tensor) or not _can_follow(result) or not result.numel() or _is_exact(result):
        return result
    if _is_exact_arithmetic(name, read, options, (operands, named), result):
        values = RULES[name](tuple(result.shape), *operands, **named)
        if values is not None:
            _store(result, truth(values) if name in CASTS and result.dtype == torch.bool else values, before)
    return result


def _follow_extreme(operand: torch.Tensor, clamp: Operation, result: Any) -> Any:
    """The maximum or minimum of a whole tensor is a draw of its own, which bounds that tensor's elements."""
    if not isinstance(result, torch.Tensor) or result.numel() != 1 or _is_exact(result):
        return result
    state, limit = contents.state_of(result), _Limit(_operand(operand).values, operand.numel(), clamp)
    with expression_pool():
        low, high = bounds_of(_with_loose_draws(limit.values), limit.length)
    if state.bounds is not None and (low > state.bounds.low or high < state.bounds.high):
        state.bounds = Bounds(max(low, state.bounds.low), min(high, state.bounds.high))
    if state.bounds is not None and not state.bounds.constant:
        # Some element must equal it, which a counterexample could ignore.
        source = _Source(1, state.bounds.loosened(), state.random_inputs, limit)
        _store(result, Derivation("draw", data=source), None)
    return result


def _limited(values: Derivation, source: _Source) -> Derivation:
    assert source.limit is not None
    if values != source.limit.values:
        return replace(values, args=tuple(_limited(argument, source) for argument in values.args))
    extreme, length = layouts.at(Derivation("draw", data=source), layouts.number(0)), source.limit.length
    clamped = layouts.apply(source.limit.clamp, values, extreme)
    is_whole = values.op == "draw" and values.data.length == length
    return clamped if is_whole else layouts.joined(clamped, length, layouts.shifted(values, length))


def _is_integer(number: Any, name: str) -> bool:
    """Padding arrives as a float. Any other operator would compute with one in floating point."""
    return type(number) in (int, bool) or (name == "constant_pad_nd" and type(number) is float and number.is_integer())


def _can_follow(tensor: torch.Tensor) -> bool:
    """Memory that other code has may change at any time."""
    if tensor.dtype not in contents.INTEGERS:
        return False
    state = contents.state_of(tensor)
    ends = (state.bounds.low, state.bounds.high, state.bounds.step) if state.bounds else ()
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes(), *ends)
    if any(isinstance(number, Varying) for number in numbers):
        return False
    return not (state.is_exported or state.n_addresses_out or (contents.is_shared(tensor) and not state.exact))


def _is_exact(tensor: torch.Tensor) -> bool:
    state = contents.state_of(tensor)
    return state.exact and state.holes is None


def _whole_range(dtype: torch.dtype) -> Bounds:
    return BOOLEAN if dtype == torch.bool else Bounds(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _operand(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return int(value) if type(value) is float else value
    known, shape = contents.known_of(value), tuple(value.shape)
    if not value.numel():
        return Elements(layouts.number(0), shape, 0, 0)
    if known.exact and known.sample is not None:
        values = layouts.listed(known.sample.numpy())
    else:
        values = layouts.viewed(_of_storage(value), int(value.storage_offset()), shape, value.stride())
    bounds = known.range() or _whole_range(value.dtype)
    return Elements(values, shape, bounds.low, bounds.high, value.dtype == torch.bool)


def _of_storage(tensor: torch.Tensor) -> Derivation:
    storage, state = tensor.untyped_storage(), contents.state_of(tensor)
    entry = _entries.get(storage)
    if entry is not None and (entry.version, entry.dtype) == (state.version, tensor.dtype) and not _is_exact(tensor):
        return entry.values
    elements = contents.whole(tensor)
    known = contents.known_of(elements)
    bounds = known.bounds or _whole_range(tensor.dtype)
    if known.exact and known.sample is not None:
        return layouts.listed(known.sample.numpy())
    if bounds.ordered or bounds.constant:
        steps = layouts.apply("mul", layouts.POSITION, bounds.step)
        values = layouts.number(bounds.low) if bounds.constant else layouts.apply("add", steps, bounds.low)
    else:
        values = Derivation("draw", data=_Source(len(elements), bounds, state.random_inputs))
    _entries[storage] = _Entry(state.version, tensor.dtype, values)
    return values


def _is_exact_arithmetic(
    name: str, args: Sequence[Any], options: Mapping[str, Any], operands: tuple[Any, Any], result: torch.Tensor
) -> bool:
    """Whether no value was cut, on its way into the type in which torch computes or into that of the result."""
    if name in CASTS and result.dtype == torch.bool:
        return True
    if name in ARITHMETIC:
        # The range of an exact result is measured, and so says nothing of a wrap.
        is_measured = all(_is_exact(it) for it in args if isinstance(it, torch.Tensor))
        if result.dtype == torch.bool or is_measured or contents.known_of(result).range() is None:
            return False
    data = [
        [argument for place, argument in enumerate(positional) if place != _SELECTORS.get(name)] + [named]
        for positional, named in ((args, options), operands)
    ]
    tensors = [it for it in tree_leaves(data[0]) if isinstance(it, torch.Tensor)]
    ranges = [Bounds(it.low, it.high) for it in tree_leaves(data[1]) if isinstance(it, Elements)]
    if name not in _TAKE_SIZES:
        ranges += [constant(it) for it in tree_leaves(data[1]) if isinstance(it, int)]
    elif name == "constant_pad_nd":
        ranges += map(constant, operands[0][2:])
    dtypes = [result.dtype] * (result.dtype != torch.bool or name not in _COMPARISONS)
    if name not in (*CASTS, *_TAKE_SIZES):
        # A number or a tensor without axes takes the type of the others.
        with_axes = [it.dtype for it in tensors if it.dim()] or [it.dtype for it in tensors]
        with_axes = [it for it in with_axes if it != torch.bool]
        dtypes += [functools.reduce(torch.promote_types, with_axes)] if with_axes else []
    return all(contents.fitted(bounds, dtype) for bounds in ranges for dtype in dtypes)


_COMPARISONS = {"ge", "le", "lt", "gt", "eq", "ne", "logical_not", "logical_and", "logical_or", "logical_xor"}
# The numbers among the arguments of these are sizes and axes.
_TAKE_SIZES = {"cat", "stack", "constant_pad_nd", "roll", "flip", "repeat", "gather", "index_select", "sum", "cumsum"}


def _store(result: torch.Tensor, values: Derivation, before: tuple[Derivation, int] | None) -> None:
    old, length = before or (layouts.number(0), result.numel())
    if length == len(contents.whole(result)):
        values = layouts.overwritten(old, length, values, int(result.storage_offset()), result.shape, result.stride())
        if values.size <= _MOST_OPERATIONS:
            _entries[result.untyped_storage()] = _Entry(contents.state_of(result).version, result.dtype, values)


def of_element(tensor: torch.Tensor) -> Derivation | None:
    """The value of a tensor with one element, at any position."""
    return layouts.at(_operand(tensor).values, layouts.number(0)) if _can_follow(tensor) else None


def settled_value(tensor: torch.Tensor) -> int | None:
    """The value of a tensor with one element, if its derivation shows that no draw changes it."""
    entry = _entries.get(tensor.untyped_storage())
    if entry is None or entry.values.op == "draw" or (values := of_element(tensor)) is None:
        return None
    with expression_pool():
        return settled(_with_loose_draws(values))


def _with_loose_draws(values: Derivation) -> Derivation:
    sources: list[_Source] = draws_in([values])
    return values.with_draws(lambda it: Draw(sources.index(it), it.length, it.bounds.low, it.bounds.high))


def added_to(
    launch: Launch, tensors: Sequence[tuple[str, torch.Tensor]], count: tuple[Derivation, int] | None = None
) -> Launch | None:
    """The launch with a derivation for each storage of integers. None unless that tells more than the ranges do.

    `count` is an element that Python has read, with the number that it got.
    """
    views = [(argument.storage, tensor) for argument, (_, tensor) in zip(launch.tensors, tensors, strict=True)]
    # A storage that is read as two types has no one derivation.
    n_types = Counter(address for address, _ in {(storage.address, tensor.dtype) for storage, tensor in views})
    found = {
        storage.address: _of_storage(tensor)
        for storage, tensor in views
        if _can_follow(tensor) and storage.nbytes and storage.contents is None and n_types[storage.address] == 1
    }
    for source in draws_in([*found.values(), *(count[:1] if count else ())]):
        if source.limit is not None:
            found = {address: _limited(values, source) for address, values in found.items()}
    varying = [it for it in found.values() if it.op != "number"]
    if count is not None and set(draws_in(varying)).isdisjoint(draws_in(count[:1])):
        count = None
    varying += count[:1] if count else ()
    if all(it.op == "draw" for it in varying) and len(set(varying)) == len(varying):
        return None
    sources: list[_Source] = draws_in(varying)
    uses = Counter(it for source in sources if source.bounds.attained for it in source.random_inputs)

    def draw(source: _Source) -> Draw:
        bounds = source.bounds
        # Values are not free if two sources come from one random input, or if Python has read its sample.
        is_free = all(uses[it] == 1 and it.read_at is None and not it.without_repeats for it in source.random_inputs)
        details = (bounds.low, bounds.high, bounds.step, bounds.attained and is_free, bounds.distinct)
        return Draw(sources.index(source), source.length, *details)

    derived = {address: values.with_draws(draw) for address, values in found.items()}
    storages = [replace(it.storage, derivation=derived.get(it.storage.address)) for it in launch.tensors]
    arguments = tuple(replace(it, storage=new) for it, new in zip(launch.tensors, storages, strict=True))
    return replace(launch, tensors=arguments, count=count and (count[0].with_draws(draw), count[1]))
