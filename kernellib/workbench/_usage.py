"""Notices whether a case uses each edit, whether it is interpreted, audited or run on a GPU."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from triton.runtime.jit import JITCallable, JITFunction

from kernellib.workbench._definitions import Definition
from kernellib.workbench._patching import Spread

# In the auditor's process, the method has a wrapper.
_COMPILED_LAUNCH = inspect.unwrap(JITFunction.run).__code__


def unwrapped(kernel: Any) -> Any:
    """The `@triton.jit` function under any autotuner or heuristics."""
    while not isinstance(kernel, JITCallable) and hasattr(type(kernel), "run") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def functions_reached(kernel: Any) -> list[Any]:
    """A kernel and every `@triton.jit` function that it may call, other than Triton's own."""
    found = [unwrapped(kernel)]
    for function in found:  # The list grows as helpers are found.
        names = function.fn.__code__.co_names
        values = [function.__globals__.get(name) for name in names]
        values += [vars(each).get(name) for each in values if isinstance(each, ModuleType) for name in names]
        for value in values:
            is_new = isinstance(value, JITCallable) and not any(value is each for each in found)
            if is_new and not value.__module__.startswith("triton."):
                found.append(value)
    return found


@contextmanager
def watching(changes: Mapping[str, Definition], spread: Spread) -> Iterator[dict[str, Definition]]:
    """Yields the changes that have not been used so far, by name. The watch ends as soon as there are none."""
    unused = {name: each for name, each in changes.items() if each.is_function or each.values or name in spread}
    modules = {each.module for each in unused.values()}
    packages = {name.partition(".")[0] for name in modules}
    seen: set[CodeType] = set()
    previous = sys.getprofile()

    def note(codes: Sequence[tuple[CodeType, dict[str, Any]]]) -> None:
        for code, namespace in codes:
            module, own_name = namespace.get("__name__", ""), code.co_qualname.partition(".")[0]
            holds_module = any(getattr(namespace.get(each), "__name__", None) in modules for each in code.co_names)
            read = {*code.co_names, own_name} if holds_module or module.partition(".")[0] in packages else set()
            for name, definition in list(unused.items()):
                if definition.is_function or name not in spread:
                    used = own_name == _function_name(definition, name) and (
                        module == definition.module or definition.values
                    )
                else:
                    used = bool(spread[name] & read)
                if used:
                    del unused[name]
        if not unused:
            sys.setprofile(previous)

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        if event != "call":
            return
        code = frame.f_code
        if code is _COMPILED_LAUNCH:
            kernel = frame.f_locals["self"]
        elif code not in seen:
            seen.add(code)
            kernel = unwrapped(frame.f_globals.get(code.co_name))
        else:
            return
        if isinstance(kernel, JITCallable):
            note([(each.fn.__code__, each.__globals__) for each in functions_reached(kernel)])
        else:
            note([(code, frame.f_globals)])

    if unused:
        sys.setprofile(on_event)
    try:
        yield unused
    finally:
        sys.setprofile(previous)


def _function_name(definition: Definition, name: str) -> str:
    return getattr(unwrapped(definition.values[0]), "__name__", name) if definition.values else name
