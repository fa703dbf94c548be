import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernellib.limits import index_limit, wrap


def test_padded_fp32_pool():
    limit = index_limit((1, 32, 128, 128), (540_672, 16384, 128, 1), itemsize=4)
    assert (limit.first_failing, limit.first_failing_start, limit.element) == (3971, 3972, (3971, 29, 0, 0))
    assert limit.gigabytes == pytest.approx(8.590, abs=1e-3)


@pytest.mark.parametrize(
    ("heads", "first", "start"), [(16, 8192, 8192), (32, 4096, 4096), (48, 2730, 2731), (64, 2048, 2048)]
)
def test_packed_bf16_pools(heads, first, start):
    limit = index_limit((1, heads, 128, 128), itemsize=2, index_type=torch.int32)
    assert (limit.first_failing, limit.first_failing_start) == (first, start)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 90)), min_size=1, max_size=4), st.booleans(), st.data())
def test_agrees_with_trying_every_element(dimensions, signed, data):
    shape, strides = zip(*dimensions, strict=True)
    axis = data.draw(st.integers(0, len(shape) - 1))
    index_type, largest = ("int8", 127) if signed else ("uint8", 255)
    first = next(
        element
        for index in itertools.count()
        for element in itertools.product(*([index] if n == axis else range(size) for n, size in enumerate(shape)))
        if sum(i * stride for i, stride in zip(element, strides, strict=True)) > largest
    )
    limit = index_limit(shape, strides, itemsize=1, index_type=index_type, axis=axis)
    assert (limit.first_failing, limit.element) == (first[axis], first)


def test_a_broadcast_or_empty_tensor_has_no_limit():
    assert index_limit((5, 8), (0, 1), itemsize=4) is None
    assert index_limit((5, 0), itemsize=4) is None


def test_wrap():
    assert wrap(2**31 - 1) == 2**31 - 1
    assert wrap(3972 * 540_672) == -2_147_418_112
    assert wrap(8191 * 540_672) == wrap(8191 * 540_672, "uint32") == 133_677_056


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": (1,)}, "one for each of the 2 dimensions"),
        ({"strides": (-8, 1)}, "no negative number"),
        ({"index_type": "float32"}, "index_type is 'float32'"),
        ({"axis": 2}, "axis is 2"),
        ({"axis": 1}, "grow with it; put that axis first"),
        ({"itemsize": 0}, "itemsize is 0"),
        ({"strides": (0, 2**30)}, "overflow by themselves"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        index_limit(**{"shape": (4, 8), "itemsize": 4} | change)
