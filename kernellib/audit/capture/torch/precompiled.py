"""Passes over an operator that has only compiled code, so that the launches after it are still audited."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from kernellib.audit.capture import frames, recording
from kernellib.audit.capture.tensors import contents, escapes, written
from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.operators import PassedOver, declaration_of

Mocked = Callable[[], AbstractContextManager[None]]
Tensors = dict[str, list[torch.Tensor]]


def pass_over(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], mocked: Mocked) -> Any:
    name = op._schema.name
    declaration = declaration_of(name)
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    arguments = {key: tensors for key, value in given.items() if (tensors := _tensors(value))}
    outputs = {key: arguments[key] for key in _written_arguments(op, list(arguments))}
    for tensor in _tensors(outputs):
        _forget(tensor)
    for tensor in _tensors({key: it for key, it in arguments.items() if key not in outputs}):
        written.note_read(tensor, is_whole=False)

    if declaration.stand_in is not None:
        with mocked():
            result = declaration.stand_in(*args, **kwargs)
    else:
        result = _shapes_of_results(op, args, kwargs, given, mocked)
    storages = [tensor.untyped_storage() for tensor in _tensors(arguments)]
    results = [it for it in _tensors(result) if not any(it.untyped_storage() is storage for storage in storages)]
    for place, tensor in enumerate(results):
        outputs["result" if len(results) == 1 else f"result_{place}"] = [tensor]
    if declaration.stand_in is None:
        # A fake implementation gives shapes alone, whatever it has filled them with.
        for tensor in _tensors(outputs):
            _forget(tensor)

    for output, values in declaration.ranges.items():
        if output not in outputs and output not in (argument.name for argument in op._schema.arguments):
            raise UsageError(f"{name} has no output called {output}. It has: {', '.join(outputs) or 'none'}.")
        # An optional argument may be absent, and a schema may fail to say that an argument is written.
        for tensor in (arguments | outputs).get(output, ()):
            _fill(tensor, values, f"{output} of {name}", mocked)
    declared = [f"{key} in {it[0]:,}..{it[-1]:,}" for key, it in declaration.ranges.items()]
    if declaration.stand_in is not None:
        declared.append(f"the stand-in {getattr(declaration.stand_in, '__name__', 'function')}")
    unknown = [key for key in outputs if key not in declaration.ranges and declaration.stand_in is None]
    where, listed = frames.user_line(), recording.current().passed_over
    if (entry := PassedOver(name, where.file, where.line, tuple(unknown), tuple(declared))) not in listed:
        listed.append(entry)
    return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written_arguments(op: OpOverload, tensors: list[str]) -> list[str]:
    """Nothing checks a schema. An operator that returns nothing must write something, even if nothing is marked."""
    marked = {it.name for it in op._schema.arguments if it.alias_info and it.alias_info.is_write}
    if not marked and (not op._schema.returns or op._schema.name.endswith("_")):
        return tensors
    return [name for name in tensors if name in marked]


def _forget(tensor: torch.Tensor) -> None:
    contents.overwrite(tensor, contents.Known())
    escapes.check_write(tensor)
    written.note_write(tensor, is_certain=True)


def _shapes_of_results(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], given: dict[str, Any], mocked: Mocked
) -> Any:
    by_alias = {frozenset(it.alias_info.before_set): it.name for it in op._schema.arguments if it.alias_info}
    aliases = [it.alias_info.before_set for it in op._schema.returns if it.alias_info and it.alias_info.is_write]
    if len(aliases) == len(op._schema.returns) and all(aliases):
        returned = tuple(given[by_alias[frozenset(alias)]] for alias in aliases)
        return returned if len(returned) > 1 else next(iter(returned), None)
    advice = "Give it a stand-in with audit.declare_operator."
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta"):
        recording.current().stop(f"The precompiled operator {op.name()} does not say what shapes it returns. {advice}")
    try:
        with mocked():
            return op.redispatch(DispatchKeySet(DispatchKey.Meta), *args, **kwargs)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        recording.current().stop(f"The fake implementation of {op.name()} gives no shapes: {cause}. {advice}")


def _fill(tensor: torch.Tensor, values: range, what: str, mocked: Mocked) -> None:
    if contents.fitted(contents.Bounds(values[0], values[-1]), tensor.dtype) is None:
        raise UsageError(f"{values} is declared for {what}, but its type is {tensor.dtype}.")
    with mocked(), torch.no_grad():
        if values.step == 1:
            tensor.random_(values.start, values.stop)
        else:
            tensor.copy_(torch.randint(len(values), tensor.shape, device=tensor.device) * values.step + values.start)
