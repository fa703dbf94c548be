"""Turn the slots of a tile of tokens into fp16 keys and values. Each instruction handles at least two numbers."""

import triton
import triton.language as tl

from kernellib.ops._packed import choose_bits, fma_halves, half_bits, halves, low_half, permute, widen_e4m3
from kernellib.ops.turboquant import _format
from kernellib.ops.turboquant._loads import load_fp16_bits, load_words
from kernellib.ops.turboquant._order import in_token_order, renumber

CORRECTION_EPSILON = tl.constexpr(_format.CORRECTION_EPSILON)
# Multiplying 16 bits by this copies them into both halves of a word.
BOTH_HALVES = tl.constexpr(0x0001_0001)
# The fp16 number 1.0, twice.
ONES = tl.constexpr(0x3C00_3C00)


@triton.jit
def load_table(centroids_ptr: tl.tensor, stride: tl.tensor, FIRST: tl.constexpr) -> tl.tuple:
    """Eight fp16 centroids in four registers: their low bytes, then their high bytes."""
    return (
        _byte_plane(centroids_ptr, stride, FIRST, 0),
        _byte_plane(centroids_ptr, stride, FIRST + 4, 0),
        _byte_plane(centroids_ptr, stride, FIRST, 8),
        _byte_plane(centroids_ptr, stride, FIRST + 4, 8),
    )


@triton.jit
def load_keys(
    token_ptr: tl.tensor,
    field_at: tl.tensor,
    live: tl.tensor,
    tables: tl.tuple,
    D: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM_CORRECTION: tl.constexpr,
) -> tl.tuple:
    """Returns the keys, and for each key the factor by which its scores must still be multiplied."""
    words = load_words(token_ptr, field_at, live, D, BITS, WIDTH)
    if BITS == 8:
        keys = halves(tl.join(widen_e4m3(words), widen_e4m3(words >> 16))).reshape(words.shape[0], D)
        norm = 1.0
    else:
        a, b = _look_up(words, tables, 0, BITS)
        c, d = _look_up(words, tables, 1, BITS)
        keys = _interleave(a, b, c, d)
        norm = low_half(load_fp16_bits(token_ptr, field_at + D * BITS // 8, live)).to(tl.float32)
        if NORM_CORRECTION:
            squares = fma_halves(a, a, fma_halves(b, b, fma_halves(c, c, fma_halves(d, d, 0))))
            squares = low_half(squares).to(tl.float32) + low_half(squares >> 16).to(tl.float32)
            # This is norm / sqrt(sum(squares)). With the norm outside the sum, Triton passes it through shared memory.
            norm = tl.rsqrt(tl.sum((squares + CORRECTION_EPSILON / (D // 8)) * (1 / (norm * norm)), 1))[:, None]
        norm += norm - norm  # An infinite norm becomes NaN. A score of -inf would drop the token in silence.
        norm = in_token_order(norm)
    return renumber(keys, BITS, IS_KEY=True), norm


@triton.jit
def load_values(
    token_ptr: tl.tensor, field_at: tl.tensor, live: tl.tensor, D: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    words = load_words(token_ptr, field_at, live, D, BITS, WIDTH)
    step = load_fp16_bits(token_ptr, field_at + D * BITS // 8, live) * BOTH_HALVES
    minimum = load_fp16_bits(token_ptr, field_at + D * BITS // 8 + 2, live) * BOTH_HALVES
    values = _interleave(
        _scale_pair(words, step, minimum, 0),
        _scale_pair(words, step, minimum, 1),
        _scale_pair(words >> 8, step, minimum, 0),
        _scale_pair(words >> 8, step, minimum, 1),
    )
    return renumber(values, BITS, IS_KEY=False)


@triton.jit
def _look_up(words: tl.tensor, tables: tl.tuple, HALF: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    """The centroids of four of each word's codes, as two pairs. The codes are the selector of a byte permutation."""
    selector = (words if BITS == 3 else words & 0x7777_7777) >> 16 * HALF
    low, high = permute(tables[0][0], tables[0][1], selector), permute(tables[0][2], tables[0][3], selector)
    if BITS == 4:
        is_upper = permute(words << 4, words, 0xD9C8 + 0x2222 * HALF)
        low = choose_bits(is_upper, permute(tables[1][0], tables[1][1], selector), low)
        high = choose_bits(is_upper, permute(tables[1][2], tables[1][3], selector), high)
    return permute(low, high, 0x5140), permute(low, high, 0x7362)


@triton.jit
def _scale_pair(words: tl.tensor, step: tl.tensor, minimum: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """code * step + minimum, for one code from each half of every word."""
    # In fp16, 1024 + code is the bits of 1024 with the code in bits 0 to 3, and 64 + code has the code in bits 4 to 7.
    MASK: tl.constexpr = 0x000F_000F if NIBBLE == 0 else 0x00F0_00F0
    BIAS: tl.constexpr = 0x6400_6400 if NIBBLE == 0 else 0x5400_5400
    codes = fma_halves(choose_bits(MASK, words, BIAS), ONES, BIAS | 0x8000_8000)  # The top bits negate the bias.
    return fma_halves(codes, step, minimum)


@triton.jit
def _interleave(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Merge four [T, W] tiles of fp16 pairs into one [T, 8 W] tile of fp16, taking a pair from each in turn."""
    return halves(tl.join(tl.join(first, third), tl.join(second, fourth))).reshape(first.shape[0], 8 * first.shape[1])


@triton.jit
def _byte_plane(centroids_ptr: tl.tensor, stride: tl.tensor, FIRST: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """A word with one byte of each of four centroids: the low byte if SHIFT is 0, and the high byte if it is 8."""
    plane = tl.cast(0, tl.uint32)
    for n in tl.static_range(4):
        plane |= (half_bits(tl.load(centroids_ptr + tl.cast(FIRST + n, tl.int64) * stride)) >> SHIFT & 0xFF) << 8 * n
    return plane
