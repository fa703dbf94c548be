"""Tiles of a state on tensor cores: their products with vectors, and the sum that gives the next state.

A tile has 16 rows. In `mma.sync`, thread 4 * group + member holds two rows, and here they are 2 * group and the next.
A dot product does not depend on the order of its columns, so a thread passes its 16-byte loads on as they are, and
loads the same columns of every vector. A result is four numbers: each of the two rows with each of two tokens, which
are 2 * member and the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from kernellib.ops._hopper import ptx
from kernellib.ops._launch.operation import VECTOR_BYTES
from kernellib.ops.gdn._cute_common import HEAD_SIZE, WARP

TILE_ROWS, MEMBERS = 16, 4
# A thread's share of a bf16 vector, in words of two columns.
WORDS = HEAD_SIZE // MEMBERS // 2
TF32_BITS, BF16_BITS = -(1 << 13), -(1 << 16)

Words = list[Int32]
Result = list[Float32]


@dataclass(frozen=True)
class Share:
    """What one block takes of a head."""

    warps: int
    tiles: int  # For each warp.
    resident: int  # The blocks that must fit an SM together, which limits a thread's registers.
    itemsize: int  # Of the state.

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * TILE_ROWS

    @property
    def loads(self) -> int:
        """For a thread's columns of one row."""
        return HEAD_SIZE * self.itemsize // (MEMBERS * VECTOR_BYTES)

    @property
    def shared_bytes(self) -> int:
        return self.rows * HEAD_SIZE * self.itemsize


class Place(NamedTuple):
    """A thread's place in the launch."""

    request: Int32
    head: Int32
    thread: Int32
    group: Int32
    member: Int32
    row: Int32  # The first of its two rows in its warp's first tile.


