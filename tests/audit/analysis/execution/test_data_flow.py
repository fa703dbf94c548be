"""Indices that pass through other threads, or through memory that the kernel writes."""

import numpy as np
import pytest
import triton
import triton.language as tl

from tests.audit.analysis.launching import analysed, assert_clean, first_fault, first_gap, known, launch, ranged, tensor


@triton.jit
def combine(x, index, MODE: tl.constexpr):
    lane = tl.arange(0, 128)
    values = tl.load(index + lane)
    if MODE == "sum":
        tl.store(x + tl.sum(values), 1.0)
    elif MODE == "max":
        tl.store(x + tl.max(values), 1.0)
    elif MODE == "scan":
        tl.store(x + tl.cumsum(values), 1.0)
    elif MODE == "rows":
        tl.store(x + values[:, None] * 16 + tl.arange(0, 16)[None, :], 1.0)
    else:
        square = tl.trans(tl.reshape(values, [8, 16]))
        tl.store(x + square * tl.reshape(lane, [16, 8]), 1.0)


LARGEST = {
    "sum": np.sum,
    "max": np.max,
    "scan": np.sum,
    "rows": lambda values: values.max() * 16 + 15,
    "transpose": lambda values: (values.reshape(8, 16).T.ravel() * np.arange(128)).max(),
}


@pytest.mark.parametrize("mode", LARGEST)
@pytest.mark.parametrize(("dtype", "num_warps"), [("int32", 4), ("int64", 2), ("int32", 1)])
def test_values_that_cross_threads_are_exact(mode, dtype, num_warps):
    values = np.random.default_rng(0).integers(0, 1000, 128)
    for index, contents in ((known(values, dtype), values), (ranged(128, 0, 9, dtype), np.full(128, 9))):
        largest = int(LARGEST[mode](contents))
        assert_clean(launch(combine, 1, tensor(largest + 1), index, MODE=mode, num_warps=num_warps))
        first_fault(launch(combine, 1, tensor(largest), index, MODE=mode, num_warps=num_warps), "out-of-bounds")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_narrow_indices_share_a_register(dtype):
    values = np.random.default_rng(0).permutation(128)
    assert_clean(launch(shifted, 1, tensor(128), known(values, dtype), 0))
    first_fault(launch(shifted, 1, tensor(127), known(values, dtype), 0), "out-of-bounds")
    if dtype != "uint8":
        assert_clean(launch(shifted, 1, tensor(256), ranged(128, -128, 127, dtype), 128))
        first_fault(launch(shifted, 1, tensor(256), ranged(128, -128, 127, dtype), 127), "out-of-bounds")


@triton.jit
def shifted(x, index, shift):
    tl.store(x + shift + tl.load(index + tl.arange(0, 128)), 1.0)


@triton.jit
def scatter_pairs(x, index, stride):
    lane = tl.arange(0, 64)
    tl.store(x + (tl.load(index + lane) + lane) * stride, 1.0)


def test_pointers_shuffled_in_halves_keep_their_tensor():
    assert_clean(launch(scatter_pairs, 1, tensor(2**31), ranged(64, 0, 64), 2**24))
    first_fault(launch(scatter_pairs, 1, tensor(2**32), ranged(64, 0, 65), 2**24), "overflow")


@triton.jit
def best(counts, scores):
    tl.atomic_add(counts + tl.argmax(tl.load(scores + tl.arange(0, 256)), 0), 1.0)


def test_an_index_chosen_by_floats_is_any_candidate():
    assert_clean(launch(best, 1, tensor(256), tensor(256), num_warps=4))
    assert "floating-point" in first_gap(launch(best, 1, tensor(255), tensor(256), num_warps=4)).reason


@triton.jit
def where_positive(out, scores, n):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    score = tl.load(scores + offsets)
    tl.store(out + offsets * n, score, score > 0)


def test_a_mask_that_compares_floats_may_or_may_not_hold():
    assert_clean(launch(where_positive, 4, tensor(256), tensor(256), 1))
    assert "floating-point" in first_gap(launch(where_positive, 4, tensor(255), tensor(256), 1)).reason


@triton.jit
def rewrite_index(x, index, value, READ_FIRST: tl.constexpr):
    if READ_FIRST:
        slot = tl.load(index + tl.program_id(0))
    tl.store(index + tl.program_id(0), value)
    tl.debug_barrier()
    if not READ_FIRST:
        slot = tl.load(index + tl.program_id(0))
    tl.store(x + slot, 1.0)


def test_memory_that_the_kernel_wrote_is_not_its_input():
    assert_clean(launch(rewrite_index, 2, tensor(10), known([1, 9]), 500, READ_FIRST=True))
    assert_clean(launch(rewrite_index, 2, tensor(10), known([1, 9]), 5, READ_FIRST=False))
    assert analysed(launch(rewrite_index, 2, tensor(10), known([1, 9]), 500, READ_FIRST=False)).verdict != "clean"
    assert analysed(launch(rewrite_index, 2, tensor(10), known([1, 500]), 5, READ_FIRST=False)).verdict != "fault"


