"""Each test pairs the last size that works with the first that does not."""

import pytest
import triton
import triton.language as tl

from tests.audit.analysis.launching import (
    analysed,
    assert_clean,
    blamed_text,
    first_fault,
    known,
    launch,
    ranged,
    tensor,
)


@triton.jit
def rows(x, stride, MODE: tl.constexpr):
    row = tl.program_id(0)
    if MODE == "narrow":
        start = row * stride
    elif MODE == "late":
        start = (row * stride).to(tl.int64)
    elif MODE == "unsigned":
        start = row.to(tl.uint32) * stride.to(tl.uint32)
    else:
        start = row.to(tl.int64) * stride
    tl.store(x + start + tl.arange(0, 64), 1.0)


def fill_rows(n_rows, mode, stride=4096):
    return launch(rows, n_rows, tensor(n_rows * stride), stride, MODE=mode)


def test_row_times_stride():
    assert assert_clean(fill_rows(2**19, "narrow")).headroom.largest == 2**31 - 4096
    fault = first_fault(fill_rows(2**20, "narrow"), "overflow")
    assert blamed_text(fault) == "start = row * stride"
    assert fault.witness.program == (2**19, 0, 0)
    assert sorted(fault.arithmetic.partition(" = ")[0].split(" x ")) == ["4,096", "524,288"]
    assert fault.arithmetic.endswith("= 2,147,483,648, wraps to -2,147,483,648")
    assert (fault.tensor, fault.operation, fault.landing.offset_bytes) == ("x", "store", -(2**33))
    assert fault.landing.description == "8.59 GB before the start of x"
    assert_clean(fill_rows(2**24, "wide"))


def test_late_cast_is_named():
    fault = first_fault(fill_rows(2**19 + 1, "late"), "overflow")
    assert f"The cast on line {fault.line} comes too late" in fault.advice


def test_unsigned_product_wraps_back_into_the_tensor():
    assert [finding.kind for finding in assert_clean(fill_rows(2**20, "unsigned")).findings] == ["fragile"]
    fault = first_fault(fill_rows(2**20 + 1, "unsigned"), "overflow")
    assert fault.landing.inside_storage
    assert (fault.landing.offset_bytes, fault.landing.intended_offset_bytes) == (0, 2**34)


@triton.jit
def narrowed(x, index, TYPE: tl.constexpr, SCALE: tl.constexpr):
    slot = tl.load(index + tl.arange(0, 32))
    short = slot.to(TYPE)
    tl.store(x + short.to(tl.int64) * SCALE, 1.0)


@pytest.mark.parametrize(
    ("type_", "source", "last"),
    [
        (tl.int8, "int32", 127),
        (tl.uint8, "int32", 255),
        (tl.int16, "int32", 2**15 - 1),
        (tl.uint16, "int32", 2**16 - 1),
        (tl.int32, "int64", 2**31 - 1),
        (tl.uint32, "int64", 2**32 - 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1, 16])
def test_narrowing(type_, source, last, scale):
    def run(highest):
        return launch(narrowed, 1, tensor(2**37), ranged(32, 0, highest, source), TYPE=type_, SCALE=scale)

    assert_clean(run(last))
    fault = first_fault(run(last + 1), "overflow")
    assert last + 1 in [loaded.value for loaded in fault.witness.loaded]
    assert fault.arithmetic.startswith(f"{last + 1:,} as {type_}")


@triton.jit
def masked_to_a_byte(x, index, N: tl.constexpr):
    slot = tl.load(index + tl.arange(0, N)) & 255
    tl.store(x + slot, 1.0)


@triton.jit
def cast_to_a_byte(x, index, N: tl.constexpr):
    slot = tl.load(index + tl.arange(0, N)).to(tl.uint8)
    tl.store(x + slot, 1.0)


@pytest.mark.parametrize("n", [1, 32, 128])
def test_a_mask_and_a_cast_that_compile_alike(n):
    assert not assert_clean(launch(masked_to_a_byte, 1, tensor(10**6 + 1), ranged(128, 0, 10**6), N=n)).assumptions
    assert assert_clean(launch(cast_to_a_byte, 1, tensor(256), ranged(128, 0, 10**6), N=n)).assumptions
    first_fault(launch(cast_to_a_byte, 1, tensor(10**6 + 1), ranged(128, 0, 10**6), N=n), "overflow")


@triton.jit
def wide_address_narrow_mask(x, n, BLOCK: tl.constexpr, LOWER: tl.constexpr):
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = position >= n if LOWER else position < n
    tl.store(x + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), 1.0, mask)


