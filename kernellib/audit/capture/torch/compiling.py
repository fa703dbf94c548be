"""Lets `torch.compile` trace and compile a case as it would on the card.

The case runs under the mocks, before and after each graph break. Only the compiler itself runs without them, on
torch's own fake CUDA tensors.
"""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any

import torch
import torch._library.triton
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernellib.audit.capture import frames, patches, recording, unknown
from kernellib.audit.capture.tensors import contents
from kernellib.audit.capture.torch import cuda, modes, tracing_rules
from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.records import SourceLine

_RUN_EAGERLY = "the kernels that the same code launches without torch.compile"
_GIVEN_AN_UNKNOWN = "torch.compile would compile this code for a number that only a real run could give."
_KEPT_BETWEEN_SIZES = (
    "torch.compile keeps its code from one size to the next, as it does in one process. So it may compile for dynamic "
    "shapes, where an audit of one size compiles for that size. With dynamic=False it compiles for each size."
)
# One process serves every size of a search, and past this limit Dynamo would fall back on eager code in silence.
_MOST_RECOMPILATIONS = 2**20
_LONGEST_REASON = 300

# Why each function could not be compiled. A second try would take as long, and fail again.
_failures: weakref.WeakKeyDictionary[CodeType, str] = weakref.WeakKeyDictionary()
_first_compiled_in: weakref.WeakKeyDictionary[CodeType, weakref.ref[recording.Recording]] = weakref.WeakKeyDictionary()


def install() -> None:
    patches.wrap(torch, "compile", _compile)
    patches.wrap(torch, "_disable_dynamo", _disable_once_imported)
    patches.after_import("torch._dynamo", _patch_dynamo)


@contextmanager
def compiler_at_work() -> Iterator[None]:
    """Takes the mocks away, and leaves the case's own modes, such as its default device."""
    stack = _get_current_function_mode_stack()
    _set_function_modes(_without_the_mocks(stack))
    try:
        with _disable_current_modes(), torch._library.triton.set_wrap_triton_enabled(True):
            yield
    finally:
        _set_function_modes(stack)


def has_compiled() -> bool:
    return bool(_first_compiled_in or _failures)


def are_mocks_on() -> bool:
    return any(isinstance(mode, modes.Devices) for mode in _get_current_function_mode_stack())


