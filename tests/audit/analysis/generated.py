"""Random Triton kernels, each with an oracle that runs its source on every lane and shares no code with the analysis.

For a long campaign: python -m tests.audit.analysis.generated FIRST_SEED N_KERNELS [narrow]
"""

import collections
import contextlib
import importlib.util
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import triton
from triton.backends.nvidia.compiler import CUDABackend

from tests.audit.analysis.launching import analysed, known, launch, ranged, tensor

_TABLE_SIZE = 4096
_TEMPLATE = """import triton
import triton.language as tl

@triton.jit
def kernel(out, table, n, stride, d, trips):
    pid = tl.program_id(0)
    lane = tl.arange(0, {lanes})
    carried = pid + lane * 0
    for i in {loop}:
        index = tl.load(table + {position}).to(tl.int32)
        tl.store(out + {offset} + lane * 0, 1.0, mask={mask})
        carried += {advance}
"""


@contextlib.contextmanager
def compiling_to_ptx(folder):
    """Skips ptxas. The cache is a private one, since a real launch must never find these kernels."""
    with (
        triton.knobs.cache.scope(),
        mock.patch.object(CUDABackend, "make_cubin", lambda self, ptx, *rest: ptx.encode()),
    ):
        triton.knobs.cache.dir = str(folder)
        yield


