"""Build launch records by hand: compile for a GPU that is not there, and invent the tensors."""

import dataclasses
import functools
import inspect
import itertools
import linecache
import time

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernellib.audit.checks.run import analyse
from kernellib.audit.model.records import Launch, SourceLine, Storage, TensorArgument, ValueRange
from kernellib.audit.ptx import parse

SITE = SourceLine("case.py", 1)
# A kernel that tests an address often lets all its threads store to one place, so these checks are left out.
BEYOND_ADDRESSES = ("shared-bounds", "barrier", "race", "uninitialised")
_POINTEES = {"float32": "fp32", "float16": "fp16", "int64": "i64", "int32": "i32", "int16": "i16", "int8": "i8"}
_POINTEES |= {"uint8": "u8"}
# Only so that a regression fails and does not hang.
_SECONDS = 120
_addresses = itertools.count(1 << 44, 1 << 44)


def tensor(size, dtype="float32", *, contents=None, values=None):
    itemsize = np.dtype(dtype).itemsize
    storage = Storage(next(_addresses) % (1 << 55) + (1 << 55), size * itemsize, contents, values)
    return TensorArgument("", storage, storage.address, dtype, itemsize, (size,), (1,))


def known(elements, dtype="int32"):
    array = np.asarray(elements, dtype)
    return tensor(array.size, dtype, contents=array.tobytes())


def ranged(size, low, high, dtype="int32", **details):
    """Every element may hold any of `low..high`."""
    return tensor(size, dtype, values=ValueRange(low, high, np.dtype(dtype).itemsize, **details))


@functools.cache
def _compile(kernel, signature, constants, options, capability):
    aligned = {(i,): [["tt.divisibility", 16]] for i, (_, type_) in enumerate(signature) if type_.startswith("*")}
    source = ASTSource(kernel, dict(signature), dict(constants), aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=dict(options))


def launch(kernel, grid, *arguments, num_warps=1, capability=90, **constants):
    """Like `kernel[grid](*arguments, **constants)`, except that integers are never specialised."""
    named = dict(zip(kernel.arg_names, arguments, strict=False))
    signature = {name: _type_of(argument) for name, argument in named.items()} | dict.fromkeys(constants, "constexpr")
    signature = tuple((name, signature[name]) for name in kernel.arg_names)
    compiled = _compile(kernel, signature, tuple(constants.items()), (("num_warps", num_warps),), capability)
    record = ptx_launch(compiled.asm["ptx"], grid, 32 * compiled.metadata.num_warps, **named)
    return dataclasses.replace(
        record, launcher="triton", ttir=compiled.asm["ttir"], compiler_manages_shared_memory=True
    )


def ptx_launch(ptx, grid, n_threads, **arguments):
    entry = parse(ptx).entry("")
    values = [getattr(argument, "address", argument) for argument in arguments.values()]
    padding = len(entry.parameters) - len(values)
    parameters = tuple(
        value.to_bytes(parameter.nbytes, "little", signed=True)
        for value, parameter in zip(values + [0] * padding, entry.parameters, strict=True)
    )
    tensors = tuple(dataclasses.replace(a, name=name) for name, a in arguments.items() if isinstance(a, TensorArgument))
    grid = (*np.atleast_1d(grid).tolist(), 1, 1)[:3]
    return Launch(entry.name, ptx, grid, (n_threads, 1, 1), parameters, (*arguments, *[""] * padding), tensors, SITE)


def _type_of(argument):
    if isinstance(argument, TensorArgument):
        return f"*{_POINTEES[argument.dtype]}"
    return "i32" if -(2**31) <= argument < 2**31 else "i64"


def analysed(record, skip=BEYOND_ADDRESSES, **options):
    return analyse(record, **{"deadline": time.monotonic() + _SECONDS} | options, skip=skip)


def assert_clean(record, skip=BEYOND_ADDRESSES):
    result = analysed(record, skip)
    assert result.verdict == "clean", (result.findings, result.gaps)
    return result


def first_fault(record, kind):
    result = analysed(record, [check for check in BEYOND_ADDRESSES if check != kind])
    assert result.verdict == "fault", (result.verdict, result.gaps)
    assert result.findings[0].kind == kind, result.findings[0]
    return result.findings[0]


def first_gap(record, skip=BEYOND_ADDRESSES):
    result = analysed(record, skip)
    assert result.verdict == "undecided", (result.verdict, result.findings)
    return result.gaps[0]


def blamed_text(finding):
    return linecache.getline(finding.file, finding.line).strip()


def line_with(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return first + next(i for i, line in enumerate(lines) if text in line)
