"""Runs programs of one launch in Triton's interpreter."""

import inspect
import math
import operator
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from kernellib.ops._launch.interpreter import corrected_interpreter
from kernellib.ops._launch.packed_emulation import INSTRUCTIONS
from kernellib.stepping._arguments import Arguments
from kernellib.stepping._host import Host
from kernellib.stepping._integers import origin, tracking
from kernellib.stepping._language import Language
from kernellib.stepping._memory import Memory
from kernellib.stepping._program import MAX_STATEMENTS, Program
from kernellib.stepping._reductions import reduce_tiles, scan_tiles
from kernellib.stepping.access import Tensor
from kernellib.stepping.errors import SteppingError

Index = tuple[int, int, int]
# After this many programs, the length of the whole launch is estimated from theirs.
_SAMPLED_PROGRAMS = 8
# What `tl.dot` accepts on an NVIDIA card. The interpreter computes each of them in float32.
_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")


class Launch:
    def __init__(
        self, kernel: Any, grid: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], host: Host
    ) -> None:
        self._kernel = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn)
        self._host = host
        self.name: str = kernel.fn.__name__
        self.tensors: dict[str, Tensor] = {}
        # The other keywords are the compiler's options, such as `num_warps`.
        named = {name: value for name, value in keywords.items() if name in kernel.arg_names}
        try:
            bound = inspect.signature(kernel.fn).bind(*arguments, **named)
        except TypeError as error:
            raise SteppingError(f"{self.name} cannot be launched: {error}.") from None
        bound.apply_defaults()
        self._given = dict(bound.arguments)
        for hook in kernel.pre_run_hooks:
            hook(*arguments, **keywords)
        sizes = grid(dict(self._given)) if callable(grid) else grid
        if not isinstance(sizes, Sequence) or not 1 <= len(sizes) <= 3:
            raise SteppingError(f"The grid of {self.name} is {sizes!r}; expected a tuple of one to three sizes.")
        x, y, z = (*map(operator.index, sizes), 1, 1)[:3]
        self.grid: Index = (x, y, z)
        self.n_programs = math.prod(max(size, 0) for size in self.grid)

    def index(self, program: int | Sequence[int]) -> Index:
        """A program's place in the grid. A single number counts along the first axis fastest, as a GPU starts them."""
        if isinstance(program, Sequence):
            x, y, z = (*map(operator.index, program), 0, 0, 0)[:3]
            if len(program) <= 3 and all(0 <= at < size for at, size in zip((x, y, z), self.grid, strict=True)):
                return x, y, z
        elif 0 <= (number := operator.index(program)) < self.n_programs:
            return number % self.grid[0], number // self.grid[0] % self.grid[1], number // (self.grid[0] * self.grid[1])
        raise SteppingError(
            f"{self.name} has no program {program}. Its grid is {self.grid}, "
            f"which makes {self.n_programs:,} programs, counted from 0."
        )

    def run(self, program: Program, chosen: Sequence[Any] | None = None) -> Generator[Index, None, None]:
        """Run the chosen programs, or all, and yield the index of each when it has finished."""
        chosen = range(self.n_programs) if chosen is None else chosen
        builder, language = interpreter.interpreter_builder, Language(program)
        with self._host.set_aside(), corrected_interpreter() as patches:
            arguments = Arguments(self._kernel, self._given, self._host)
            self.tensors = {region.tensor.name: region.tensor for region in arguments.regions}
            _install(patches, language, program, Memory(program, self._host, arguments.regions))
            builder.set_grid_dim(*self.grid)
            for count, each in enumerate(chosen, start=1):
                index = self.index(each)
                builder.set_grid_idx(*index)
                program.start(index)
                with _explained(program):
                    language.call(self._kernel, **arguments.values)
                yield index
                if count == _SAMPLED_PROGRAMS and program.n_statements * len(chosen) > MAX_STATEMENTS * count:
                    raise SteppingError(
                        f"{self.name} has to run {len(chosen):,} programs of about {program.n_statements // count:,} "
                        f"statements each, and the interpreter stops at {MAX_STATEMENTS:,} statements a launch. "
                        "Use smaller sizes. Only the launch that is being recorded may have a grid of any size."
                    )


@contextmanager
def _explained(program: Program) -> Iterator[None]:
    try:
        yield
    except SteppingError:
        raise
    except Exception as error:
        raise program.error(f"{error or type(error).__name__}") from error


def _install(patches: ExitStack, language: Language, program: Program, memory: Memory) -> None:
    builder = interpreter.interpreter_builder
    # Triton patches the modules that it finds among a function's globals, and `tl` is among this module's.
    patches.callback(interpreter._patch_lang(_install).restore)
    methods: dict[str, Any] = tracking(builder, program.where) | memory.guards(builder)
    methods["create_inline_asm"] = partial(_inline_ptx, builder.create_inline_asm)
    # With this on, Triton would repeat each integer operation in 64 bits for an assertion that it then leaves out.
    methods["options"] = replace(builder.options, sanitize_overflow=False, allowed_dot_input_precisions=_PRECISIONS)
    patches.enter_context(patch.dict(vars(builder), methods))
    replacements: list[tuple[Any, str, Any]] = [
        (JITFunction, "__call__", lambda *given, **named: language.call(*given, **named)),
        (interpreter.InterpretedFunction, "__call__", lambda *given, **named: language.call(*given, **named)),
        (interpreter.ReduceOps, "generic_reduce", lambda *given: reduce_tiles(language, *given)),
        (interpreter.ScanOps, "generic_scan", lambda *given: scan_tiles(language, *given)),
    ]
    # Triton 3.6 has a handle for block pointers. Later versions build them from plain pointers.
    for name in ("TensorDescHandle", "BlockPointerHandle"):
        if handle := getattr(interpreter, name, None):
            replacements.append((handle, "materialize_pointers", _keeping_origin(handle.materialize_pointers)))
    for owner, name, replacement in replacements:
        patches.enter_context(patch.object(owner, name, replacement))


def _keeping_origin(real: Any) -> Any:
    def materialize(block: Any, *arguments: Any) -> Any:
        pointers, mask = real(block, *arguments)
        pointers.origin = origin(block.base)
        return pointers, mask

    return materialize


def _inline_ptx(real: Any, text: str, *rest: Any) -> Any:
    if text.lstrip().startswith("griddepcontrol"):
        # Launches never overlap here, so there is nothing to wait for.
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(np.zeros(1, np.int32), tl.int32))
    if text not in INSTRUCTIONS:
        raise NotImplementedError(
            f"the interpreter cannot run the inline PTX {' '.join(text.split())[:80]!r}. "
            "Write it with Triton's own operations to step it. The auditor reads PTX, and needs no such change."
        )
    return real(text, *rest)
