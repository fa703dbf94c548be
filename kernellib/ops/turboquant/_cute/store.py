"""Compress keys and values into the cache on Hopper, for coded keys. A warp takes 16 (token, head) rows at a time.

The slots are put together in shared memory, so that the whole warp can write each one to the cache.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32, const_expr, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.vectors import load_vectors
from kernellib.ops.turboquant._cute import matrix, quantise
from kernellib.ops.turboquant._cute.quantise import OCTET, STRIP
from kernellib.ops.turboquant._cute.tiling import TILE
from kernellib.ops.turboquant._format import SlotFormat

# Shared memory holds the midpoints, the rotation, and each warp's slots, in that order.
MATRIX_AT = 64
LINE_BYTES = 128


@dataclass(frozen=True)
class TurboQuantStore:
    slot: SlotFormat

    @property
    def strips(self) -> int:
        return self.slot.head_size // STRIP

    @property
    def warps(self) -> int:
        """Heads of 256 need twice the registers."""
        return 16 if self.slot.head_size <= 128 else 8

    @property
    def loads_late(self) -> bool:
        """With heads of 256, the keys and the next tile are asked for later: 291 us against 337 (H200)."""
        return self.slot.head_size > 128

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
            block=(WARP * self.warps, 1, 1),
            # `write_slots` loads two bytes in every lane, also in those that are past the end of the last slot.
            smem=self.slots_offset + self.warps * TILE * self.slot_pitch + 2 * WARP,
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
        warp, lane = ptx.divide(cute.arch.thread_idx()[0], WARP)
        shared_at = ptx.shared_memory()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        quantise.sort_midpoints(shared_at, mMidpoints)
        rotation = matrix.load(mRotation, shared_at + MATRIX_AT, self.warps)
        midpoints = quantise.read_midpoints(shared_at, self.slot.key_bits)

        n_rows, blocks = mKey.shape[0] * mKey.shape[1], cute.arch.grid_dim()[0]
        slots_at = shared_at + self.slots_offset + warp * TILE * self.slot_pitch
        own_slots = [slots_at + ((lane >> 2) + 8 * half) * self.slot_pitch for half in range(2)]
        # Neighbouring tiles go to different blocks, so that a small batch has an SM for each tile.
        first_tile = warp * blocks + cute.arch.block_idx()[0]
        for tile in cutlass.range(first_tile, ptx.divide_up(n_rows, TILE), self.warps * blocks, unroll=1):
            rows = [cutlass.min(tile * TILE + (lane >> 2) + 8 * half, n_rows - 1) for half in range(2)]
            rValues, next_tile = self.load_rows(mValue, rows), tile + self.warps * blocks
            rKeys = None if const_expr(self.loads_late) else self.load_rows(mKey, rows)
            page, in_page = self.find_slot(mCache, mSlots, tile * TILE + (lane & (TILE - 1)))
            if const_expr(self.loads_late):
                self.compress_values(rValues, own_slots)
                self.compress_keys(self.load_rows(mKey, rows), own_slots, rotation, midpoints)
                self.prefetch_tile(mKey, mValue, next_tile)
            else:
                self.prefetch_tile(mKey, mValue, next_tile)
                self.compress_values(rValues, own_slots)
                self.compress_keys(rKeys, own_slots, rotation, midpoints)
            cute.arch.sync_warp()
            self.write_slots(mCache, page, in_page, slots_at)
            cute.arch.sync_warp()

    def load_rows(self, mVectors: cute.Tensor, rows: list[Int32]) -> list[cute.Tensor]:
        """The lane's octets of its two rows."""
        octets = [4 * strip + (cute.arch.lane_idx() & 3) for strip in range(self.strips)]
        places = [ptx.divide(row, mVectors.shape[1]) for row in rows]
        return [load_vectors(mVectors[token, head, None], octets, OCTET) for token, head in places]

    def prefetch_tile(self, mKey: cute.Tensor, mValue: cute.Tensor, tile: Int32) -> None:
        """Into L2, which takes 262,144 tokens from 528 us to 473 (H200)."""
        n_tokens, kv_heads, head_size = mKey.shape
        row, half = ptx.divide(cute.arch.lane_idx(), 2)
        token, head = ptx.divide(cutlass.min(tile * TILE + row, n_tokens * kv_heads - 1), kv_heads)
        for mVectors in (mKey, mValue):
            for first in range(0, head_size // 2, LINE_BYTES // 2):
                offset = mVectors.layout((token, head, half * (head_size // 2) + first))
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
        for half in range_constexpr(2):
            words, step, minimum = quantise.value_words(rValues[half], slot.value_bits)
            for strip in range_constexpr(self.strips):
                self.put_codes(own_slots[half] + slot.values_at, strip, words[strip], slot.value_bits)
            if cute.arch.lane_idx() & 3 == 0:
                ptx.store_low_bits(own_slots[half] + slot.step_at, ptx.pack(step, step), 16)
                ptx.store_low_bits(own_slots[half] + slot.step_at + 2, ptx.pack(minimum, minimum), 16)

    @cute.jit
    def compress_keys(self, rKeys: Any, own_slots: Any, rotation: Any, midpoints: Any) -> None:
        slot = self.slot
        pairs, norms, to_unit = zip(*[quantise.lift_key(rKey) for rKey in rKeys], strict=True)
        if cute.arch.lane_idx() & 3 == 0:
            for half in range_constexpr(2):
                ptx.store_low_bits(own_slots[half] + slot.norm_at, ptx.pack(norms[half], norms[half]), 16)
        factors = [each * rotation.unscale for each in to_unit]
        if rotation.is_sylvester:
            self.put_all_keys(matrix.multiply_by_butterflies(rotation, pairs), factors, own_slots, midpoints)
        else:
            for strip in cutlass.range(self.strips, unroll=1):
                self.put_keys(strip, matrix.multiply(rotation, pairs, strip), factors, own_slots, midpoints)

    def put_all_keys(self, strips: Any, factors: Any, own_slots: Any, midpoints: Any) -> None:
        for strip, octets in enumerate(strips):
            self.put_keys(strip, octets, factors, own_slots, midpoints)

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

    def write_slots(self, mCache: cute.Tensor, own_page: Int32, own_in_page: Int32, slots_at: Int32) -> None:
        """Lane r knows where row r goes. Slots are only 2-byte aligned, so each lane moves two bytes at a time."""
        # A slot of 64 dimensions would leave most of a warp's second store idle: 57 us against 63 (H200).
        lanes = 8 if self.slot.head_size == 64 else WARP
        own_row, own_pair = ptx.divide(cute.arch.lane_idx(), lanes)
        byte = 2 * own_pair
        for first_row in range(0, TILE, WARP // lanes):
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
