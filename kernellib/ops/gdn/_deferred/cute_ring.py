"""A head's ring as a warp holds it: two groups of eight entries, laid out like the tokens of `_mma_tokens.py`."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops.gdn._cute_common import clamp
from kernellib.ops.gdn._deferred.arguments import ENTRIES
from kernellib.ops.gdn._mma_state import TILE_ROWS, Place, Result, Share, Words, load_vector, store_vector
from kernellib.ops.gdn._mma_tokens import GROUP, later_products, own_tokens

STARTS = range(0, ENTRIES, GROUP)


class Ring(NamedTuple):
    """The whole tensors, or one head's part of them."""

    keys: cute.Tensor
    updates: cute.Tensor
    decays: cute.Tensor
    counts: cute.Tensor


def head_of(ring: Ring, slot: cutlass.Int64, head: Int32) -> Ring:
    return Ring(*(mPart[(slot, head, *[None] * (len(mPart.shape) - 2))] for mPart in ring))


def load_counts(gRing: Ring, live: Boolean) -> Words:
    return [ptx.load_global(gRing.counts.iterator.toint() + 4 * at, 1, live)[0] for at in range(2)]


def count_entries(counts: Words, accepted: Int32) -> Int32:
    """The entries that count. Each number is brought into range, so that no contents can lead outside the ring."""
    return cutlass.min(clamp(counts[0], ENTRIES) + clamp(counts[1], accepted), ENTRIES)


def load_keys(share: Share, place: Place, gRing: Ring, count: Int32) -> list[Words]:
    """Entries from `count` on are not read, and are zeros."""
    entries = [start + place.group for start in STARTS]
    return [load_vector(share, place, gRing.keys[entry, None], entry < count) for entry in entries]


def load_decays(place: Place, gRing: Ring, count: Int32) -> list[Words]:
    one, entries = 0x3F800000, [[start + token for token in own_tokens(place)] for start in STARTS]
    start = gRing.decays.iterator.toint()
    return [[ptx.load_global(start + 4 * entry, 1, entry < count, one)[0] for entry in each] for each in entries]


def load_updates(share: Share, place: Place, tile: int, gRing: Ring, count: Int32) -> list[list[Words]]:
    """For each group and each of the member's two entries, the thread's two rows as they are stored."""
    entries = [[start + token for token in own_tokens(place)] for start in STARTS]
    return [
        [
            ptx.load_global(_rows_at(share, place, tile, gRing, entry), share.itemsize // 2, entry < count)
            for entry in each
        ]
        for each in entries
    ]


def _rows_at(share: Share, place: Place, tile: int, gRing: Ring, entry: Int32) -> cutlass.Int64:
    return gRing.updates[entry, None].iterator.toint() + (place.row + tile * TILE_ROWS) * share.itemsize


def fade(place: Place, decays: list[Words]) -> tuple[list[list[Float32]], Float32]:
    """What is left by now of each of the member's entries, and of the stored state."""
    (early, early_total), (late, late_total) = (later_products(place, [*map(ptx.as_number, each)]) for each in decays)
    return [[each * late_total for each in early], late], early_total * late_total


def faded_weights(share: Share, updates: list[Words], fades: list[Float32]) -> Result:
    rows = [ptx.unpack(words[0], "bf16") if share.itemsize == 2 else [*map(ptx.as_number, words)] for words in updates]
    return [rows[entry][row] * fades[entry] for row in range(2) for entry in range(2)]


def store_updates(
    share: Share, place: Place, tile: int, gRing: Ring, weights: Result, first_entry: Int32, n_new: Int32
) -> None:
    for e, token in enumerate(own_tokens(place)):
        rows = weights[e::2]
        words = [ptx.pack(*rows, kind="bf16")] if share.itemsize == 2 else [*map(ptx.as_word, rows)]
        ptx.store_global(_rows_at(share, place, tile, gRing, first_entry + token), words, token < n_new)


@cute.jit
def store_tokens(
    share: cutlass.Constexpr,
    place: Place,
    gRing: Ring,
    keys: Words,
    alphas: list[Float32],
    first_entry: Int32,
    n_new: Int32,
) -> None:
    """For one warp. It stores what all the rows share: the new keys and decays, and the counts."""
    store_vector(share, place, gRing.keys[first_entry + place.group, None], keys, place.group < n_new)
    for e in range_constexpr(2):
        if (place.group == 0) & (2 * place.member + e < n_new):
            gRing.decays[first_entry + 2 * place.member + e] = alphas[e]
    if place.thread == 0:
        gRing.counts[0], gRing.counts[1] = first_entry, n_new
