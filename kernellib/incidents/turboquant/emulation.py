"""One warp's instructions in NumPy, on which the Hopper kernels' own functions run without a GPU.

A register is an array with a number for each of the 32 threads. The names are those of `ops/_hopper/ptx.py`. This shows
where each number goes. It says nothing of timing or of barriers, and its rounding is only close to a GPU's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from kernellib.ops._hopper.ptx import WARP, ZEROS
from kernellib.ops._hopper.vectors import QUAD
from kernellib.ops.turboquant._cute import fields, quantise, scores, softmax, tiles

THREADS = np.arange(WARP)
NO_MEMORY = np.empty(0, np.uint8)


def halves(word: Any) -> np.ndarray:
    """The two fp16 numbers of each thread's word, as [32, 2]."""
    return _bytes(word).view(np.float16).astype(np.float32)


def _bytes(word: Any) -> np.ndarray:
    return np.broadcast_to(word, WARP).astype(np.uint32).view(np.uint8).reshape(WARP, 4)


def _word(parts: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(parts).view(np.uint32).reshape(WARP).astype(np.int64)


class _Float32:
    def __new__(cls, number: Any) -> Any:
        return np.full(WARP, number, np.float32)

    __add__ = np.add


class _Registers(np.ndarray):
    """A tensor in registers. Its last axis is the threads."""

    @classmethod
    def make(cls, shape: int | tuple[int, ...], _: type) -> "_Registers":
        return cls((*np.atleast_1d(shape), WARP), np.float32)


class Instructions:
    ZEROS = ZEROS
    divide, select, pinned = np.divmod, staticmethod(np.where), np.positive
    magnitude, exp2, reciprocal, rounded_product = np.abs, np.exp2, np.reciprocal, np.multiply

    def __init__(self, shared: np.ndarray) -> None:
        self.shared = shared

    def shared_memory(self) -> int:
        return 0

    def _read(self, address: np.ndarray, nbytes: int) -> np.ndarray:
        if (address % nbytes).any():
            raise ValueError(f"a load of {nbytes} bytes from shared memory is misaligned, which a GPU refuses")
        return self.shared[address[:, None] + np.arange(nbytes)]

    def load_word(self, address: Any) -> np.ndarray:
        return _word(self._read(np.broadcast_to(address, WARP), 4))

    def load_half(self, address: np.ndarray) -> np.ndarray:
        return self._read(address, 2).view(np.float16)[:, 0].astype(np.float32)

    def load_matrices(self, address: np.ndarray, count: int, *, transposed: bool) -> list[np.ndarray]:
        matrices = self._read(address[: 8 * count], 16).view(np.uint16).reshape(count, 8, 8)
        return [_word(matrix.T if transposed else matrix) for matrix in matrices]

    def add_if_at_least(self, word: Any, addend: int, number: Any, edge: Any) -> np.ndarray:
        return word + addend * (number >= edge)

    def add_shifted(self, addend: Any, word: Any, bits: int) -> np.ndarray:
        return (addend + (word << bits)) % 2**32

    def choose_bits(self, mask: Any, where_set: Any, where_clear: Any) -> np.ndarray:
        return (mask & where_set | ~mask & where_clear) % 2**32

    def permute(self, first: Any, second: Any, selector: int) -> np.ndarray:
        return _word(np.hstack([_bytes(first), _bytes(second)])[:, [selector >> 4 * at & 7 for at in range(4)]])

    def shift_right(self, low: Any, high: Any, bits: Any) -> np.ndarray:
        return ((high << 32 | low) >> bits) % 2**32

    def scale_byte(self, word: Any, byte: int, factor: int, addend: Any) -> np.ndarray:
        return (word >> 8 * byte & 0xFF) * factor + addend

    def as_word(self, number: np.ndarray) -> np.ndarray:
        return _word(number.astype(np.float32))

    def as_number(self, word: Any) -> np.ndarray:
        return _bytes(word).view(np.float32)[:, 0]

    def pack(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return _word(np.stack([low, high], 1).astype(np.float16))

    def pack_all(self, numbers: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(self.pack, numbers[::2], numbers[1::2]))

    def unpack(self, pair: Any, _: str) -> list[np.ndarray]:
        return list(halves(pair).T)

    def widen_e4m3(self, word: Any) -> list[np.ndarray]:
        return self.pack_all(list(torch.from_numpy(_bytes(word)).view(torch.float8_e4m3fn).float().numpy().T))

    def add_squares(self, pair: Any, sums: Any) -> np.ndarray:
        return self.pack(*(halves(pair) ** 2 + halves(sums)).T)

    def largest(self, *numbers: Any) -> np.ndarray:
        return reduce(np.fmax, numbers)

    def inverse_root(self, number: np.ndarray) -> np.ndarray:
        return number**-0.5

    def saturated_product(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.nan_to_num(first * second).clip(0, 1)

    def multiply_add(self, first: np.ndarray, second: np.ndarray, addend: np.ndarray) -> np.ndarray:
        return first * second + addend

    def mma(self, left: Sequence[Any], right: Sequence[Any], sums: Sequence[Any]) -> list[np.ndarray]:
        """Each word is an 8 x 8 matrix, in which thread 4 g + t has columns 2 t and 2 t + 1 of row g."""
        a, b = ([halves(word).reshape(8, 8) for word in operand] for operand in (left, right))
        product = (np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.hstack(b).T).reshape(2, WARP, 2)
        return [product[at // 2, :, at % 2] + sums[at] for at in range(4)]

    def transpose(self, pairs: Any) -> np.ndarray:
        return _word(_bytes(pairs).view(np.uint16).reshape(8, 8).T)

    def across_warp(self, operation: str, word: np.ndarray) -> np.ndarray:
        return np.full(WARP, {"min": min, "max": max}[operation](word))

    def across_lanes(self, operation: Callable[[Any, Any], Any], value: Any, distances: Sequence[int]) -> Any:
        for distance in distances:
            value = operation(value, value[THREADS ^ distance])
        return value


@contextmanager
def emulated(shared: np.ndarray = NO_MEMORY) -> Iterator[None]:
    """Inside, the decode's steps for a tile and the store's search compute with NumPy. `shared` is shared memory."""
    arch = SimpleNamespace(lane_idx=lambda: THREADS, shuffle_sync=lambda value, source: value[source])
    stand_ins: dict[str, Any] = {
        "ptx": Instructions(shared),
        "cute": SimpleNamespace(arch=arch, make_rmem_tensor=_Registers.make, Tensor=_Registers),
        "cutlass": SimpleNamespace(min=np.minimum),
        "Float32": _Float32,
        "Int32": int,
        "load_vector": lambda rows, quad: [rows[THREADS, QUAD * quad + at] for at in range(QUAD)],
    }
    with ExitStack() as stack, np.errstate(all="ignore"):
        for module in (fields, quantise, scores, softmax, tiles):
            stack.enter_context(mock.patch.multiple(module, create=True, **stand_ins))
        yield
