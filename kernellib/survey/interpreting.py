"""Runs a survey's faulty Triton kernels in Triton's interpreter, on both sides of each threshold. It needs no GPU.

python -m kernellib.survey.interpreting FILE.toml RESULT.json    Leaves out the faults that a GPU has confirmed.

The auditor's mocks run the host code, but its analysis has no part in this. No memory is touched: each access is
compared with its tensor's storage. Floats read as zero, only the programs at the grid's ends are run, and
long loops are cut short. So a stray access confirms a fault, but "in bounds" is only a sample.
"""

import contextlib
import inspect
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from kernellib.audit.api import DEFAULT_ARCH, check, find_case
from kernellib.survey.plan import locate, read_plan

IN_BOUNDS, NOT_RUN = "in bounds", "not run"
# Storages lie this far apart, so that a wrong address is still nearest to its own.
_SPACING = 2**48
# An axis of the grid up to this long is run whole, since it may go over a batch of random indices.
_SHORT_AXIS = 8
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
# Larger tensors of integers read as zero.
_MOST_INTEGERS = 2**14
# Attention over a million keys would take the interpreter minutes for each program.
_MOST_ACCESSES = 10_000
_SECONDS = 600


class _Stray(BaseException):
    """An access outside its storage, or a grid that the card refuses. The interpreter would wrap an `Exception`."""


class _Enough(BaseException):
    """Ends a program."""


