"""Compress keys and values into the cache on Hopper, for coded keys.

A warp takes one or two layers at a time, each of which is 8 (token, head) rows.
The slots are put together in shared memory, so that the whole warp can write each one to the cache.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32, const_expr, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.vectors import load_vectors
from kernellib.ops.turboquant._cute import matrix, quantise
from kernellib.ops.turboquant._cute.quantise import LAYER, OCTET, STRIP
from kernellib.ops.turboquant._format import SlotFormat

# Shared memory holds the midpoints, the rotation, and each warp's slots, in that order.
MATRIX_AT = 64
WARPS, MAX_LAYERS = 16, 2
# The strips of keys that fit a thread's registers beside as many of values.
MAX_STRIPS = 8
FEWEST_REGISTERS, MOST_REGISTERS = 24, 232


class Tensors(NamedTuple):
    mKey: cute.Tensor
    mValue: cute.Tensor
    mCache: cute.Tensor
    mSlots: cute.Tensor


class Tables(NamedTuple):
    rotation: matrix.Matrix
    midpoints: quantise.Midpoints


@dataclass(frozen=True)
class TurboQuantStore:
    slot: SlotFormat

    @property
    def strips(self) -> int:
        return self.slot.head_size // STRIP

    @property
    def slot_pitch(self) -> int:
        """Holds the largest slot, and puts the 8 slots that a warp writes at once in different banks."""
        return self.slot.head_size + 16

    @property
    def slots_offset(self) -> int:
        return MATRIX_AT + matrix.shared_bytes(self.slot.head_size)

    @cute.jit
    def __call__(
        self,
        mKey: cute.Tensor,
        mValue: cute.Tensor,
        mCache: cute.Tensor,
        mSlots: cute.Tensor,
        mRotation: cute.Tensor,
        mMidpoints: cute.Tensor,
        blocks: Int32,
        stream: Any,
    ) -> None:
        self.kernel(mKey, mValue, mCache, mSlots, mRotation, mMidpoints).launch(
            grid=(blocks, 1, 1),
            block=(WARP * WARPS, 1, 1),
            # `write_slots` loads two bytes in every lane, also in those that are past the end of the last slot.
            smem=self.slots_offset + WARPS * MAX_LAYERS * LAYER * self.slot_pitch + 2 * WARP,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        mKey: cute.Tensor,
        mValue: cute.Tensor,
        mCache: cute.Tensor,
        mSlots: cute.Tensor,
        mRotation: cute.Tensor,
        mMidpoints: cute.Tensor,
    ) -> None:
        shared_at, tensors = ptx.shared_memory(), Tensors(mKey, mValue, mCache, mSlots)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        quantise.sort_midpoints(shared_at, mMidpoints, self.slot.key_bits)
        rotation = matrix.load(mRotation, shared_at + MATRIX_AT, WARPS)
        tables = Tables(rotation, quantise.read_midpoints(shared_at, self.slot.key_bits))
        if rotation.is_sylvester:
            self.store_layers(tensors, tables, 1, WARPS)
        elif const_expr(self.slot.head_size <= 128):
            self.store_layers(tensors, tables, 2, WARPS)
        elif cute.arch.thread_idx()[0] < WARP * WARPS // 2:
            # Two keys of 256 dimensions need nearly twice the registers, so half the warps give theirs up.
            ptx.set_registers("inc", MOST_REGISTERS)
            self.store_layers(tensors, tables, 2, WARPS // 2)
        else:
            ptx.set_registers("dec", FEWEST_REGISTERS)

    @cute.jit
    def store_layers(
        self, tensors: Tensors, tables: Tables, layers: cutlass.Constexpr, warps: cutlass.Constexpr
    ) -> None:
        """Neighbouring layers go to different blocks, so that a small batch has an SM for each."""
        warp, lane = ptx.divide(cute.arch.thread_idx()[0], WARP)
        n_rows, blocks = tensors.mKey.shape[0] * tensors.mKey.shape[1], cute.arch.grid_dim()[0]
        gap = warps * blocks * LAYER
        slots_at = ptx.shared_memory() + self.slots_offset + warp * MAX_LAYERS * LAYER * self.slot_pitch
        own_slots = [slots_at + ((lane >> 2) + LAYER * layer) * self.slot_pitch for layer in range(layers)]
        for first in cutlass.range((warp * blocks + cute.arch.block_idx()[0]) * LAYER, n_rows, layers * gap, unroll=1):
            rows = [cutlass.min(first + layer * gap + (lane >> 2), n_rows - 1) for layer in range(layers)]
            rValues = self.load_rows(tensors.mValue, rows)
            # With two layers of 256 dimensions, there is no room for keys and values together.
            rKeys = self.load_rows(tensors.mKey, rows) if const_expr(layers * self.strips <= MAX_STRIPS) else None
            layer, in_layer = ptx.divide(lane & (layers * LAYER - 1), LAYER)
            page, in_page = self.find_slot(tensors.mCache, tensors.mSlots, first + layer * gap + in_layer)
            if const_expr(rKeys is None):
                self.compress_values(rValues, own_slots)
                self.compress_keys(self.load_rows(tensors.mKey, rows), own_slots, tables)
                self.prefetch_rows(tensors, [row + layers * gap for row in rows])
            else:
                self.prefetch_rows(tensors, [row + layers * gap for row in rows])
                self.compress_values(rValues, own_slots)
                self.compress_keys(rKeys, own_slots, tables)
            cute.arch.sync_warp()
            self.write_slots(tensors.mCache, page, in_page, slots_at, layers * LAYER)
            cute.arch.sync_warp()

    def load_rows(self, mVectors: cute.Tensor, rows: list[Int32]) -> list[cute.Tensor]:
        """The lane's octets of its rows."""
        octets = [4 * strip + (cute.arch.lane_idx() & 3) for strip in range(self.strips)]
        places = [ptx.divide(row, mVectors.shape[1]) for row in rows]
        return [load_vectors(mVectors[token, head, None], octets, OCTET) for token, head in places]

    def prefetch_rows(self, tensors: Tensors, rows: list[Int32]) -> None:
        """Into L2, which is a tenth faster on a large batch (H200). A quarter of a row is at most one cache line."""
        n_tokens, kv_heads, head_size = tensors.mKey.shape
        for row in rows:
            token, head = ptx.divide(cutlass.min(row, n_tokens * kv_heads - 1), kv_heads)
            for mVectors in (tensors.mKey, tensors.mValue):
                offset = mVectors.layout((token, head, (cute.arch.lane_idx() & 3) * (head_size // 4)))
                ptx.prefetch_global((mVectors.iterator + offset).toint())

    def find_slot(self, mCache: cute.Tensor, mSlots: cute.Tensor, row: Int32) -> tuple[Int32, Int32]:
        """A row's page, which is -1 if the row is not stored, and its offset in that page."""
        n_pages, page_tokens, kv_heads, _ = mCache.shape
        n_tokens, n_slots = mSlots.shape[0], n_pages * page_tokens
        token, head = ptx.divide(row, kv_heads)
        slot = mSlots[cutlass.min(token, n_tokens - 1)]
        page, position = ptx.divide(Int32(cutlass.max(cutlass.min(slot, n_slots - 1), 0)), page_tokens)
        is_stored = (token < n_tokens) & (slot >= 0) & (slot < n_slots)
        in_page = Int32(Int64(position) * mCache.stride[1] + Int64(head) * mCache.stride[2])
        return ptx.select(is_stored, page, Int32(-1)), in_page

    @cute.jit
    def compress_values(self, rValues: Any, own_slots: Any) -> None:
        slot = self.slot
        for layer in range_constexpr(len(rValues)):
            words, step, minimum = quantise.value_words(rValues[layer], slot.value_bits)
            for strip in range_constexpr(self.strips):
                self.put_codes(own_slots[layer] + slot.values_at, strip, words[strip], slot.value_bits)
            self.put_scale(own_slots[layer] + slot.step_at, step)
            self.put_scale(own_slots[layer] + slot.step_at + 2, minimum)

    @cute.jit
    def compress_keys(self, rKeys: Any, own_slots: Any, tables: Tables) -> None:
        """One key to a lane goes with Sylvester's matrix, and two with any other."""
        lifted = [self.lift_key(rKeys[layer], own_slots[layer], tables.rotation) for layer in range(len(rKeys))]
        pairs, factors = zip(*lifted, strict=True)
        if const_expr(len(rKeys) == 1):
            octets = matrix.multiply_by_butterflies(tables.rotation, pairs[0])
            for strip in range_constexpr(self.strips):
                self.put_keys(strip, [octets[strip]], factors, own_slots, tables.midpoints)
        else:
            for strip in cutlass.range(self.strips, unroll=1):
                self.put_keys(
                    strip, matrix.multiply(tables.rotation, pairs, strip), factors, own_slots, tables.midpoints
                )

    def lift_key(self, rKey: cute.Tensor, slot_at: Int32, rotation: matrix.Matrix) -> tuple[list[Int32], Float32]:
        """Put the key's norm in its slot. Returns its pairs, and the factor that takes their product to length 1."""
        pairs, norm, to_unit = quantise.lift_key(rKey)
        self.put_scale(slot_at + self.slot.norm_at, norm)
        return pairs, to_unit * rotation.unscale

    @cute.jit
    def put_scale(self, scale_at: Int32, scale: Float32) -> None:
        if cute.arch.lane_idx() & 3 == 0:
            ptx.store_low_bits(scale_at, ptx.pack(scale, scale), 16)

    def put_keys(self, strip: Int32 | int, octets: Any, factors: Any, own_slots: Any, midpoints: Any) -> None:
        for octet, factor, slot_at in zip(octets, factors, own_slots, strict=True):
            word = quantise.key_word([number * factor for number in octet], midpoints)
            self.put_codes(slot_at, strip, word, self.slot.key_bits)

    def put_codes(self, field_at: Int32, strip: Any, word: Int32, bits: int) -> None:
        """An octet's codes fill `bits` bytes, in pieces as wide as their alignment."""
        piece = 16 if bits == 4 else 8
        octet_at = field_at + (4 * strip + (cute.arch.lane_idx() & 3)) * bits
        for first in range(0, OCTET * bits, piece):
            ptx.store_low_bits(octet_at + first // 8, word >> first, piece)

    def write_slots(self, mCache: cute.Tensor, own_page: Int32, own_in_page: Int32, slots_at: Int32, rows: int) -> None:
        """Lane r knows where row r goes. Slots are only 2-byte aligned, so each lane moves two bytes at a time."""
        # A slot of 64 dimensions would leave most of a warp's second store idle: 57 us against 63 (H200).
        lanes = 8 if self.slot.head_size == 64 else WARP
        own_row, own_pair = ptx.divide(cute.arch.lane_idx(), lanes)
        byte = 2 * own_pair
        for first_row in range(0, rows, WARP // lanes):
            row = first_row + own_row
            page, in_page = cute.arch.shuffle_sync(own_page, row), cute.arch.shuffle_sync(own_in_page, row)
            # A page's offset passes 2**31 in any real cache, so the product of these two 32-bit numbers is 64-bit.
            target = (
                mCache.iterator.toint() + Int64(page) * Int64(Int32(mCache.stride[0])) + Int64(Uint32(in_page + byte))
            )
            for first in range(0, self.slot.size, 2 * lanes):
                pair = ptx.load_low_half(slots_at + row * self.slot_pitch + first + byte)
                is_inside = first + 2 * lanes <= self.slot.size or byte < self.slot.size - first
                ptx.store_global_half(target + first, pair, (page >= 0) & is_inside)
