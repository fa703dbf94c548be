"""Casts and arithmetic in narrow types are judged by their effect, whatever the source text looks like."""

import pytest
import triton
import triton.language as tl

from tests.audit.analysis.launching import assert_clean, blamed_text, first_fault, known, launch, ranged, tensor


@triton.jit
def low_byte(value):
    return value.to(tl.uint8)


@triton.jit(noinline=True)
def low_half(value):
    return value.to(tl.uint16)


@triton.jit(noinline=True)
def mark(x, place):
    tl.store(x + place, 1.0)


@triton.jit
def by_position(x, n, MODE: tl.constexpr):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    mask = i < n
    if MODE == "comment":
        j = i.to(tl.uint8)  # 25% of the bytes & no more
    elif MODE == "named-masks":
        positive = i > 0
        j, mask = i.to(tl.uint16), positive & mask
    elif MODE == "helper":
        j = low_byte(i)
    elif MODE == "halved":
        j = i.to(tl.uint8) >> 1
    elif MODE == "thirds":
        j = i.to(tl.uint16) // 3
    elif MODE == "mask":
        j = i & 255  # not i.to(tl.uint8)
    else:
        j = i % 64 * 4
        tl.store(x + j, low_byte(i).to(tl.float32))
    tl.store(x + j, 1.0, mask)


def positions(mode, n, size=None):
    return launch(by_position, triton.cdiv(n, 32), tensor(size or n), n, MODE=mode)


@pytest.mark.parametrize(
    ("mode", "last"), [("comment", 256), ("named-masks", 2**16), ("helper", 256), ("halved", 256), ("thirds", 2**16)]
)
def test_a_cast_that_loses_a_valid_position(mode, last):
    assert not assert_clean(positions(mode, last)).assumptions
    first_fault(positions(mode, last + 1), "overflow")


@triton.jit
def across_a_call(x, MODE: tl.constexpr):
    if MODE == "result":
        tl.store(x + low_half(tl.program_id(0)), 1.0)
    else:
        mark(x, tl.program_id(0).to(tl.uint16))


@pytest.mark.parametrize("mode", ["result", "argument"])
def test_a_cast_is_followed_through_a_function_that_is_not_inlined(mode):
    assert_clean(launch(across_a_call, 2**16, tensor(2**16), MODE=mode))
    first_fault(launch(across_a_call, 2**16 + 1, tensor(2**16 + 1), MODE=mode), "overflow")


@triton.jit
def in_a_loop(x, stride, n):
    for _ in range(n):
        tl.store(x + (tl.arange(0, 32) * stride).to(tl.uint16), 1.0)


def test_a_cast_that_the_compiler_moves_out_of_a_loop():
    assert not assert_clean(launch(in_a_loop, 1, tensor(2**20), 2114, 3)).assumptions
    first_fault(launch(in_a_loop, 1, tensor(2**20), 2115, 3), "overflow")


@triton.jit
def merged(x):
    lane = tl.arange(0, 16)
    is_positive = ((lane.to(tl.int8) + 7) * 7).to(tl.int32) >= 0
    tl.store(x + lane, 1.0, is_positive)


def test_a_wrap_that_leaves_no_instruction_is_an_assumption_with_its_line():
    (assumption,) = assert_clean(launch(merged, 1, tensor(32))).assumptions
    assert "fits in 8 bits" in assumption.statement
    assert blamed_text(assumption).startswith("is_positive =")


@triton.jit
def skips_padding(x, slots, NARROW: tl.constexpr):
    slot = tl.load(slots + tl.program_id(0))
    tl.store(x + slot, 1.0, slot.to(NARROW) >= 0)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_a_sign_test_after_a_cast(bits):
    def run(last):
        slots = ranged(8, -1, last, "int64")
        return launch(skips_padding, 8, tensor(last + 1), slots, NARROW=getattr(tl, f"int{bits}"))

    assert_clean(run(2 ** (bits - 1) - 1))
    first_fault(run(2 ** (bits - 1)), "overflow")


@pytest.mark.parametrize("mode", ["mask", "remainder beside a cast of data"])
def test_a_written_mask_is_no_cast(mode):
    assert not assert_clean(positions(mode, 1000)).assumptions