def _truncating_divide(a, b):
    return np.where(a < 0, -(-a // b), a // b)


_BINARY = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "({} * {})": np.multiply,
    "tl.minimum({}, {})": np.minimum,
    "tl.maximum({}, {})": np.maximum,
    "({} // {})": _truncating_divide,
    "({} % {})": lambda a, b: a - b * _truncating_divide(a, b),
    "({} >> {})": np.right_shift,
    "({} << {})": np.left_shift,
    "({} & {})": np.bitwise_and,
    "({} | {})": np.bitwise_or,
    "({} ^ {})": np.bitwise_xor,
    "({} < {})": np.less,
    "({} >= {})": np.greater_equal,
    "({} != {})": np.not_equal,
}


@dataclass(frozen=True)
class Node:
    """`text` is a name, a number, or a format for the operands. A condition has 1 bit."""

    text: str
    bits: int = 32
    operands: tuple = ()
    signed: bool = True

    def __str__(self):
        return self.text.format(*self.operands)

    def evaluate(self, names, wraps):
        if not self.operands:
            return names[self.text] if self.text in names else np.array(int(self.text), object)
        values = [np.asarray(operand.evaluate(names, wraps), object) for operand in self.operands]
        if self.text.startswith("tl.where"):
            return np.where(values[0].astype(bool), *values[1:])
        result = np.asarray(values[0] if len(values) == 1 else _BINARY[self.text](*values), object)
        if self.bits == 1 or not wraps:
            return result
        low = -(2 ** (self.bits - 1)) if self.signed else 0
        return (result - low) % 2**self.bits + low


def _binary(text, left, right):
    return Node(text, max(left.bits, right.bits), (left, right))


def _cast(node, bits, signed=True):
    return Node(f"tl.cast({{}}, tl.{'int' if signed else 'uint'}{bits})", bits, (node,), signed)


def _narrow_number(rng, inner):
    """Up to two operations in an 8- or 16-bit type. A literal takes the type of the other operand."""
    bits, signed = rng.choice([8, 16]), rng.random() < 0.5
    node = _cast(inner, bits, signed)
    for _ in range(rng.randrange(3)):
        text = rng.choice(["({} + {})", "({} * {})", "({} // {})", "({} % {})", "({} >> {})", "({} & {})"])
        other = Node(str(rng.choice([1, 2, 5] if ">>" in text else [3, 4, 7, 16, 100])))
        if text in ("({} + {})", "({} * {})") and rng.random() < 0.4:
            other = _cast(Node(rng.choice(["lane", "pid", "index"])), bits, signed)
        node = Node(text, bits, (node, other), signed)
    return _cast(node, rng.choice([32, 32, 64]))


def random_number(rng, depth, names):
    if depth == 0 or rng.random() < 0.1:
        return Node(rng.choice(names))
    if rng.narrow and rng.random() < 0.4:
        return _narrow_number(rng, random_number(rng, depth - 1, names))
    inner = random_number(rng, depth - 1, names)

    def one_of(*choices):
        return Node(str(rng.choice(choices)))

    match rng.choices(range(11), (8, 1, 6, 2, 3, 3, 2, 1, 2, 2, 1))[0]:
        case 0 | 1 as choice:
            return _binary(("({} + {})", "({} - {})")[choice], inner, random_number(rng, depth - 1, names))
        case 2:
            return _binary("({} * {})", inner, one_of("stride", "stride", "d", 3, 32, 48, 100, *names[:2]))
        case 3:
            other = random_number(rng, depth - 1, [*names, "n", "0"])
            return _binary(rng.choice(["tl.minimum({}, {})", "tl.maximum({}, {})"]), inner, other)
        case 4 | 5 as choice:
            return _binary(("({} // {})", "({} % {})")[choice - 4], inner, one_of("d", "d", 3, 7, 16, 24, 64, 1000))
        case 6:
            return _cast(inner, 64)
        case 7:
            return _cast(_cast(inner, rng.choice([8, 16, 32])), 32)
        case 8:
            return _binary(rng.choice(["({} & {})", "({} | {})", "({} ^ {})"]), inner, one_of(1, 7, 12, 63, "lane"))
        case 9:
            other = random_number(rng, depth - 1, [*names, "0"])
            return Node(
                "tl.where({}, {}, {})", max(inner.bits, other.bits), (random_condition(rng, 1, names), inner, other)
            )
    return _binary(rng.choice(["({} >> {})", "({} << {})"]), inner, one_of(1, 2, 5))


def random_condition(rng, depth, names, subject=None):
    if depth > 1 and rng.random() < 0.4:
        parts = (random_condition(rng, depth - 1, names, subject), random_condition(rng, depth - 1, names))
        return Node(rng.choice(["({} & {})", "({} & {})", "({} | {})"]), 1, parts)
    text, bound = rng.choice([("({} < {})", "n")] * 4 + [("({} >= {})", "0"), ("({} != {})", "d")])
    return Node(text, 1, (subject or random_number(rng, depth, names), Node(bound)))


def _subtrees(node):
    return [node, *(tree for operand in node.operands for tree in _subtrees(operand) if tree.bits > 1)]


class GeneratedKernel:
    def __init__(self, seed, folder, narrow=False):
        """With `narrow`, some of the arithmetic is in 8 and 16 bits, signed or not, and so are the loaded indices."""
        rng = self._rng = random.Random(seed)
        rng.narrow = narrow
        self._index_type = rng.choice(["int8", "uint8", "int16", "int32"]) if narrow else "int32"
        names = ["pid", "lane", "i", "index", "carried", "lane"]
        self._lanes, self._num_warps = rng.choice([(16, 1), (32, 1), (64, 1), (64, 2), (128, 1)])
        self._start, self._step = Node(rng.choice(["0", "0", "pid", "d"])), rng.choice([1, 1, 2, 5])
        self._position = Node(rng.choice(["pid", "lane", "i"]))
        self._advance = random_number(rng, rng.choice([0, 0, 1]), ["stride", "d", "lane", "pid", "i"])
        self._advance = _cast(self._advance, 32)
        self._offset = random_number(rng, rng.choice([2, 3, 3, 4]), names)
        subject = rng.choice([None, *(tree for tree in _subtrees(self._offset) if not tree.text.isdigit())])
        subject = _cast(subject, 32) if narrow and subject and subject.bits < 32 else subject
        self._mask = random_condition(rng, 2, names, subject) if rng.random() < 0.8 else None
        stages = rng.choice([1, 1, 3])
        self.source = _TEMPLATE.format(
            lanes=self._lanes,
            loop=f"tl.range({self._start}, trips, {self._step}, num_stages={stages})",
            position=self._position,
            offset=self._offset,
            mask=self._mask,
            advance=self._advance,
        )
        path = Path(folder) / f"generated_{seed}_{narrow}.py"
        path.write_text(self.source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._kernel = module.kernel

    def _run(self, scalars, n_programs, candidates, wraps):
        """Offsets and live lanes, by program, pass, choice of loaded value and lane."""
        names = {name: np.array(value, object) for name, value in scalars.items()}
        names["pid"] = np.arange(n_programs).astype(object).reshape(-1, 1, 1)
        names["lane"] = np.arange(self._lanes).astype(object).reshape(1, 1, -1)
        names["carried"] = names["pid"] + 0 * names["lane"]
        shape, offsets, lives = (n_programs, len(candidates), self._lanes), [], []
        for count in range(max(1, scalars["trips"])):
            names["i"] = self._start.evaluate(names, wraps) + count * self._step + 0 * names["pid"]
            position = np.broadcast_to(self._position.evaluate(names, wraps), shape).astype(int)
            names["index"] = np.take_along_axis(candidates[None], position, axis=2).astype(object)
            mask = True if self._mask is None else np.asarray(self._mask.evaluate(names, wraps)).astype(bool)
            offsets.append(np.broadcast_to(self._offset.evaluate(names, wraps), shape))
            lives.append(np.broadcast_to(mask & (names["i"] < scalars["trips"]).astype(bool), shape))
            names["carried"] = _binary("({} + {})", Node("carried"), self._advance).evaluate(names, wraps)
        return np.stack(offsets, 1), np.stack(lives, 1)

    def check_one_launch(self):
        """Raises if the analysis contradicts the oracle. Returns what each of the two said."""
        rng = self._rng
        scalars = {
            "n": rng.choice([1, 5, 37, 200, 5000, 2**31 - 1]),
            "stride": rng.choice([1, 7, 64, 1000, 2**16, 2**24, 3 * 2**27, 2**30]),
            "d": rng.choice([1, 2, 3, 10, 96]),
            "trips": rng.choice([0, 1, 2, 4, 7, 11]),
        }
        n_programs, low = rng.choice([1, 2, 5]), rng.choice([-1, 0, 0, 3, 30_000])
        limits = np.iinfo(self._index_type)
        low = min(max(low, limits.min), limits.max - 200) if self._index_type != "int8" else min(low, 100)
        if rng.random() < 0.5:
            candidates = np.repeat(np.arange(low, low + 4)[:, None], _TABLE_SIZE, axis=1)
            table = ranged(_TABLE_SIZE, low, low + 3, self._index_type)
        else:
            candidates = np.random.default_rng(rng.randrange(2**32)).integers(
                low, min(low + 200, limits.max), (1, _TABLE_SIZE)
            )
            table = known(candidates, self._index_type)
        offset, live = self._run(scalars, n_programs, candidates, wraps=True)
        meant, should_live = self._run(scalars, n_programs, candidates, wraps=False)
        # The tensor ends at the last element that is meant, or one short of it.
        size = min(max(int(meant[should_live].max(initial=0)) + rng.choice([0, 1, 1, 1]), 0), 2**40)
        wrapped = (live != should_live) | (live & (offset != meant).astype(bool))
        outside = live & ((offset < 0) | (offset >= size)).astype(bool)
        wrong = wrapped | outside

        record = launch(self._kernel, n_programs, tensor(size), table, *scalars.values(), num_warps=self._num_warps)
        result = analysed(record, deadline=time.monotonic() + 20)
        if any("extracts a field" in it.statement for it in result.assumptions):
            # The cast is judged by its effect: the address is out of bounds without it, and must be inside with it.
            assert (live & ((meant < 0) | (meant >= size)).astype(bool)).any() or not wrapped.any(), self.source
            assert result.verdict != "clean" or not outside.any(), self.source
            return "field", result.verdict
        expected = "fault" if wrong.any() else "clean"
        context = f"{self.source}\n{scalars}, {n_programs} programs, size {size}, index from {low}\n{result}"
        if self._rng.narrow and result.assumptions and (expected, result.verdict) == ("fault", "clean"):
            # An assumption may excuse a wrap, but never an access outside the tensor.
            assert not outside.any(), context
            return "assumed", "clean"
        assert result.verdict in (expected, "undecided"), f"expected {expected}\n{context}"
        for finding in (finding for finding in result.findings if finding.severity == "fault"):
            if finding.tensor != "out":
                # The compiler may copy the loop for each side of a branch, and a wrap may then pick the wrong copy.
                assert finding.kind == "overflow", context
                continue
            where = finding.witness.program[0]
            if finding.witness.iterations and "num_stages=1" in self.source:
                where = (where, slice(finding.witness.iterations[0].index, None))
            # A negative number that is read as unsigned counts as no wrap, so its access is reported as out of bounds.
            out_of_bounds = outside if self._rng.narrow else outside & ~wrapped
            blamed = (wrapped if finding.kind == "overflow" else out_of_bounds)[where]
            # A vector store is reported by its first element, and offsets count modulo 2^64 bytes.
            distances = (offset[where][blamed] - finding.landing.offset_bytes // 4) % 2**62
            assert (distances < 4).any(), f"no such lane\n{context}"
        return expected, result.verdict


if __name__ == "__main__":
    first_seed, n_kernels = map(int, sys.argv[1:3])
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, compiling_to_ptx(folder):
        for seed in range(first_seed, first_seed + n_kernels):
            kernel = GeneratedKernel(seed, folder, narrow="narrow" in sys.argv)
            for attempt in range(12):
                try:
                    outcome = kernel.check_one_launch()
                except AssertionError as error:
                    outcome = ("contradiction", str(error))
                if outcome[0] != outcome[1]:
                    print(f"seed {seed}, launch {attempt}:", *outcome, flush=True)
                outcomes[outcome if outcome[0] != "contradiction" else outcome[0]] += 1
    print(dict(outcomes))