class _Memory:
    def __init__(self) -> None:
        self.accesses_left = 0
        self._storages: list[tuple[str, int, np.ndarray | None]] = []

    def pointer(self, name: str, tensor: Any) -> Any:
        from triton.runtime import interpreter, jit

        n_bytes, contents = tensor.untyped_storage().nbytes(), None
        if not tensor.is_floating_point() and (count := n_bytes // tensor.element_size()) <= _MOST_INTEGERS:
            values = tensor.as_strided((count,), (1,), 0).tolist()
            # Integers that only a real run could give, such as those of an output, read as zero too.
            if type(values) is list and all(type(value) in (int, bool) for value in values):
                contents = np.array(values)
        self._storages.append((name, n_bytes, contents))
        address = len(self._storages) * _SPACING + tensor.storage_offset() * tensor.element_size()
        kind = interpreter.tl.str_to_ty(jit.mangle_type(tensor), None)
        return interpreter.tl.tensor(interpreter.TensorHandle(np.array([address], dtype=np.uint64), kind), kind)

    def access(self, addresses: np.ndarray, mask: np.ndarray, values: np.ndarray) -> np.ndarray:
        """What a load gives. `values` are those of the masked lanes."""
        self.accesses_left -= 1
        if self.accesses_left < 0:
            raise _Enough
        active, values = np.broadcast_to(mask, addresses.shape).astype(bool), np.broadcast_to(values, addresses.shape)
        numbers = (addresses.astype(np.int64) + _SPACING // 2) // _SPACING
        loaded = np.where(active, 0, values).astype(values.dtype)
        for number in np.unique(numbers[active]):
            (name, n_bytes, contents), lanes = self._storages[number - 1], active & (numbers == number)
            offsets = addresses[lanes].astype(np.int64) - number * _SPACING
            if (outside := offsets[(offsets < 0) | (offsets + values.itemsize > n_bytes)]).size:
                raise _Stray(f"byte {outside[0]:,} of {name}, which has {n_bytes:,}")
            if contents is not None:
                loaded[lanes] = contents[offsets // values.itemsize]
        return loaded


def _replace_libdevice() -> None:
    """The interpreter lacks these functions. Floats mean nothing here, so each returns its first operand."""
    from triton.language.extra import cuda, libdevice

    def first_operand(value: Any, *others: Any) -> Any:
        if not value.dtype.is_floating():
            raise NotImplementedError("a function of libdevice on integers")
        return value

    for module in (libdevice, cuda.libdevice):
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            setattr(module, name, first_operand)


def _interpret(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    from triton.runtime import interpreter

    signature, memory = inspect.signature(kernel.fn), _Memory()
    bound = signature.bind(*args, **{name: it for name, it in options.items() if name in signature.parameters})
    bound.apply_defaults()
    grid = (*(options["grid"](bound.arguments) if callable(options["grid"]) else options["grid"]), 1, 1)[:3]
    if any(length > limit for length, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise _Stray(f"a grid of {grid}")

    def convert(parameter: Any) -> Any:
        value = bound.arguments[parameter.name]
        if hasattr(value, "data_ptr"):
            return memory.pointer(parameter.name, value)
        return value if parameter.is_constexpr else interpreter._implicit_cvt(value)

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreter.InterpretedFunction(helper.fn)(*args, **kwargs)

    native = mock.Mock(
        load=lambda addresses, mask, other, dtype: memory.access(addresses, mask, other.astype(dtype)),
        store=lambda addresses, values, mask: memory.access(addresses, mask, values),
        atomic_rmw=lambda operation, addresses, values, mask, order: memory.access(addresses, mask, values),
        atomic_cas=lambda addresses, old, new, order: memory.access(addresses, np.array(True), new),
    )
    arguments, builder = {it.name: convert(it) for it in kernel.params}, interpreter.interpreter_builder
    with (
        mock.patch.object(interpreter, "_interpreter", native),
        mock.patch.object(type(kernel), "__call__", call_helper),
        np.errstate(all="ignore"),
    ):
        builder.set_grid_dim(*grid)
        for program in itertools.product(*(range(n) if n <= _SHORT_AXIS else (0, n - 1) for n in grid)):
            builder.set_grid_idx(*program)
            memory.accesses_left = _MOST_ACCESSES
            with contextlib.suppress(_Enough):
                call_helper(kernel, **arguments)


def _replay(call: str, sizes: str, name: str, out: str) -> None:
    """A case for the auditor. It calls the survey's case, and skips every launch but those of one kernel."""
    from triton import JITFunction

    outcome = NOT_RUN

    def run(kernel: Any, *args: Any, **options: Any) -> None:
        nonlocal outcome
        if kernel.fn.__name__ == name and not options.get("warmup"):
            _interpret(kernel, args, options)
            outcome = IN_BOUNDS

    _replace_libdevice()
    case, arguments = find_case(call, json.loads(sizes))
    try:
        with mock.patch.object(JITFunction, "run", run):
            case.load()(**arguments)
    except _Stray as stray:
        outcome = str(stray)
    except Exception as error:
        outcome = f"{NOT_RUN}: {error!r}"
    # Once random integers have been read, the auditor may call the case again with other values.
    if Path(out).read_text() in ("", IN_BOUNDS):
        Path(out).write_text(outcome)


def first_stray_access(call: str, sizes: dict[str, Any], kernel: str, arch: str = DEFAULT_ARCH) -> str:
    """Describes it, or is `IN_BOUNDS`, or starts with `NOT_RUN`."""
    with tempfile.NamedTemporaryFile("r") as out:
        check(_replay, arch=arch, timeout=_SECONDS, call=call, sizes=json.dumps(sizes), name=kernel, out=out.name)
        return out.read() or NOT_RUN


def _main(file: str, result: str) -> None:
    entries = {entry.name: entry for entry in read_plan(locate(file))}
    for case in json.loads(Path(result).read_text(encoding="utf-8"))["cases"]:
        for kernel in case["kernels"]:
            if not kernel["first_failing"] or kernel["confirmation"]["status"] == "confirmed":
                continue
            entry, search = entries[case["name"]], case["search"]
            call, name = str(entry.folder / entry.call), kernel["kernel"].partition(" ")[0]
            first = kernel["first_failing"][search["name"]]
            for size in range(max(first - search["step"], search["first"]), first + 1, search["step"]):
                outcome = first_stray_access(call, case["sizes"] | {search["name"]: size}, name, case["arch"])
                print(f"{entry.name}, {name}, {search['name']}={size:,}: {outcome}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    _main(*sys.argv[1:])