@pytest.mark.parametrize(("lower", "effect"), [(False, "should be masked off is not"), (True, "should be unmasked")])
def test_wrap_that_only_flips_the_mask(lower, effect):
    def run(n_programs):
        return launch(wide_address_narrow_mask, n_programs, tensor(2**32), 1000, BLOCK=128, LOWER=lower)

    assert_clean(run(2**24))
    assert effect in first_fault(run(2**24 + 1), "overflow").message


@triton.jit
def harmless(x, big, n, MODE: tl.constexpr):
    lane, row = tl.arange(0, 32), tl.program_id(0)
    if MODE == "cancels":
        tl.store(x + (row * big + lane - row * n), 1.0)
    elif MODE == "data":
        tl.store(x + lane, (row * big).to(tl.float32))
    else:
        tl.store(x + (row * big + lane), 1.0, row < 1)


@pytest.mark.parametrize("mode", ["cancels", "data", "masked"])
def test_harmless_wraps(mode):
    assert_clean(launch(harmless, 10**6, tensor(32), 2**30, 2**30, MODE=mode))


@triton.jit
def scalar_product(x, a, b):
    tl.store(x + a * b // 1024 + tl.arange(0, 32), 1.0)


def test_wrap_between_two_arguments():
    assert_clean(launch(scalar_product, 1, tensor(2**23), 2**15, 2**15))
    assert first_fault(launch(scalar_product, 1, tensor(2**23), 2**16, 2**16 + 1), "overflow").landing.inside_storage


@triton.jit
def remainder_of_product(x, a, b):
    tl.store(x + tl.maximum(a * b % 3, 0), 1.0)


def test_wrap_under_a_division_by_reciprocal():
    landing = first_fault(launch(remainder_of_product, 1, tensor(3), 200, 2**30), "overflow").landing
    assert (landing.offset_bytes, landing.intended_offset_bytes) == (0, 4 * (200 * 2**30 % 3))


@triton.jit
def hashed(x, keys, n, seed, MODE: tl.constexpr):
    position = tl.program_id(0) * 64 + tl.arange(0, 64)
    key = tl.load(keys + position)
    if MODE == "philox":
        slot = tl.randint(seed, position).to(tl.uint32) % n.to(tl.uint32)
    elif MODE == "philox-masked":
        slot = tl.randint(seed, position) & 511
    elif MODE == "top-bits":
        slot = (key.to(tl.uint32) * 2654435761) >> 23
    elif MODE == "constant-modulus":
        slot = (key.to(tl.uint32) * 2654435761) % 1000
    elif MODE == "signed":
        slot = ((key * 1103515245 + 12345) % n + n) % n
    elif MODE == "absolute":
        slot = tl.abs((key * 1103515245 + 12345) % 1000)
    elif MODE == "positive":
        slot = ((key * 1103515245 + seed) >> 16 & 0x7FFF) % n
    elif MODE == "wide":
        mixed = key.to(tl.uint64) * 0x9E3779B97F4A7C15
        slot = (mixed ^ (mixed >> 29)) % n.to(tl.uint64)
    else:
        mixed = key.to(tl.uint32) ^ seed.to(tl.uint32)
        mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6B
        mixed = (mixed ^ (mixed >> 13)) * 0xC2B2AE35
        slot = (mixed ^ (mixed >> 16)) % n.to(tl.uint32)
    tl.atomic_add(x + slot, 1.0, tl.rand(seed, position) > 0.1)


@pytest.mark.parametrize(
    "mode",
    ["philox", "philox-masked", "top-bits", "constant-modulus", "signed", "absolute", "positive", "wide", "murmur"],
)
def test_hashing_is_clean_only_if_it_lands_in_range(mode):
    def run(size):
        return launch(hashed, 1000, tensor(size), ranged(64_000, 0, 2**31 - 1), 1000, 42, MODE=mode)

    assert_clean(run(1000))
    assert analysed(run(100)).verdict != "clean"


@triton.jit
def ring(x, stride, n):
    tl.store(x + n + tl.program_id(0) * stride % n, 1.0)


def test_a_remainder_does_not_excuse_a_stride():
    assert_clean(launch(ring, 14_000, tensor(2000), 151_655, 1000))
    assert first_fault(launch(ring, 15_000, tensor(2000), 151_655, 1000), "overflow").landing.inside_storage


@triton.jit
def channel(bias, n_channels):
    position = tl.program_id(0).to(tl.uint32) * 1024 + tl.arange(0, 1024).to(tl.uint32)
    tl.store(bias + position % n_channels.to(tl.uint32), 1.0)


@triton.jit
def polynomial_hash(x, keys, n):
    key = tl.load(keys + tl.arange(0, 32)).to(tl.uint32)
    tl.store(x + (key * 31 + 7) % n.to(tl.uint32), 1.0)


def test_an_unsigned_remainder_excuses_a_hash_but_not_a_position():
    assert_clean(launch(polynomial_hash, 1, tensor(3072), ranged(32, 0, 2**31 - 1), 3072))
    assert_clean(launch(channel, 2**22, tensor(3072), 3072))
    assert_clean(launch(channel, 2**23, tensor(4096), 4096))
    assert first_fault(launch(channel, 2**22 + 1, tensor(3072), 3072), "overflow").landing.inside_storage


@triton.jit
def compiler_tricks(x, index, n, MODE: tl.constexpr):
    lane = tl.arange(0, 128)
    value = tl.load(index + lane)
    if MODE == "range-check":
        tl.store(x + 40 + value, 1.0, (value >= -40) & (value < 60))
    elif MODE == "divisible":
        tl.store(x + lane % 100, 1.0, (value % 3 == 0) | (value % 12 == 0))
    elif MODE == "remainder":
        tl.store(x + 50 + value % 24 + value % 7 + value % 16, 1.0)
    elif MODE == "wide-division":
        tl.store(x + 50 + (value.to(tl.int64) * 2**20) % n.to(tl.int64), 1.0)
    else:
        tl.store(x + ((lane * 32 // 7 // 8) | 7), 1.0)


@pytest.mark.parametrize("mode", ["range-check", "divisible", "remainder", "wide-division", "packed"])
@pytest.mark.parametrize(
    "index", [ranged(128, -(10**9), 10**9), known(range(-64, 64)), known([-1] * 128)], ids=range(3)
)
def test_compiler_tricks_are_no_faults(mode, index):
    assert_clean(launch(compiler_tricks, 1, tensor(100), index, 49, MODE=mode))


@triton.jit
def distance(x, index, n):
    for i in range(n):
        tl.store(x + 50 + (i - tl.load(index + i)) // 3, 1.0)


@pytest.mark.parametrize("index", [ranged(20, 1, 90), ranged(20, -5, 90), known([7] * 20)], ids=range(3))
def test_a_negative_term_in_a_counter_that_the_compiler_widened(index):
    assert_clean(launch(distance, 1, tensor(100), index, 20))


@triton.jit
def scaled_remainder(x, start):
    position = start + tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(x + position % 64 * 48, 1.0)


@pytest.mark.parametrize("n_programs", [1, 2**24])
def test_a_mask_that_the_compiler_shortened(n_programs):
    assert_clean(launch(scaled_remainder, n_programs, tensor(64 * 48), 2**30))


@triton.jit
def guarded_remainder(x, stride):
    slot = (tl.program_id(0) * stride + tl.arange(0, 32)) % 1000
    tl.store(x + slot, 1.0, slot >= 0)


def test_a_wrap_that_turns_a_remainder_negative_and_so_masks_it():
    assert_clean(launch(guarded_remainder, 2, tensor(1000), 2**30))
    assert "should be unmasked" in first_fault(launch(guarded_remainder, 3, tensor(1000), 2**30), "overflow").message


@triton.jit
def narrowed_argument(x, start, TYPE: tl.constexpr):
    tl.store(x + start.to(TYPE), 1.0)


@pytest.mark.parametrize(("type_", "start"), [(tl.int16, 2**16 + 5), (tl.int32, 2**32 + 5)], ids=str)
def test_narrowing_an_argument(type_, start):
    fault = first_fault(launch(narrowed_argument, 1, tensor(2**33), start, TYPE=type_), "overflow")
    assert (fault.landing.offset_bytes, fault.arithmetic) == (20, f"{start:,} as {type_} is 5")
