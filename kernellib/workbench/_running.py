"""Runs a case with a fixed seed and marked memory, and collects its calls, its variables and its outputs."""

import contextvars
import functools
import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from kernellib.audit import UsageError
from kernellib.ops import _modes
from kernellib.ops._launch.operation import Operation

# A byte of all ones is NaN in every floating-point type. The second mark tells an unwritten element from a true NaN.
FIRST_MARK, SECOND_MARK = 0xFF, 0x55
MOST_BYTES = 2**28
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# What an operation writes only for its own use. Its reference has no need of it.
_SCRATCH = ("partial",)


@dataclass
class Calls:
    """What a case did at its launches, other than launches that a library function made for it."""

    # Each makes one of its calls again, on the same tensors.
    replays: list[Callable[[], object]] = field(default_factory=list)
    launches_own_kernels: bool = False
    # The tensors that the library's functions wrote, by the name of the argument.
    written: dict[str, Tensor] = field(default_factory=dict)
    frame: FrameType | None = None
    # The variables that were asked for, and copies of them from before the first launch.
    variables: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Any] = field(default_factory=dict)
    variable_names: tuple[str, ...] = ()


@contextmanager
def noting_calls(case: Callable[..., Any], wanted: Collection[str] = ()) -> Iterator[Calls]:
    calls, code = Calls(), _code_of(case)
    real_operation, real_launch = Operation.__call__, JITFunction.run
    in_library = False

    def note(replay: Callable[[], object]) -> None:
        if not calls.replays:
            frame: FrameType | None = sys._getframe()
            while frame is not None and frame.f_code is not code:
                frame = frame.f_back
            variables = dict(frame.f_locals) if frame else {}
            calls.frame, calls.variable_names = frame, tuple(variables)
            calls.variables = {name: variables[name] for name in wanted if name in variables}
            calls.copies = {name: copy_of(name, value) for name, value in calls.variables.items()}
        # The context holds the back end that the case chose.
        calls.replays.append(functools.partial(contextvars.copy_context().run, replay))

    def operation(self: Operation[Any, Any], tensors: tuple[Any, ...], *rest: Any) -> None:
        nonlocal in_library
        note(lambda: real_operation(self, tensors, *rest))
        for argument, tensor in zip(self._traced._schema.arguments, tensors, strict=False):
            if tensor is not None and argument.alias_info is not None and argument.name not in _SCRATCH:
                name = argument.name + f" of call {len(calls.replays)}" * (argument.name in calls.written)
                calls.written[name] = tensor
        in_library = True
        try:
            real_operation(self, tensors, *rest)
        finally:
            in_library = False

    def launch(*arguments: Any, **keywords: Any) -> Any:
        if not in_library and not keywords["warmup"]:
            calls.launches_own_kernels = True
            note(lambda: real_launch(*arguments, **keywords))
        return real_launch(*arguments, **keywords)

    with patch.object(Operation, "__call__", operation), patch.object(JITFunction, "run", launch):
        yield calls


def _code_of(case: Any) -> CodeType | None:
    while inner := getattr(case, "__wrapped__", None) or getattr(case, "func", None):
        case = inner
    return getattr(case, "__code__", None) or getattr(type(case).__call__, "__code__", None)


def copy_of(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.numel() * value.itemsize > MOST_BYTES:
        raise UsageError(
            f"{name} has {value.numel() * value.itemsize / 1e9:,.2f} GB, which is too much to compare. Check values at "
            'a small size, and give the large one to the auditor, as in audit={"n": 2**31}.'
        )
    return value.detach().clone()


@contextmanager
def repeatable(mark: int, on_gpu: bool) -> Iterator[None]:
    """Every generator starts from the same seed and is put back afterwards, and `torch.empty` is filled with `mark`."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_gpu else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if on_gpu:
            torch.cuda.manual_seed(0)
        stack.enter_context(_Marking(mark))
        yield


class _Marking(TorchDispatchMode):
    def __init__(self, mark: int) -> None:
        super().__init__()
        self._mark = mark

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler at the first call, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _EMPTY and not result.is_meta:
            storage = result.untyped_storage()
            if 0 < storage.nbytes() <= MOST_BYTES:
                storage.fill_(self._mark == FIRST_MARK if result.dtype == torch.bool else self._mark)
        return result


@contextmanager
def on_the_reference() -> Iterator[None]:
    """The reference back end, whatever the case asks for. Its own choice goes to a variable that nothing reads."""
    with _modes.backend("reference"), patch.object(_modes, "chosen_backend", contextvars.ContextVar("unread")):
        yield
