"""Pickles what cloudpickle cannot: Triton kernels, custom operators, compiled functions and CUDA tensors.

This module alone runs in the caller's process too. It installs nothing and imports neither torch nor Triton there.
"""

import importlib
import inspect
import sys
from types import FunctionType
from typing import Any

# A larger tensor travels as its shape.
_MOST_BYTES = 2**24
_COMPILED = "_torchdynamo_orig_callable"


def reduce(value: Any) -> tuple[Any, ...] | None:
    if _is(value, "triton.runtime.jit", "KernelInterface") or _is(value, "triton.runtime.jit", "JITCallable"):
        return _reduce_kernel(value)
    if _is(value, "torch._library.custom_ops", "CustomOpDef"):
        return _by_name(value, value._init_fn) or _reduce_operator(value)
    if _is(value, "torch._dynamo.eval_frame", "OptimizedModule"):
        return _compile, (value._orig_mod, _compile_options(value.dynamo_ctx))
    if isinstance(value, FunctionType) and _COMPILED in vars(value) and "_torchdynamo_disable" not in vars(value):
        context = inspect.getclosurevars(value).nonlocals["self"]
        return _by_name(value, value) or (_compile, (vars(value)[_COMPILED], _compile_options(context)))
    if _is(value, "torch._ops", "OpOverloadPacket"):
        return _operator_packet, tuple(value._qualified_op_name.split("::"))
    if _is(value, "torch._ops", "_OpNamespace"):
        return getattr, (sys.modules["torch"].ops, value.name)
    if _is(value, "torch._ops", "_Ops"):
        return _attribute, ("torch", "ops")
    if _is(value, "torch", "Tensor") and type(value).__name__ == "Tensor" and value.is_cuda:
        contents = value.detach().cpu() if value.nbytes <= _MOST_BYTES else None
        return _cuda_tensor, (tuple(value.shape), value.stride(), value.dtype, value.requires_grad, contents)
    return None


def interactive_operators() -> list[Any]:
    """The custom operators of a notebook or a script, which a case may name only through `torch.ops`."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return [definition for definition in definitions.values() if definition._init_fn.__module__ == "__main__"]


def _is(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and issubclass(type(value), getattr(sys.modules[module], name))


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _by_name(value: Any, function: Any) -> tuple[Any, ...] | None:
    module, name = function.__module__, function.__name__
    importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is value
    return (_attribute, (module, name)) if importable else None


def _reduce_kernel(kernel: Any) -> tuple[Any, ...]:
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    if reference := _by_name(kernel, function):
        return reference
    if _is(kernel, "triton.runtime.autotuner", "Heuristics"):
        return _construct, (type(kernel), {"fn": kernel.fn, "arg_names": kernel.arg_names, "values": kernel.values})
    if _is(kernel, "triton.runtime.autotuner", "Autotuner"):
        pruning = {"perf_model": kernel.perf_model, "top_k": kernel.configs_top_k}
        options = {
            name: getattr(kernel, name) for name in ("fn", "arg_names", "configs", "reset_to_zero", "restore_value")
        }
        options |= {"key": kernel.keys, "prune_configs_by": pruning | {"early_config_prune": kernel.early_config_prune}}
        options["pre_hook"] = kernel.pre_hook if kernel.user_defined_pre_hook else None
        options["post_hook"] = kernel.post_hook if kernel.user_defined_post_hook else None
        return _construct, (type(kernel), options)
    if _is(kernel, "triton.runtime.interpreter", "InterpretedFunction"):
        return _construct, (sys.modules["triton"].JITFunction, {"fn": kernel.fn, **kernel.kwargs})
    names = ("fn", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    return _construct, (type(kernel), {name: getattr(kernel, name) for name in names if hasattr(kernel, name)})


def _construct(kind: type, options: dict[str, Any]) -> Any:
    return kind(**options)


def _reduce_operator(definition: Any) -> tuple[Any, ...]:
    # The body comes last, as state, since a backward function may refer to the operator that it belongs to.
    body = (definition._init_fn, definition._backward_fn, definition._setup_context_fn)
    return (
        _new_operator,
        (definition._namespace, definition._name, definition._schema),
        body,
        None,
        None,
        _fill_operator,
    )


def _new_operator(namespace: str, name: str, schema: str) -> Any:
    return _attribute("torch._library.custom_ops", "CustomOpDef")(namespace, name, schema, lambda: None, ())


def _fill_operator(definition: Any, body: tuple[Any, Any, Any]) -> None:
    forward, backward, setup_context = body
    definition.register_kernel(None)(forward)
    if backward is not None:
        definition.register_autograd(backward, setup_context=setup_context)


def _compile_options(context: Any) -> dict[str, Any]:
    """Those arguments of `torch.compile` that decide which kernels it generates."""
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if not hasattr(backend, "dynamic"):
        # It came from `torch._dynamo.optimize`, which takes the compiler itself.
        return {"backend": backend}
    options = {"dynamic": backend.dynamic, "fullgraph": context.fullgraph}
    if backend.compiler_name == "inductor":
        return options | {"options": backend.config}
    return options | {"backend": backend.compiler_fn, **backend.kwargs}


def _compile(model: Any, options: dict[str, Any]) -> Any:
    return _attribute("torch", "compile")(model, **options)


def _operator_packet(namespace: str, name: str) -> Any:
    return getattr(getattr(_attribute("torch", "ops"), namespace), name)


def _cuda_tensor(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, requires_grad: bool, contents: Any
) -> Any:
    tensor = _attribute("torch", "empty_strided")(shape, strides, dtype=dtype, device="cuda")
    if contents is not None and 0 not in strides:
        tensor.copy_(contents)
    return tensor.requires_grad_(requires_grad)
