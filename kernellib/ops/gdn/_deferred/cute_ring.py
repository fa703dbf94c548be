"""A head's ring in the CuTe DSL kernel: its keys go to shared memory, and a thread holds its own row's updates."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._launch.operation import VECTOR_BYTES
from kernellib.ops.gdn._cute_common import HEAD_SIZE, clamp
from kernellib.ops.gdn._deferred.arguments import ENTRIES
from kernellib.ops.gdn._mma_state import GROUPS, Place, Staging, Words, load_vector
from kernellib.ops.gdn._mma_tokens import CHUNKS, Steps, load_products

ONE_BITS = 0x3F800000


class Ring(NamedTuple):
    """The whole tensors, or one head's part of them."""

    keys: cute.Tensor
    updates: cute.Tensor
    decays: cute.Tensor
    counts: cute.Tensor


def head_of(ring: Ring, slot: Int64, head: Int32) -> Ring:
    return Ring(*(mPart[(slot, head, *[None] * (len(mPart.shape) - 2))] for mPart in ring))


def count_entries(counts: Words, accepted: Any) -> Int32:
    """The entries that count. Each number is brought into range, so that no contents can lead outside the ring."""
    return cutlass.min(clamp(counts[0], ENTRIES) + clamp(counts[1], accepted), ENTRIES)


def start_loads(staging: Staging, place: Place, gRing: Ring, count: Int32) -> tuple[Float32, Words]:
    """Returns the decay of entry `lane`, and the row's updates. Entries from `count` on are neither read nor used."""
    own_entry, chunk = ptx.divide(place.row, CHUNKS)
    for first in range(0, ENTRIES, GROUPS):
        source = gRing.keys.iterator.toint() + Int64(place.row * VECTOR_BYTES) + first * 2 * HEAD_SIZE
        target = staging.vector_at(2 * staging.tokens + first + own_entry) + chunk * VECTOR_BYTES
        ptx.copy_vector(target, source, first + own_entry < count)
    (decay,) = ptx.load_global(gRing.decays.iterator.toint() + Int64(4 * place.lane), 1, place.lane < count, ONE_BITS)
    start = gRing.updates.iterator.toint() + Int64(place.row * staging.itemsize)
    bits = 8 * staging.itemsize
    updates = [ptx.load_global_bits(start + entry * staging.row_bytes, bits, count > entry) for entry in range(ENTRIES)]
    return ptx.as_number(decay), updates


def later_decays(place: Place, decay: Float32) -> tuple[Float32, Float32]:
    """What is left by now of entry `lane`, and of the stored state. It is a product, since a decay may be 0."""
    later = Float32(1.0)
    for distance in (1, 2, 4, 8):
        other = cute.arch.shuffle_sync_bfly(decay, distance)
        decay, later = decay * other, ptx.select(place.lane & distance == 0, later * other, later)
    return later, cute.arch.shuffle_sync(decay, 0)


def widen(staging: Staging, updates: Words) -> list[Float32]:
    return [ptx.as_number(bits << 16 if staging.itemsize == 2 else bits) for bits in updates]


def load_keys(staging: Staging, place: Place) -> list[Words]:
    return [
        load_vector(staging, place, 2 * staging.tokens + first + place.group) for first in range(0, ENTRIES, GROUPS)
    ]


def add_entries(staging: Staging, sums: list[Float32], updates: list[Float32]) -> list[Float32]:
    """Add the ring's part to a row's products with the tokens' vectors. The table has taken in the later decays."""
    for entry, update in enumerate(updates):
        products = load_products(staging, 2 * staging.tokens + entry)
        sums = [each + update * products[vector] for vector, each in enumerate(sums)]
    return sums


@cute.jit
def append(staging: cutlass.Constexpr, place: Place, gRing: Ring, steps: Steps, first: Int32, n_tokens: Int32) -> None:
    """Store the call's tokens as the entries from `first` on."""
    updates = gRing.updates.iterator + (first * HEAD_SIZE + place.row)
    for token in range_constexpr(staging.tokens):
        if token < n_tokens:
            cute.make_tensor(updates + token * HEAD_SIZE, 1)[0] = steps.weights[token].to(gRing.updates.element_type)
            if place.row == 0:
                gRing.decays[first + token] = steps.alphas[token]
    own_token, chunk = ptx.divide(place.row, CHUNKS)
    if own_token < n_tokens:
        words = ptx.load_words(staging.vector_at(2 * own_token) + chunk * VECTOR_BYTES, 4)
        ptx.store_global(gRing.keys.iterator.toint() + Int64(first * 2 * HEAD_SIZE + place.row * VECTOR_BYTES), words)
    if place.row == 0:
        gRing.counts[0], gRing.counts[1] = first, n_tokens