def find_place(share: Share, heads: int) -> Place:
    rest, part = ptx.divide(cute.arch.block_idx()[0], HEAD_SIZE // share.rows)
    thread = cute.arch.thread_idx()[0]
    warp, lane = ptx.divide(thread, WARP)
    group, member = ptx.divide(lane, MEMBERS)
    row = part * share.rows + warp * (share.tiles * TILE_ROWS) + 2 * group
    return Place(*ptx.divide(rest, heads), thread, group, member, row)


def _columns_at(gRow: cute.Tensor, place: Place, load: int, nbytes: int) -> Int32:
    return gRow.iterator.toint() + (load * MEMBERS + place.member) * nbytes


def load_vector(share: Share, place: Place, gVector: cute.Tensor, is_live: Boolean | bool = True) -> Words:
    """The thread's columns of a bf16 vector, or zeros."""
    count = WORDS // share.loads
    addresses = (_columns_at(gVector, place, load, 4 * count) for load in range(share.loads))
    return [word for address in addresses for word in ptx.load_global(address, count, is_live)]


def store_vector(share: Share, place: Place, gVector: cute.Tensor, words: Words, is_live: Boolean) -> None:
    count = WORDS // share.loads
    for load in range(share.loads):
        ptx.store_global(_columns_at(gVector, place, load, 4 * count), words[load * count :][:count], is_live)


def _staged_at(share: Share, place: Place, tile: int, row: int, load: int) -> Int32:
    number = (tile * 2 + row) * share.loads + load
    return ptx.shared_memory() + (number * share.warps * WARP + place.thread) * VECTOR_BYTES


def start_copies(share: Share, place: Place, gHead: cute.Tensor, is_live: Boolean) -> None:
    """Start to read all of the warp's tiles. They wait in shared memory, where they take up no registers.

    Each thread later reads only what it copied itself, so no barrier is needed.
    """
    for tile in range(share.tiles):
        for row in range(2):
            gRow = gHead[place.row + tile * TILE_ROWS + row, None]
            for load in range(share.loads):
                source = _columns_at(gRow, place, load, VECTOR_BYTES)
                ptx.copy_vector(_staged_at(share, place, tile, row, load), source, is_live)
        ptx.commit_copies()


def times_vectors(share: Share, place: Place, tile: int, vectors: Sequence[Words]) -> list[Result]:
    """Wait for a tile, and multiply it by each set of eight vectors, of which group g holds number g."""
    ptx.wait_for_groups(share.tiles - 1 - tile)
    sums, remainders = [list(ptx.ZEROS) for _ in vectors], [list(ptx.ZEROS) for _ in vectors]
    for load in range(share.loads):
        first, second = (ptx.load_words(_staged_at(share, place, tile, row, load), 4) for row in range(2))
        for at in (0, 2):
            left = [first[at], second[at], first[at + 1], second[at + 1]]
            if share.itemsize == 2:
                rights = [words[4 * load + at :][:2] for words in vectors]
                sums = [ptx.mma(left, right, each, "bf16") for right, each in zip(rights, sums, strict=True)]
                continue
            # An fp32 state goes in as two tf32 terms, which keep 22 of its 24 bits.
            high, low = _split([ptx.as_number(word) for word in left])
            rights = [_widen(words[2 * load + at // 2]) for words in vectors]
            sums = [ptx.mma(high, right, each, "tf32") for right, each in zip(rights, sums, strict=True)]
            remainders = [ptx.mma(low, right, each, "tf32") for right, each in zip(rights, remainders, strict=True)]
    if share.itemsize == 2:
        return sums
    return [[x + y for x, y in zip(*pair, strict=True)] for pair in zip(sums, remainders, strict=True)]


def times_keys(keys: Words, queries: Words, others: Words) -> Result:
    """The products of token `group`'s k, and then of its q, with the other vectors 2 * member and the next."""
    sums = list(ptx.ZEROS)
    for at in range(0, WORDS, 2):
        sums = ptx.mma([keys[at], queries[at], keys[at + 1], queries[at + 1]], others[at : at + 2], sums, "bf16")
    return sums


def add_weighted(sums: Result, weights: Result, factors: Sequence[Float32]) -> Result:
    """Add to each row's sum for token t the row's weights of eight keys, each times that key's factor for t.

    Group t holds the factors for token t, as `times_keys` leaves them. Three products of tf32 terms keep 21 bits.
    """
    (high, low), (high_factors, low_factors) = _split([weights[at] for at in (0, 2, 1, 3)]), _split(factors)
    added = list(ptx.ZEROS)
    for left, right in ((low, high_factors), (high, low_factors), (high, high_factors)):
        added = ptx.mma(left, right, added, "tf32")
    return [x + y for x, y in zip(sums, added, strict=True)]


def by_column(keys: Words) -> Words:
    """Transpose eight keys between the threads, for a product that sums over the keys."""
    return [ptx.transpose(word) for word in keys]


def store_updated(
    share: Share, place: Place, tile: int, gHead: cute.Tensor, decay: Float32, updates: Sequence[tuple[Result, Words]]
) -> None:
    """Store `decay * tile + weights @ keys`, summed over some weights and their keys from `by_column`."""
    # Tensor cores take bf16, so a weight is split into terms of 8 bits each: two for a bf16 state, and three for fp32.
    terms = [(term, keys) for weights, keys in updates for term in _bf16_terms(weights, 2 + (share.itemsize == 4))]
    if len(terms) % 2:
        terms.append(([Int32(0), Int32(0)], terms[-1][1]))
    words_in_load = WORDS // share.loads
    for load in range(share.loads):
        rows = [ptx.load_words(_staged_at(share, place, tile, row, load), 4) for row in range(2)]
        for at in range(words_in_load):
            word, added = load * words_in_load + at, list(ptx.ZEROS)
            for (term, keys), (next_term, next_keys) in zip(terms[::2], terms[1::2], strict=True):
                added = ptx.mma([*term, *next_term], [keys[word], next_keys[word]], added, "bf16")
            for row, words in enumerate(rows):
                old = _widen(words[at]) if share.itemsize == 2 else words[2 * at : 2 * at + 2]
                new = [decay * ptx.as_number(each) + added[2 * row + step] for step, each in enumerate(old)]
                if share.itemsize == 2:
                    words[at] = ptx.pack(*new, kind="bf16")
                else:
                    words[2 * at : 2 * at + 2] = map(ptx.as_word, new)
        for row, words in enumerate(rows):
            gRow = gHead[place.row + tile * TILE_ROWS + row, None]
            ptx.store_global(_columns_at(gRow, place, load, VECTOR_BYTES), words)


def _widen(pair: Int32) -> Words:
    """The bits of two bf16 numbers as fp32, which tf32 holds exactly."""
    return [pair << 16, pair & BF16_BITS]


def _split(numbers: Sequence[Float32]) -> tuple[Words, Words]:
    high = [ptx.as_word(number) & TF32_BITS for number in numbers]
    return high, [ptx.as_word(number - ptx.as_number(word)) for number, word in zip(numbers, high, strict=True)]


def _bf16_terms(weights: Result, count: int) -> list[Words]:
    """Each term has a word for each of the two rows."""
    terms: list[Words] = []
    for _ in range(count):
        terms.append([ptx.pack(*weights[at : at + 2], kind="bf16") for at in (0, 2)])
        rounded = [ptx.as_number(half) for pair in terms[-1] for half in _widen(pair)]
        weights = [weight - each for weight, each in zip(weights, rounded, strict=True)]
    return terms
