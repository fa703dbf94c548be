"""Move runs of a tensor's last axis to and from registers, with as few instructions as its alignment allows."""

import math
from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

QUAD = 4


def packed(mTensor: cute.Tensor) -> cute.Tensor:
    """A contiguous tensor of at most 2**31 elements, with its strides compiled in."""
    strides = [math.prod(mTensor.shape[axis + 1 :]) for axis in range(len(mTensor.shape))]
    return cute.make_tensor(mTensor.iterator, cute.make_layout(mTensor.shape, stride=tuple(strides)))


def load_vectors(gRow: cute.Tensor, indices: Sequence[Int32 | int], size: int) -> cute.Tensor:
    """For each index, the `size` elements from `size * index` on."""
    rVectors = cute.make_rmem_tensor((size, len(indices)), gRow.element_type)
    for position, index in enumerate(indices):
        cute.autovec_copy(cute.local_tile(gRow, (size,), (index,)), rVectors[None, position])
    return rVectors


def load_vector(gRow: cute.Tensor, index: Int32 | int, size: int = QUAD) -> list[Float32]:
    rVector = load_vectors(gRow, [index], size)
    return [rVector[position].to(Float32) for position in range(size)]


def store_vector(gRow: cute.Tensor, index: Int32 | int, numbers: Sequence[Any]) -> None:
    rVector = cute.make_rmem_tensor(len(numbers), gRow.element_type)
    for position, number in enumerate(numbers):
        rVector[position] = Float32(number).to(gRow.element_type)
    cute.autovec_copy(rVector, cute.local_tile(gRow, (len(numbers),), (index,)))
