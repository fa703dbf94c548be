"""Launches the Triton kernels of `torch.compile`, which have their own autotuner, through the recording driver."""

import functools
import linecache
from collections.abc import Callable
from types import ModuleType
from typing import Any

from triton import JITFunction

from kernellib.audit.capture import patches
from kernellib.audit.capture.compilers import triton_arguments, triton_autotune
from kernellib.audit.model import cells

_MOST_REGISTERS = 255


def install() -> None:
    patches.after_import("torch._inductor.runtime.triton_heuristics", _patch_launches)


def _patch_launches(module: ModuleType) -> None:
    patches.replace(module.triton_helpers, "set_driver_to_gpu", lambda: None)
    patches.wrap(module.CachingAutotuner, "__init__", _prepare_kernel)
    patches.wrap(module.CachingAutotuner, "_dynamic_scale_rblock", _with_smaller_blocks_too)
    patches.replace(module.CachingAutotuner, "run", _launch)


def _prepare_kernel(real: Callable[..., None], tuner: Any, *args: Any, **kwargs: Any) -> None:
    real(tuner, *args, **kwargs)
    if not tuner.custom_kernel:
        # Inductor asserts that each index is in range. A failure ends the process, so it must not count as a guard.
        tuner.inductor_meta["assert_indirect_indexing"] = False
    elif len(originals := _users_kernels(tuner.fn.src)) == 1:
        # Inductor copies the user's kernels into its own files, but a finding must name the user's line.
        (tuner.fn,) = originals
        return
    # Inductor's file goes with the audit. A name that lasts also lets the next audit find the kernel in the cache.
    file, name = tuner.fn.fn.__code__.co_filename, f"<{tuner.fn.__name__}, generated as {tuner.kernel_hash[:8]}>"
    cells.remember(name, linecache.getlines(file))
    for function in tuner.fn.fn.__globals__.values():
        if isinstance(function, JITFunction) and function.fn.__code__.co_filename == file:
            _rename_file(function, name)
    _rename_file(tuner.fn, name)


def _rename_file(function: JITFunction, name: str) -> None:
    function.fn.__code__ = function.fn.__code__.replace(co_filename=name)
    function.file_name = name


def _users_kernels(source: str) -> list[JITFunction]:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kernels = [
        it if isinstance(it, JITFunction) else getattr(it, "fn", None) for it in kernel_side_table.id_to_kernel.values()
    ]
    return list({id(it): it for it in kernels if isinstance(it, JITFunction) and it.src == source}.values())


def _with_smaller_blocks_too(real: Callable[[Any], None], tuner: Any) -> None:
    """Inductor adds a configuration to a reduction that takes many registers, and only ptxas knows how many."""
    for result in tuner.compile_results:
        result.kernel.n_regs = _MOST_REGISTERS
    real(tuner)


def _launch(tuner: Any, *args: Any, stream: int, benchmark_run: bool = False, **kwargs: Any) -> None:
    if not tuner.launchers:
        tuner.precompile()
    args = tuple(map(triton_arguments.lowered, args))
    launches = {str(it.config): functools.partial(it, *args, **kwargs, stream=stream) for it in tuner.launchers}
    triton_autotune.launch_each(tuner.fn, launches)
