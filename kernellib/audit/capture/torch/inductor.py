"""Has Inductor generate its Triton kernels for the card, without timing or storing anything."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernellib.audit.capture import frames, patches, recording
from kernellib.audit.capture.tensors import contents, memory
from kernellib.audit.capture.torch import compiling, modes
from kernellib.audit.model.errors import UsageError

_SETTINGS = {
    # Kernels must be compiled in this process, and launched by Triton from Python.
    "compile_threads": 1,
    "use_static_cuda_launcher": False,
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
    # No C++ is compiled, so there is no need to try which vector instructions the compiler has.
    "cpp.vec_isa_ok": False,
    # Nothing that was compiled for the auditor may be stored, and nothing stored may replace a compilation.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "bundled_autotune_remote_cache": False,
    # This times a matrix product with and without padding.
    "shape_padding": False,
}
_CHOSEN_BY_TIMING = "Inductor chooses this code's kernels by timing them, and that takes a GPU."


def install(folder: Path) -> None:
    """`folder` takes the place of the user's Inductor cache."""

    def private_cache() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    frames.add_generated_code(folder)
    for name, patch in {
        "runtime.cache_dir_utils": lambda module: patches.replace(module, "cache_dir", private_cache),
        "async_compile": lambda module: patches.replace(module.AsyncCompile, "cpp_pybinding", _host_kernel),
        "compile_fx": _patch_compilation,
        "graph": lambda module: patches.wrap(module.GraphLowering, "constant_name", _with_constants_on_the_card),
        "constant_folding": _patch_constant_folding,
        "select_algorithm": lambda module: patches.wrap(module.AlgorithmSelectorCache, "__call__", _choose_untimed),
    }.items():
        patches.after_import(f"torch._inductor.{name}", patch)


def _patch_compilation(module: ModuleType) -> None:
    patches.wrap(module, "compile_fx", _compile_graph)
    patches.wrap(module, "compile_fx_backward", _compile_backward)
    patches.wrap(module, "fx_codegen_and_compile", _generate_code)
    patches.replace(torch._C._dynamo.guards, "_empty_strided_cuda", _allocator("cuda"))
    for name in ("_empty_strided_cpu", "_empty_strided_cpu_pinned"):
        patches.replace(torch._C._dynamo.guards, name, _allocator("cpu"))


def _allocator(device: str) -> Callable[..., torch.Tensor]:
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _compile_graph(real: Callable[..., Any], graph: Any, *args: Any, config_patches: Any = None, **kwargs: Any) -> Any:
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    values = tree_leaves([(node.meta.get("example_value"), node.meta.get("val")) for node in graph.graph.nodes])
    tensors = [it for it in values if isinstance(it, torch.Tensor)]
    if tensors and all(it.device.type == "cpu" for it in tensors):
        # It launches nothing, and torch's own operators keep track of the values.
        return graph.forward
    theirs = {name: value for name, value in (config_patches or {}).items() if name not in _SETTINGS}
    with (
        config.patch(_SETTINGS),
        autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        return real(graph, *args, config_patches=theirs, **kwargs)


def _compile_backward(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The backward pass may be compiled as late as its first call, when it is too late to run the code eagerly."""
    if not compiling.are_mocks_on():
        return real(*args, **kwargs)
    try:
        with compiling.compiler_at_work(), torch._inductor.config.patch(_SETTINGS):
            return real(*args, **kwargs)
    except UsageError:
        raise
    except Exception as error:
        recording.current().stop(compiling.reason_for(error))


# Has an entry for each choice that was made without its timing.
_untimed: list[str] = []


def _choose_untimed(
    real: Callable[..., Any], cache: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any
) -> Any:
    usable = [choice for choice in choices if choice is not None]
    if len(usable) > 1:
        _untimed.append(name)
    return real(cache, name, usable[:1], *args, **kwargs)


def _generate_code(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Compiled code outlives the run that compiled it, so the code itself must leave the gap."""
    n_before = len(_untimed)
    graph = real(*args, **kwargs)
    if len(_untimed) > n_before or torch._inductor.config.coordinate_descent_tuning:
        call = graph.current_callable

        def call_with_a_gap(inputs: list[Any]) -> Any:
            recording.current().gap(_CHOSEN_BY_TIMING, covered="the first of its candidates")
            return call(inputs)

        graph.current_callable = call_with_a_gap
    return graph


def _host_kernel(compiler: Any, parameter_types: list[str], source: str) -> Callable[..., None]:
    """Stands for the C++ that Inductor generates for the CPU tensors of a graph. What it writes becomes unknown."""

    def run(*args: Any) -> None:
        with memory.unmocked():
            for kind, argument in zip(parameter_types, args, strict=True):
                if kind.endswith("*") and not kind.startswith("const"):
                    contents.overwrite(contents.whole(argument), contents.Known())

    return run


class _CopiesToTheCard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with modes.mocked() if func is torch.Tensor.to else nullcontext():
            return func(*args, **kwargs or {})


def _with_constants_on_the_card(real: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    with _CopiesToTheCard():
        return real(*args, **kwargs)


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def on_the_host(value: Any) -> Any:
            return torch.device("cpu") if isinstance(value, torch.device) else value

        return func(*map(on_the_host, args), **{name: on_the_host(it) for name, it in (kwargs or {}).items()})


def _patch_constant_folding(module: ModuleType) -> None:
    """Inductor finds the tensors that hold a single value by computing one element of each, on the card."""

    def fold(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _OnTheHost():
            return real(*args, **kwargs)

    patches.wrap(module.ConstantFolder, "run", fold)
