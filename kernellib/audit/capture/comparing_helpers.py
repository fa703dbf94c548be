"""Recognises a test's helper that can do nothing but return None or raise AssertionError.

Such a helper often lists the elements that differ, which needs their values. Since it has only those two outcomes, the
test can be run with each and the helper left out. The proof is about the helper's code, whatever it is called.
"""

import functools
import inspect
import itertools
import logging
import numbers
from collections.abc import Callable, Iterator
from dis import Instruction
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from kernellib.audit.capture import bytecode, unknown
from kernellib.audit.capture.tensors import host_reads

_CONSTANTS = (numbers.Number, str, type(None), torch.dtype)
_PACKAGES = {"torch", "numpy", "math", "logging", "warnings", "builtins", "_pytest"}
_BUILTINS = """AssertionError abs all any bool enumerate float format int isinstance len list max min print range repr
    reversed round sorted str sum tuple type zip"""
# With the methods that end in an underscore, these are how torch and NumPy launch kernels or change their arguments.
_HAVE_EFFECTS = """apply autograd backward compile copyto ctypes cuda data_ptr fill library manual_seed ops optim
    put resize set_default_device set_default_dtype set_grad_enabled untyped_storage"""
_CHANGES_STATE = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR", "IMPORT")


def abbreviated(value: Any) -> Callable[..., None] | None:
    """A replacement for `value` that need not be followed on unknown values, if it is such a helper."""
    if not isinstance(value, FunctionType) or not _only_compares(value):
        return None

    @functools.wraps(value)
    def compare(*args: Any, **kwargs: Any) -> None:
        given = (*args, *kwargs.values(), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        is_data = all(isinstance(it, (*_CONSTANTS, torch.Tensor, np.ndarray)) for it in given)
        if is_data and host_reads.has_unknown_values(given):
            unknown.may_raise(AssertionError("The values differ."))
        else:
            value(*args, **kwargs)

    return compare


@functools.cache
def _only_compares(function: FunctionType) -> bool:
    own = bytecode.instructions(function.__code__)
    returns_none = all(
        it.argval is None if it.opname == "RETURN_CONST" else _is_none(before) and not it.is_jump_target
        for before, it in itertools.pairwise(own)
        if it.opname.startswith("RETURN")
    )
    return returns_none and any(map(bytecode.loads_assertion_error, own)) and _has_no_effect(function, set())


def _is_none(instruction: Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and instruction.argval is None


def _has_no_effect(value: Any, seen: set[FunctionType]) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PACKAGES
    if not isinstance(value, FunctionType):
        return isinstance(value, (*_CONSTANTS, logging.Logger))
    if value in seen:
        return True
    seen.add(value)
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    if (
        value.__closure__
        or inspect.iscoroutinefunction(value)
        or not all(isinstance(it, _CONSTANTS) for it in defaults)
    ):
        return False
    return all(_is_harmless(it, value, seen) for it in _all_instructions(value.__code__))


def _is_harmless(instruction: Instruction, function: FunctionType, seen: set[FunctionType]) -> bool:
    name = instruction.argval
    if instruction.opname == "LOAD_GLOBAL":
        if name in function.__globals__:
            return _has_no_effect(function.__globals__[name], seen)
        return name in _BUILTINS.split()
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return not name.endswith("_") and name not in _HAVE_EFFECTS.split()
    if instruction.opname in ("KW_NAMES", "LOAD_CONST"):
        return not isinstance(name, tuple) or not {"out", "inplace"} & set(map(str, name))
    is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    return not is_in_place and not instruction.opname.startswith(_CHANGES_STATE)


def _all_instructions(code: CodeType) -> Iterator[Instruction]:
    for instruction in bytecode.instructions(code):
        # Python 3.11 leaves the names of keyword arguments unresolved.
        is_unresolved = instruction.opname == "KW_NAMES"
        yield instruction._replace(argval=code.co_consts[instruction.arg or 0]) if is_unresolved else instruction
        if isinstance(instruction.argval, CodeType):
            yield from _all_instructions(instruction.argval)
