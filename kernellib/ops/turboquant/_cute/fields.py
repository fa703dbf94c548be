"""Turn a tile's codes in shared memory into the left operands of `mma`. Lane 4 g + t is member t of group g.

Keys have tokens on the rows: a lane holds a quarter of the dimensions of tokens g and g + 8. Values have dimensions on
the rows: a lane holds an eighth of the dimensions of tokens 2 t, 2 t + 1, 2 t + 8 and 2 t + 9. Which dimensions those
are does not matter, if the query and the output are indexed to match. They always come four in a row, as a quad.

- A field of 4- or 8-bit codes is read through the aligned window around it, with `ldmatrix`. The window's first vector
  starts with `skew` bytes of something else, and one select puts the field's last bytes in their place. That only
  rotates the dimensions.
- Such a rotation would cut 3-bit codes in two. So there, each lane loads the words around its own stretch of the field,
  and shifts them into place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops.turboquant._cute.tiling import Tiling

VECTOR = 16
# An entry for each byte holds the centroids of its two codes, once for each lane, so that no two lanes share a bank.
ENTRY_BYTES = 4 * WARP
TABLE_BYTES = 256 * ENTRY_BYTES
# A code that is masked where it lies, in the low 11 bits of an fp16 number, counts units of 2**-24 times its place.
SUBNORMAL_UNIT = 2.0**-24
CODE_PLACES = {4: (0, 4), 3: (0, 3, 6, 1, 4, 7, 2, 5)}


class Field(NamedTuple):
    """How one lane reads the keys or the values of its warp's tile."""

    bits: int
    head_size: int
    row_bytes: int
    is_key: bool
    address: Int32  # In the ring's first stage.
    first_byte: Int32  # Of the lane's share, from the field's start. It is negative where the window starts early.
    adjustment: Int32  # With 3 bits, the shift. Otherwise, the mask of the first vector's bits that are the field's.


def locate(tiling: Tiling, tile_at: Int32, *, is_key: bool) -> Field:
    """`tile_at` is the shared address of the tile's first slot."""
    slot, lane, row_bytes = tiling.slot, cute.arch.lane_idx(), tiling.row_bytes
    bits, start = (slot.key_bits, tile_at) if is_key else (slot.value_bits, tile_at + slot.values_at)
    group, member = lane >> 2, lane & 3
    if bits == 3:
        first_byte = (member if is_key else group) * _stretch_bytes(slot.head_size, is_key)
        address = ((start + first_byte) & ~3) + (group if is_key else 2 * member) * row_bytes
        adjustment = 8 * ((start + first_byte) & 3)
    else:
        first_byte = (4 * member if is_key else 2 * group) - (start & (VECTOR - 1))
        address = (start & -VECTOR) + (lane & 15) * row_bytes + (lane >> 4) * VECTOR
        # A word of keys is four bytes of one token. A word of values is the same two bytes of two tokens.
        low_is_foreign, high_is_foreign = first_byte >> 31, (first_byte + 2 * is_key) >> 31
        adjustment = (~low_is_foreign & 0xFFFF) | (~high_is_foreign << 16)
    return Field(bits, slot.head_size, row_bytes, is_key, ptx.pinned(address), first_byte, ptx.pinned(adjustment))


def quad_index(field: Field, quad: int) -> Int32:
    """The lane's quad number `quad` holds the four dimensions from 4 times this on."""
    if field.bits == 3:
        return ptx.divide(2 * field.first_byte, 3)[0] + quad
    quad_bytes = field.bits // 2
    vector, within = divmod(quad * quad_bytes, 4 if field.is_key else 2)
    field_bytes = field.head_size * field.bits // 8
    return ptx.divide((field.first_byte + VECTOR * vector + within) & (field_bytes - 1), quad_bytes)[0]


