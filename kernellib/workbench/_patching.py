"""Puts edited definitions in place of a module's own for a while, with no cache left that knows only one of the two."""

import __future__

import gc
import hashlib
import importlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

from triton.runtime import jit
from triton.runtime.autotuner import Autotuner

from kernellib.ops._launch.operation import Operation
from kernellib.workbench._definitions import Definition, definitions_in, read

_ABSENT = object()
# For each constant that got another value, the names that were computed from it, and its own.
Spread = dict[str, set[str]]


@contextmanager
def patched(definitions: Sequence[Definition]) -> Iterator[Spread]:
    for definition in definitions:
        importlib.import_module(definition.module)
    packages = {definition.module.partition(".")[0] for definition in definitions}
    modules, kernels = _loaded(packages), []
    rebound: set[str] = set()
    try:
        with ExitStack() as undo:
            for definition in definitions:
                rebound |= _run(definition, _names_left_to(definition, definitions), undo)
            spread = {name: _recompute({name}, modules, definitions, undo) for name in rebound}
            # Triton's key on disk misses a constant that a kernel reads as `module.NAME`, but it covers a comment.
            digest = hashlib.sha256("".join(each.text for each in definitions).encode()).hexdigest()
            kernels = _kernels()
            for kernel in kernels:
                _set(kernel, _fresh_caches(kernel) | ({"_src": f"{kernel.src}# {digest}\n"} if rebound else {}), undo)
            _forget_plans(packages, definitions, undo)
            yield spread
    finally:
        # Whatever was first imported or compiled meanwhile has seen the edits alone.
        _recompute(rebound, [each for each in _loaded(packages) if each not in modules], (), ExitStack())
        known = set(map(id, kernels))
        for kernel in _kernels():
            if id(kernel) not in known:
                vars(kernel).update(_fresh_caches(kernel))
        _forget_plans(packages, definitions, ExitStack())


def is_cute(module: str) -> bool:
    """Whether it holds a CuTe DSL kernel, or the plan of one."""
    return "._cute" in module or "cutlass" in vars(importlib.import_module(module))


def _loaded(packages: set[str]) -> list[ModuleType]:
    return [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages and module]


def _kernels() -> list[Any]:
    """Any of them may call an edited helper."""
    found = [each for each in gc.get_referrers(jit.JITFunction) if type(each) is jit.JITFunction]
    return [each for each in found if "device_caches" in vars(each) and not each.module.startswith("triton.")]


def _fresh_caches(kernel: Any) -> dict[str, Any]:
    return {"hash": None, "used_global_vals": {}, "device_caches": defaultdict(kernel.create_binder)}


def _forget_plans(packages: set[str], definitions: Sequence[Definition], undo: ExitStack) -> None:
    edited = {definition.module for definition in definitions}
    edits_cute = any(map(is_cute, edited))
    for module in _loaded(packages | {"kernellib"}):
        for value in list(vars(module).values()):
            if type(value) is Operation:
                value._plans.clear()
            elif issubclass(type(value), Autotuner):
                _set(value, {"cache": {}}, undo)
            elif hasattr(type(value), "cache_clear") and value.__module__ == module.__name__:
                # A user's launcher may keep its plan in any cache. Ours keep only CuTe DSL's kernels in one.
                ours = module.__name__.startswith("kernellib.") and module.__name__ not in edited
                if not ours or (edits_cute and module.__name__.startswith("kernellib.ops.")):
                    value.cache_clear()


def _names_left_to(definition: Definition, edits: Sequence[Definition]) -> set[str]:
    """A later edit of a name outranks an earlier one, and any edit outranks the module."""
    later = edits[edits.index(definition) + 1 :] if definition in edits else edits
    return set(definition.names) - {name for each in later if each.module == definition.module for name in each.names}


def _recompute(
    names: set[str], modules: Sequence[ModuleType], edits: Sequence[Definition], undo: ExitStack
) -> set[str]:
    """Run again each statement that copied one of these constants: an import, a derived constant or a default."""
    reached, changed = set(names), set(names)
    while changed:
        statements = list(edits)
        for module in modules:
            file = getattr(module, "__file__", None) or ""
            source = read(file) if file.endswith(".py") else ""
            if any(name in source for name in changed):
                statements += definitions_in(source, file, module.__name__)
        stale, changed = [each for each in statements if each.reads_at_import & changed], set()
        for statement in stale:
            reached |= set(statement.names) - (statement.reads - reached if statement.is_import else set())
            if statement.is_import or not statement.reads_at_import & set(statement.names):
                wanted = _names_left_to(statement, edits)
                changed |= _run(statement, wanted & reached, undo)
    return reached


def _run(definition: Definition, wanted: set[str], undo: ExitStack) -> set[str]:
    """Run a statement in its module, and return the names that now stand for another object."""
    if not wanted:
        return set()
    module = sys.modules[definition.module]
    made: dict[str, Any] = {}
    if definition.values is not None:
        made.update(zip(definition.names, definition.values, strict=True))
    else:
        flags = __future__.annotations.compiler_flag if vars(module).get("annotations") is __future__.annotations else 0
        code = compile("\n" * (definition.line - 1) + definition.text, definition.file, "exec", flags)
        # From 3.7 on, Triton lists each kernel under its name.
        with patch.dict(getattr(jit, "_triton_jit_function_registry", {})):
            exec(code, vars(module), made)
    rebound = set()
    for name in wanted & made.keys():
        old, new = vars(module).get(name, _ABSENT), made[name]
        if old is new or is_same_constant(old, new):
            continue
        # A function changes in place, so that everyone who holds it gets the edit.
        if type(old) is type(new) and isinstance(new, jit.KernelInterface):
            _set(old, vars(new), undo)
        elif _are_plain_functions(old, new):
            _set(old, {each: getattr(new, each) for each in ("__code__", "__defaults__", "__kwdefaults__")}, undo)
        else:
            undo.enter_context(patch.object(module, name, new, create=True))
            rebound.add(name)
    return rebound


def _are_plain_functions(old: Any, new: Any) -> bool:
    plain = all(isinstance(each, FunctionType) and each.__closure__ is None for each in (old, new))
    return plain and old.__globals__ is new.__globals__


def is_same_constant(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old).__name__ == "constexpr":
        return is_same_constant(old.value, new.value)
    return old is new or (isinstance(old, int | float | str | tuple) and repr(old) == repr(new))


def _set(target: object, attributes: dict[str, Any], undo: ExitStack) -> None:
    for name, value in attributes.items():
        undo.callback(setattr, target, name, getattr(target, name, None))
        setattr(target, name, value)