@triton.jit
def advance(x, cursor, n):
    for _ in range(n):
        position = tl.load(cursor)
        tl.store(x + position, 1.0)
        tl.store(cursor, position + 1)
        tl.debug_barrier()


def test_a_store_reaches_the_loads_of_later_passes():
    assert analysed(launch(advance, 1, tensor(10), known([0]), 11)).verdict != "clean"


@triton.jit
def append(out, counter):
    tl.store(out + tl.atomic_add(counter, 1), 1.0)


def test_an_atomic_counter_is_bounded_by_its_additions():
    assert_clean(launch(append, 1000, tensor(1000), known([0])))
    assert analysed(launch(append, 1001, tensor(1000), known([0]))).verdict != "clean"


@triton.jit
def make_indices(index, scores, n):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(index + offsets, offsets * 3 - 1, offsets < n)
    tl.store(scores + offsets, 1.0, offsets < n)


def test_stored_integers_are_bounded_for_later_launches():
    index, scores = tensor(1000, "int32"), tensor(1000)
    written = {w.storage_address: w.values for w in assert_clean(launch(make_indices, 16, index, scores, 1000)).writes}
    assert written.keys() == {index.address, scores.address}
    assert written[scores.address] is None
    values = written[index.address]
    assert (values.low, values.high, values.attained) == (-1, 2996, False)


def test_a_small_output_is_known_exactly():
    def written(index, n):
        result = analysed(launch(make_indices, 16, index, tensor(1000), n))
        return next(write for write in result.writes if write.storage_address == index.address)

    whole = written(tensor(1000, "int64"), 1000)
    assert whole.complete
    assert np.frombuffer(whole.contents, np.int64).tolist() == list(range(-1, 2999, 3))
    assert (written(tensor(1000, "int32"), 999).complete, written(tensor(1000, "int32"), 999).contents) == (False, None)
    assert np.frombuffer(written(known([7, 7, 7]), 2).contents, np.int32).tolist() == [-1, 2, 7]


@triton.jit
def choose(chosen, scores, spread, BY_SCORE: tl.constexpr):
    program = tl.program_id(0)
    tl.store(chosen + program // spread, tl.argmax(tl.load(scores + tl.arange(0, 64)), 0) if BY_SCORE else program)


def test_an_output_that_depends_on_floats_or_on_a_race_is_only_bounded():
    (write,) = analysed(launch(choose, 8, tensor(8, "int32"), tensor(64), 1, BY_SCORE=True)).writes
    assert (write.complete, write.contents, write.values.low, write.values.high) == (True, None, 0, 63)
    (write,) = analysed(launch(choose, 8, tensor(4, "int32"), tensor(64), 2, BY_SCORE=False)).writes
    assert (write.complete, write.contents) == (True, None)


@triton.jit
def permuted(x, index, order):
    lane = tl.arange(0, 256)
    tl.store(x + tl.gather(tl.load(index + lane), tl.load(order + lane), 0), 1.0)


@pytest.mark.parametrize("num_warps", [1, 4])
def test_a_gather_between_threads_is_bounded_by_its_source(num_warps):
    arguments = ranged(256, 0, 999), ranged(256, 0, 255)
    assert_clean(launch(permuted, 1, tensor(1000), *arguments, num_warps=num_warps))
    assert analysed(launch(permuted, 1, tensor(999), *arguments, num_warps=num_warps)).verdict != "clean"


@triton.jit
def where_positive_and_finite(x, out, n, MODE: tl.constexpr):
    lane = tl.arange(0, 128)
    values = tl.load(x + lane, lane < n, other=0.0)
    if MODE == "computed":
        values = tl.exp(values)
    elif MODE == "reduced":
        values = tl.sum(values)
    elif MODE == "running":
        for _ in range(n):
            values = tl.maximum(values, tl.load(x + lane))
    tl.store(out + lane, 1.0, (values > 0) & (values < float("inf")))


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("loaded", "float16"), *((mode, "float32") for mode in ("loaded", "computed", "reduced", "running"))],
)
def test_a_float_test_that_compiles_to_a_wrapping_sum_is_only_a_condition(mode, dtype):
    def record(size):
        return launch(where_positive_and_finite, 1, tensor(128, dtype), tensor(size), 100, MODE=mode, num_warps=4)

    assert_clean(record(128))
    assert analysed(record(99)).verdict != "clean"


@triton.jit
def below_after_a_step(index, out, n, CONVERT: tl.constexpr):
    value = tl.load(index)
    tl.store(out, 1.0, (value.to(tl.int32) if CONVERT else value) + 5 < n)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_number_of_unknown_range_may_still_wrap_in_a_comparison(dtype):
    gap = first_gap(launch(below_after_a_step, 1, tensor(1, dtype), tensor(1), 9, CONVERT=dtype == "float32"))
    assert "may overflow" in gap.reason