def load(field: Field, stage_offset: Int32) -> list[list[Int32]]:
    """The lane's words: a list for each token with 3 bits, and otherwise one for each half of the tile."""
    address = field.address + stage_offset
    if field.bits == 3:
        nbytes = _stretch_bytes(field.head_size, field.is_key)
        rows = (0, 8) if field.is_key else (0, 1, 8, 9)
        return [_load_stretch(address + row * field.row_bytes, nbytes, field.adjustment) for row in rows]
    vectors, transposed = field.head_size * field.bits // 8 // VECTOR, not field.is_key
    words = []
    for vector in range(0, vectors, 2):
        words += ptx.load_matrices(address + VECTOR * vector, 4, transposed=transposed)
    last = ptx.load_matrices(address + VECTOR * vectors, 2, transposed=transposed)
    return [[ptx.choose_bits(field.adjustment, words[half], last[half]), *words[2 + half :: 2]] for half in range(2)]


def key_pairs(field: Field, words: Sequence[Int32], quad: int, lane_table: Int32) -> list[Int32]:
    """One token's quad as two fp16 pairs."""
    if field.bits == 8:
        return ptx.widen_e4m3(words[quad])
    if field.bits == 4:
        places = [(words[quad // 2], 2 * (quad % 2) + pair) for pair in range(2)]
    else:
        # Pairs that are 24 bits apart are the first and the last byte of one shifted word. The table ignores the two
        # bits above a pair.
        start, byte = 48 * (quad // 4) + 12 * (quad % 2), 3 * (quad // 2 % 2)
        places = [(_bits_from(words, start + 6 * pair), byte) for pair in range(2)]
    return [ptx.load_word(ptx.scale_byte(word, byte, ENTRY_BYTES, lane_table)) for word, byte in places]


def value_pairs(field: Field, words: Sequence[Sequence[Int32]], index: int) -> list[Int32]:
    """The codes of the lane's dimension number `index`, as a subnormal pair for each half of the tile."""
    places = CODE_PLACES[field.bits]
    place = places[index % len(places)]
    if field.bits == 4:
        windows = [half[index // 4] >> 8 * (index // 2 % 2) for half in words]
    else:
        byte = (3 * (index % 8) - place) // 8
        eights = [_bits_from(token, 24 * (index // 8)) for token in words]
        windows = [ptx.permute(eights[first], eights[first + 1], 0x5410 + 0x1111 * byte) for first in (0, 2)]
    return [window & ((2**field.bits - 1) * 0x0001_0001 << place) for window in windows]


def value_unit(bits: int, index: int) -> float:
    """What a code of 1 is worth in `value_pairs`."""
    return SUBNORMAL_UNIT * 2 ** CODE_PLACES[bits][index % len(CODE_PLACES[bits])]


@cute.jit
def fill_table(table_at: Int32, mCentroids: cute.Tensor, bits: cutlass.Constexpr, threads: cutlass.Constexpr) -> None:
    """For the block's first `threads` threads."""
    for first in range_constexpr(0, TABLE_BYTES, VECTOR * threads):
        offset = first + VECTOR * cute.arch.thread_idx()[0]
        byte = ptx.divide(offset, ENTRY_BYTES)[0]
        pair = ptx.pack(*[Float32(mCentroids[(byte >> shift) & (2**bits - 1)]) for shift in (0, bits)])
        ptx.store_vector(table_at + offset, [pair] * 4)


def _stretch_bytes(head_size: int, is_key: bool) -> int:
    return head_size * 3 // 8 // (4 if is_key else 8)


def _load_stretch(address: Int32, nbytes: int, shift: Int32) -> list[Int32]:
    # Fields start at even addresses, so a stretch of an even size starts at most 2 bytes into a word.
    words = [ptx.load_word(address + offset) for offset in range(0, nbytes + 2 + nbytes % 2, 4)]
    return [ptx.shift_right(words[at], words[min(at + 1, len(words) - 1)], shift) for at in range((nbytes + 3) // 4)]


def _bits_from(words: Sequence[Int32], position: int) -> Int32:
    """32 bits of a stream. Those past its end hold anything."""
    at, shift = divmod(position, 32)
    return ptx.shift_right(words[at], words[min(at + 1, len(words) - 1)], shift) if shift else words[at]
