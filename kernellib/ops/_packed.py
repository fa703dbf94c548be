"""Work on packed 32-bit words. `_launch/packed_emulation.py` runs each PTX instruction here in the interpreter."""

import triton
import triton.language as tl

PERMUTE = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
CHOOSE_BITS = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xCA;")
FMA_HALVES = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")
COPY = tl.constexpr("mov.b32 $0, $1;")
WIDEN_E4M3 = tl.constexpr("{.reg .b16 pair; cvt.u16.u32 pair, $1; cvt.rn.f16x2.e4m3x2 $0, pair;}")
# Where no axis of an access is contiguous, Triton 3.6 lays a warp along the first, and later versions along the last.
WARPS_FOLLOW_FIRST_AXIS = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def load_with_gaps(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A 2-D load of elements that are not neighbours, arranged so that each warp stays within a few rows."""
    return tl.load(pointers.T, mask.T, 0).T if WARPS_FOLLOW_FIRST_AXIS else tl.load(pointers, mask, 0)


@triton.jit
def store_with_gaps(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if WARPS_FOLLOW_FIRST_AXIS:
        tl.store(pointers.T, values.T, mask.T)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Pick four bytes. Those of `low` are numbered 0 to 3, and those of `high` 4 to 7.

    Hex digit i of `selector`, counted from the right, names byte i of the result. Adding 8 to a digit gives 0xFF
    if the top bit of that byte is set, and otherwise 0.
    """
    return _ternary(PERMUTE, low, high, selector)


@triton.jit
def choose_bits(mask: tl.tensor, where_set: tl.tensor, where_clear: tl.tensor) -> tl.tensor:
    """Each bit comes from `where_set` or `where_clear`, as `mask` says. The compiler would use two instructions."""
    return _ternary(CHOOSE_BITS, mask, where_set, where_clear)


@triton.jit
def fma_halves(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, on the two fp16 numbers in each word."""
    return _ternary(FMA_HALVES, a, b, c)


@triton.jit
def widen_e4m3(words: tl.tensor) -> tl.tensor:
    """The two FP8 numbers in each word's low half, as two fp16 numbers."""
    return tl.inline_asm_elementwise(WIDEN_E4M3, "=r,r", [words], tl.uint32, is_pure=True, pack=1)


@triton.jit
def opaque(tile: tl.tensor) -> tl.tensor:
    """The same fp16 tile, with its history hidden from Triton's heuristics. ptxas removes the copy."""
    return tl.inline_asm_elementwise(COPY, "=r,r", [tile], tl.float16, is_pure=False, pack=2)


@triton.jit
def half_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def low_half(words: tl.tensor) -> tl.tensor:
    return words.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def halves(words: tl.tensor) -> tl.tensor:
    """Each word as its two fp16 numbers, along a new last axis."""
    return tl.join(low_half(words), low_half(words >> 16))


@triton.jit
def _ternary(INSTRUCTION: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    operands = [tl.cast(a, tl.uint32), tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)]
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r,r", operands, tl.uint32, is_pure=True, pack=1)