def reason_for(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    text = " ".join(str(cause).split("\n\n")[0].split())[:_LONGEST_REASON].rstrip(".")
    return f"torch.compile could not compile this code without a GPU: {type(cause).__name__}: {text}."


def _compile(real: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """A function is handed over at its first call, since libraries decorate many and the compiler is slow to import."""
    if model is None:
        return functools.partial(_compile, real, **options)
    if isinstance(model, torch.nn.Module | type):
        return real(model, **options)
    compile_once = functools.cache(lambda: real(model, **options))

    @functools.wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return compile_once()(*args, **kwargs)

    # Where one compiled function calls another, Dynamo traces this in its place.
    vars(compiled)["_torchdynamo_inline"] = model
    return model if options.get("disable") else compiled


def _disable_once_imported(real: Callable[..., Any], function: Any = None, recursive: bool = True) -> Any:
    """torch's own would import the compiler, which takes seconds, only to switch it off."""
    if function is None:
        return functools.partial(_disable_once_imported, real, recursive=recursive)
    disabled = real(function, recursive)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


def _patch_dynamo(dynamo: ModuleType) -> None:
    from torch._subclasses import fake_tensor, meta_utils
    from torch.fx.experimental import proxy_tensor

    patches.wrap(dynamo.convert_frame.CatchErrorsWrapper, "__call__", _convert_frame)
    patches.wrap(meta_utils.MetaTensorDescriber, "describe_tensor", _describe_as_on_the_card)
    patches.replace(fake_tensor, "init_gpu_context", lambda device: None)
    patches.replace(fake_tensor.FakeTensorMode, "avoid_device_init", True)
    patches.replace(torch._C._dynamo.guards.RootGuardManager, "add_torch_function_mode_stack_guard", _guard_the_modes)
    patches.replace(dynamo.utils, "set_torch_function_mode_stack", _set_modes_and_keep_the_mocks)
    # The tracer would compute with the real contents of tensors up to this size, and copy them to the card.
    patches.replace(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1)
    dynamo.utils.common_constant_types.add(cuda.Properties)
    # In newer releases, `fullgraph=True` raises if nothing was compiled. The gap says why.
    if hasattr(dynamo.eval_frame, "set_fullgraph_compiled_frame_count"):
        patches.wrap(dynamo.eval_frame, "set_fullgraph_compiled_frame_count", lambda real, count: real(count) or 1)


def _convert_frame(real: Callable[..., Any], converter: Any, frame: Any, *rest: Any) -> Any:
    """Dynamo calls this for each Python frame that starts under a compiled function, and has no compiled code yet."""
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    code, run = frame.f_code, recording.current()
    with_its_callees = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    if code.co_filename.startswith(frames.AUDITOR):
        return ConvertFrameReturn(with_its_callees)
    has_unknowns = any(isinstance(it, unknown.Unknown) for it in tree_leaves(dict(frame.f_locals)))
    reason = _GIVEN_AN_UNKNOWN if has_unknowns and not torch._dynamo.trace_rules.check(code) else _failures.get(code)
    if reason is None:
        try:
            tracing_rules.install()
            with compiler_at_work(), _dynamo_settings():
                result = real(converter, frame, *rest)
        except UsageError:
            raise
        except Exception as error:
            reason = _failures[code] = reason_for(error)
        else:
            if result.guarded_code is not None and _first_compiled_in.setdefault(code, weakref.ref(run))() is not run:
                run.note(_KEPT_BETWEEN_SIZES)
            return result
    where = None if frames.is_machinery(code.co_filename) else SourceLine(code.co_filename, code.co_firstlineno)
    run.gap(reason, where, covered=_RUN_EAGERLY)
    # Dynamo must ask again at the next call, so that every run gets the gap.
    return ConvertFrameReturn(with_its_callees, apply_to_code=False)


def _dynamo_settings() -> Any:
    return torch._dynamo.config.patch(
        suppress_errors=False,
        recompile_limit=_MOST_RECOMPILATIONS,
        accumulated_recompile_limit=_MOST_RECOMPILATIONS,
        automatic_dynamic_local_pgo=False,
        automatic_dynamic_remote_pgo=False,
    )


def _describe_as_on_the_card(real: Callable[..., Any], describer: Any, tensor: Any, **options: Any) -> Any:
    description = real(describer, tensor, **options)
    if description.device.type != "meta" or torch._subclasses.fake_tensor.is_fake(tensor):
        return description
    return dataclasses.replace(description, device=modes.CUDA if contents.on_device(tensor) else torch.device("cpu"))


def _without_the_mocks(stack: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    return [mode for mode in stack if not isinstance(mode, modes.Devices)]


def _set_function_modes(stack: list[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in stack:
        torch._C._push_on_torch_function_stack(mode)


def _guard_the_modes(manager: Any, traced: list[TorchFunctionMode], *descriptions: Any) -> None:
    """Compiled code is valid under the modes that it was traced under, whether or not the mocks are there too."""

    def are_the_same(variables: Any) -> bool:
        return list(map(type, _without_the_mocks(_get_current_function_mode_stack()))) == list(map(type, traced))

    manager.add_lambda_guard(are_the_same, *descriptions)


def _set_modes_and_keep_the_mocks(stack: list[TorchFunctionMode]) -> None:
    """Compiled code calls this where its graph breaks inside `with torch.device(...)` or the like."""
    mocks = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, modes.Devices)]
    _set_function_modes([*stack, *mocks])
