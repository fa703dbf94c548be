"""Wide loads from slots that are only 2-byte aligned.

In every token, a given head's field starts the same number of bytes after a multiple of WIDTH. That number is the skew.
A window that starts that much too early is aligned, so wide loads can read it. It begins with bytes of another field,
and misses as many bytes at the end of its own. Replacing the former by the latter gives the field rolled by the skew,
as `torch.roll` would. The query is read, and the output written, in the same rolled order, at no cost for each token.

`token_ptr` is a column of WIDTH-aligned pointers, one for each token, and `field_at` counts bytes from them.
"""

import triton
import triton.language as tl

from kernellib.ops._packed import choose_bits, load_with_gaps, permute

# The selector with which `permute` joins the low 16 bits of two words.
LOW_HALVES = tl.constexpr(0x5410)


@triton.jit
def load_fp16_bits(token_ptr: tl.tensor, field_at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load((token_ptr + field_at).to(tl.pointer_type(tl.uint16)), live, 0).to(tl.uint32)


@triton.jit
def load_words(
    token_ptr: tl.tensor, field_at: tl.tensor, live: tl.tensor, D: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Each token's field of D codes, as 32-bit words. A word holds four 8-bit codes, or eight smaller ones."""
    if BITS == 3:
        # Rolling by whole bytes would cut 3-bit codes in two, so every 16 codes take three loads of two bytes.
        triples = field_at + 6 * tl.arange(0, D // 16)
        first, middle = _gather_u16(token_ptr, triples, live), _gather_u16(token_ptr, triples + 2, live)
        last = _gather_u16(token_ptr, triples + 4, live)
        groups = tl.join(permute(first, middle, LOW_HALVES), permute(middle, last, 0x2541))
        words = _spread(groups).reshape(token_ptr.shape[0], D // 8)
    elif BITS == 8:
        # The field is loaded in two halves, so that four threads share a token, as the tensor cores expect.
        first = _load_rolled(token_ptr, field_at, live, 0, D // 8, D // 4, WIDTH)
        second = _load_rolled(token_ptr, field_at, live, D // 8, D // 8, D // 4, WIDTH)
        words = tl.join(first, second).reshape(token_ptr.shape[0], D // 4)
    else:
        words = _load_rolled(token_ptr, field_at, live, 0, D // 8, D // 8, WIDTH)
    return words


@triton.jit
def _load_rolled(
    token_ptr: tl.tensor,
    field_at: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    FIELD_WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """COUNT words of the rolled field, starting with word FIRST. The whole field has FIELD_WORDS words."""
    columns = tl.arange(FIRST, FIRST + COUNT)
    if WIDTH == 2:
        pairs = field_at + 4 * columns
        words = permute(_gather_u16(token_ptr, pairs, live), _gather_u16(token_ptr, pairs + 2, live), LOW_HALVES)
    else:
        window = (token_ptr + field_at // WIDTH * WIDTH).to(tl.pointer_type(tl.uint32)) + columns[None, :]
        words = tl.load(window, live, 0)
        if FIRST == 0:
            skew = field_at % WIDTH
            tail = tl.load(window + FIELD_WORDS, live & (columns[None, :] < WIDTH // 4) & (skew > 0))
            # Each word takes all four of its bytes from the tail, or its first two, or none.
            from_tail = skew - 4 * columns[None, :]
            words = permute(words, tail, tl.where(from_tail > 2, 0x7654, tl.where(from_tail > 0, 0x3254, 0x3210)))
    return words


@triton.jit
def _spread(group: tl.tensor) -> tl.tensor:
    """Move the eight 3-bit codes in a word's low 24 bits apart, so that each has four bits to itself."""
    group = choose_bits(0x0000_FFFF, group, group << 4)
    group = choose_bits(0x00FF_00FF, group, group << 2)
    return choose_bits(0x0F0F_0F0F, group, group << 1) & 0x7777_7777


@triton.jit
def _gather_u16(token_ptr: tl.tensor, offsets: tl.tensor, live: tl.tensor) -> tl.tensor:
    return load_with_gaps((token_ptr + offsets[None, :]).to(tl.pointer_type(tl.uint16)), live)