def test_a_cast_as_the_counter_of_a_ring():
    (assumption,) = assert_clean(positions("comment", 1000, size=256)).assumptions
    assert blamed_text(assumption).startswith("j = i.to(tl.uint8)")
    first_fault(positions("comment", 1000, size=255), "out-of-bounds")


@triton.jit
def by_code(x, codes, MODE: tl.constexpr):
    code = tl.load(codes + tl.program_id(0))
    if MODE == "times-width":
        start = code * 4
    elif MODE == "odd-width":
        start = code * 5
    elif MODE == "nibble":
        start = (code & 15) * 16
    else:
        start = code * 0
        for _ in range(tl.num_programs(0)):
            tl.store(x + start, 1.0)
            start += code
    tl.store(x + start + tl.arange(0, 4), 1.0)


@pytest.mark.parametrize(("mode", "last"), [("times-width", 63), ("odd-width", 51), ("running-sum", 31)])
def test_arithmetic_on_bytes_wraps(mode, last):
    assert_clean(launch(by_code, 8, tensor(4096), ranged(8, 0, last, "uint8"), MODE=mode))
    first_fault(launch(by_code, 8, tensor(4096), ranged(8, 0, last + 1, "uint8"), MODE=mode), "overflow")


def test_arithmetic_on_bytes_that_cannot_wrap():
    assert not assert_clean(launch(by_code, 8, tensor(4096), ranged(8, 0, 255, "uint8"), MODE="nibble")).assumptions


@triton.jit
def unpack(x, words, remap, MODE: tl.constexpr):
    word = tl.load(words + tl.program_id(0))
    if MODE == "bytes":
        tl.store(x + word.to(tl.uint8), 1.0)
        tl.store(x + (word >> 8).to(tl.uint8), 1.0)
    elif MODE == "codebooks":
        for book in tl.static_range(4):
            tl.store(x + book * 256 + (word >> 8 * book).to(tl.uint8), 1.0)
    elif MODE == "two-levels":
        tl.store(x + tl.load(remap + word.to(tl.uint8)), 1.0)
    elif MODE == "halves":
        tl.store(x + word.to(tl.uint16), 1.0)
    else:
        tl.store(x + (word & 0xFFFFFFFF) % 1000, 1.0)


@pytest.mark.parametrize(
    ("mode", "size"), [("bytes", 256), ("codebooks", 1024), ("two-levels", 100), ("halves", 2**16)]
)
@pytest.mark.parametrize(
    "words", [ranged(8, 0, 2**31 - 1), known([-1, 2**31 - 1, 256, 5, 0, 77_777, 3, 9])], ids=["any", "known"]
)
def test_a_cast_that_extracts_a_field(mode, size, words):
    def run(size):
        return launch(unpack, 8, tensor(size), words, ranged(256, 0, 99), MODE=mode)

    assert "extracts a field" in assert_clean(run(size)).assumptions[0].statement
    first_fault(run(size - 1 if mode != "codebooks" else 700), "out-of-bounds")


def test_a_written_mask_of_32_bits():
    assert_clean(launch(unpack, 8, tensor(1000), ranged(8, 0, 2**40, "int64"), ranged(1, 0, 1), MODE="low-word"))


@triton.jit
def guessed(x, keys, MODE: tl.constexpr):
    key = tl.load(keys + tl.arange(0, 32))
    if MODE == "hash":
        slot = (key.to(tl.uint32) * 2654435761) % 1000
    elif MODE == "row-stride":
        slot = (key.to(tl.uint32) * 151_655) >> 23
    else:
        slot = tl.where(key % 3 == 0, 0, 999)
    tl.store(x + slot, 1.0)


@pytest.mark.parametrize("mode", ["hash", "row-stride"])
def test_a_wrap_that_looks_like_a_hash_is_an_assumption_with_its_line(mode):
    assumptions = assert_clean(launch(guessed, 1, tensor(1000), ranged(32, 0, 10**9), MODE=mode)).assumptions
    assert all("hash" in it.statement for it in assumptions)
    assert any(blamed_text(it).startswith("slot = (key") for it in assumptions)
    assert not assert_clean(launch(guessed, 1, tensor(1000), ranged(32, 0, 1), MODE=mode)).assumptions


def test_the_compilers_test_of_divisibility_is_proved():
    assert not assert_clean(launch(guessed, 1, tensor(1000), ranged(32, 0, 10**9), MODE="divisible")).assumptions
