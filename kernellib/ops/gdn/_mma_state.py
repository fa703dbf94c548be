"""A head's state on tensor cores: its products with vectors, and the sum that gives the next state.

A block of four warps takes a head, and thread r looks after row r. In `mma.sync`, lane 4 * group + member holds a part
of each of its group's rows instead, and `swap_in_group` goes between the two. A dot product does not depend on the
order of its columns, so a thread passes its 16-byte loads on as they are, and loads the same columns of every vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from kernellib.ops._hopper import ptx
from kernellib.ops._launch.operation import VECTOR_BYTES
from kernellib.ops.gdn._cute_common import HEAD_SIZE, WARP

MEMBERS, GROUPS = 4, 8
# A thread's share of a bf16 vector, in words of two columns.
WORDS = HEAD_SIZE // MEMBERS // 2
TF32_BITS, BF16_BITS = -(1 << 13), -(1 << 16)
# What the four members read of a row at once.
RUN_BYTES = MEMBERS * VECTOR_BYTES
# An SM's shared memory by architecture, and the part that the driver keeps for each block. The others have 100 KB.
SM_KILOBYTES, LEAST_KILOBYTES, RESERVED_BYTES = {80: 164, 90: 228, 100: 228, 103: 228}, 100, 1024

Words = list[Int32]


@dataclass(frozen=True)
class Staging:
    """Shared memory holds the state, then the vectors k0, q0, k1, q1 and so on, and then a table of their products."""

    arch: int
    itemsize: int  # Of the state.
    tokens: int  # The most that a call may have.
    entries: int = 0  # The keys of a ring, which follow the tokens' vectors.

    @property
    def row_bytes(self) -> int:
        return HEAD_SIZE * self.itemsize

    @property
    def loads(self) -> int:
        """For a thread's columns of one row."""
        return self.row_bytes // RUN_BYTES

    @property
    def vector_pitch(self) -> int:
        """The padding puts neighbouring groups' reads in different banks."""
        return 2 * HEAD_SIZE + 2 * HEAD_SIZE // self.loads

    @property
    def shared_bytes(self) -> int:
        return HEAD_SIZE * self.row_bytes + (2 * self.tokens + self.entries) * (self.vector_pitch + 8 * self.tokens)

    @property
    def resident(self) -> int:
        """The blocks that share an SM. More than 4 or 5 would leave a thread too few registers.

        CuTe DSL asks the driver for the shared memory of all of them, so they must fit.
        """
        room = 1024 * SM_KILOBYTES.get(self.arch, LEAST_KILOBYTES)
        return min(5 if self.tokens == 1 else 4, room // (self.shared_bytes + RESERVED_BYTES))

    def vector_at(self, vector: Any) -> Int32:
        return ptx.shared_memory() + HEAD_SIZE * self.row_bytes + vector * self.vector_pitch

    def product_at(self, vector: Any, other: Any) -> Int32:
        """`other` is one of the tokens' vectors."""
        return self.vector_at(2 * self.tokens + self.entries) + 4 * (vector * 2 * self.tokens + other)


class Place(NamedTuple):
    """A thread's place in the launch."""

    request: Int32
    head: Int32
    row: Int32
    lane: Int32
    group: Int32
    member: Int32


def find_place(heads: int) -> Place:
    row = cute.arch.thread_idx()[0]
    lane = row & (WARP - 1)
    return Place(*ptx.divide(cute.arch.block_idx()[0], heads), row, lane, *ptx.divide(lane, MEMBERS))


def start_copies(staging: Staging, place: Place, head_at: Int64) -> None:
    """Start to copy the warp's 32 rows to shared memory, 512 neighbouring bytes at a time.

    Two groups read at once, and their rows would lie in the same banks. So an odd group's rows swap neighbouring runs.
    """
    first = (place.row - place.lane) * staging.row_bytes + place.lane * VECTOR_BYTES
    targets, source = [ptx.shared_memory() + (first ^ twist) for twist in (0, RUN_BYTES)], head_at + Int64(first)
    for offset in range(0, WARP * staging.row_bytes, WARP * VECTOR_BYTES):
        ptx.copy_vector(targets[offset // (MEMBERS * staging.row_bytes) % 2] + offset, source + offset)


def _offset_in_head(staging: Staging, place: Place) -> Int32:
    """Of the thread's first columns in its group's first row."""
    return (place.row - place.member) * staging.row_bytes + place.member * VECTOR_BYTES


def _load_rows(staging: Staging, place: Place, load: int) -> list[Words]:
    """Four words of each of the group's four rows."""
    start = ptx.shared_memory() + (_offset_in_head(staging, place) ^ ((place.group + load) & 1) * RUN_BYTES)
    return [ptx.load_words(start + row * staging.row_bytes + load // 2 * 2 * RUN_BYTES, 4) for row in range(MEMBERS)]


def load_vector(staging: Staging, place: Place, vector: Int32) -> Words:
    """The thread's columns of a vector in shared memory."""
    count = WORDS // staging.loads
    start = staging.vector_at(vector) + place.member * 4 * count
    return [word for load in range(staging.loads) for word in ptx.load_words(start + load * MEMBERS * 4 * count, count)]


def swap_in_group(place: Place, values: Sequence[Any]) -> list[Any]:
    """A 4 x 4 transpose: a member's value n goes to member n."""
    values = list(values)
    for distance, lows in ((1, (0, 2)), (2, (0, 1))):
        is_high = place.member & distance != 0
        for low in lows:
            first, second = values[low], values[low + distance]
            got = cute.arch.shuffle_sync_bfly(ptx.select(is_high, first, second), distance)
            values[low], values[low + distance] = ptx.select(is_high, got, first), ptx.select(is_high, second, got)
    return values


def state_times(staging: Staging, place: Place, octets: Sequence[Words]) -> list[Float32]:
    """The products of the thread's own row with the tokens' vectors. In each octet, group g holds vector g."""
    # The sums of each octet with two pairs of rows. An fp32 state goes in as two tf32 terms, which keep 22 bits.
    sums = [[[list(ptx.ZEROS) for _term in range(staging.itemsize // 2)] for _pair in range(2)] for _ in octets]
    for load in range(staging.loads):
        rows = _load_rows(staging, place, load)
        for at, pair in ((0, 0), (0, 1), (2, 0), (2, 1)):
            left = [rows[2 * pair + row][at + step] for step in range(2) for row in range(2)]
            terms, kind = ([left], "bf16") if staging.itemsize == 2 else (_tf32_terms(left), "tf32")
            for words, own in zip(octets, sums, strict=True):
                right = words[4 * load + at :][:2] if staging.itemsize == 2 else _widen(words[2 * load + at // 2])
                own[pair] = [ptx.mma(term, right, each, kind) for term, each in zip(terms, own[pair], strict=True)]
    products = []
    for own in sums:
        # A member has each row's products with one token's k and q, and needs one row's with every token's.
        totals = [sum((term[at] for term in terms[1:]), terms[0][at]) for terms in own for at in range(4)]
        with_k, with_q = swap_in_group(place, totals[0::2]), swap_in_group(place, totals[1::2])
        products += [each for token in zip(with_k, with_q, strict=True) for each in token]
    return products[: 2 * staging.tokens]


def vectors_times(first: Words, second: Words, octet: Words) -> list[Float32]:
    """The products of two of the group's vectors with the octet's vectors 2 * member and the next."""
    sums = list(ptx.ZEROS)
    for at in range(0, WORDS, 2):
        sums = ptx.mma([first[at], second[at], first[at + 1], second[at + 1]], octet[at : at + 2], sums, "bf16")
    return sums


def store_updated(
    staging: Staging, place: Place, head_at: Int64, decay: Float32, weights: list[Float32], keys: Sequence[Words]
) -> None:
    """Store `decay * state + weights @ keys`. The weights are the thread's own row's, eight for each octet of keys."""
    terms = []
    for octet, words in enumerate(keys):
        # The sum now runs over the keys, so they are transposed. Tensor cores take bf16, so a weight is split into
        # terms of 8 bits each: two for a bf16 state, and three for fp32.
        columns = [ptx.transpose(word) for word in words]
        split = _bf16_terms(weights[octet * GROUPS :][:GROUPS], 2 + (staging.itemsize == 4))
        terms += [(swap_in_group(place, term), columns) for term in split]
    if len(terms) % 2:
        terms.append(([Int32(0)] * MEMBERS, terms[-1][1]))
    target, words_in_load = head_at + Int64(_offset_in_head(staging, place)), WORDS // staging.loads
    for load in range(staging.loads):
        rows = _load_rows(staging, place, load)
        for at in range(words_in_load):
            added = [each for pair in (0, 2) for each in _outer_sum(terms, pair, load * words_in_load + at)]
            for row, words in enumerate(rows):
                old = _widen(words[at]) if staging.itemsize == 2 else words[2 * at : 2 * at + 2]
                new = [decay * ptx.as_number(each) + added[2 * row + step] for step, each in enumerate(old)]
                if staging.itemsize == 2:
                    words[at] = ptx.pack(new[0], new[1], "bf16")
                else:
                    words[2 * at : 2 * at + 2] = map(ptx.as_word, new)
        for row, words in enumerate(rows):
            ptx.store_global(target + (row * staging.row_bytes + load * RUN_BYTES), words)


def _outer_sum(terms: list[tuple[Words, Words]], row: int, word: int) -> list[Float32]:
    """What the terms add to two columns of a row, and of the next row. One `mma.sync` takes two terms."""
    added = list(ptx.ZEROS)
    for (term, keys), (next_term, next_keys) in zip(terms[::2], terms[1::2], strict=True):
        added = ptx.mma([*term[row : row + 2], *next_term[row : row + 2]], [keys[word], next_keys[word]], added, "bf16")
    return added


def _widen(pair: Int32) -> Words:
    """The bits of two bf16 numbers as fp32, which tf32 holds exactly."""
    return [pair << 16, pair & BF16_BITS]


def _tf32_terms(words: Words) -> list[Words]:
    high = [word & TF32_BITS for word in words]
    return [high, [ptx.as_word(ptx.as_number(x) - ptx.as_number(y)) for x, y in zip(words, high, strict=True)]]


def _bf16_terms(weights: list[Float32], count: int) -> list[Words]:
    """Each term has eight weights in four words."""
    terms: list[Words] = []
    weights = weights + [Float32(0.0)] * (GROUPS - len(weights))
    for _ in range(count):
        terms.append([ptx.pack(weights[at], weights[at + 1], "bf16") for at in range(0, GROUPS, 2)])
        rounded = [ptx.as_number(half) for pair in terms[-1] for half in _widen(pair)]
        weights = [weight - each for weight, each in zip(weights, rounded, strict=True)]
    return terms
