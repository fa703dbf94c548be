"""Which keys and queries each warp takes. This is plain arithmetic, and needs neither a GPU nor CuTe DSL.

A slot is one token's key, or its value, for one KV head. A tile is the slots of 16 tokens. A row is one query token of
one query head, so a KV head has `group` rows for each query token. A warp multiplies one tile by a few octets of rows.
"""

import math
from dataclasses import dataclass
from typing import Any

from kernellib.ops._hopper.scratch import PART_TAIL, Scratch

TILE, OCTET = 16, 8
CHUNK_BYTES, LINE_BYTES = 16, 128
SHARED_BYTES = 227 * 1024
MAX_WARPS, MAX_STAGES = 8, 8
STAGE_BYTES = 32 * 1024
# A lane keeps 4 sums and 2 words of the query for each 16 dimensions of each octet. This many come to 96 registers.
MAX_WARP_DIMENSIONS = 256


@dataclass(frozen=True)
class Tiling:
    kv_heads: int
    group: int
    query_tokens: int
    head_size: int
    itemsize: int
    # A block has a computing warp for each of its KV heads, each layer of 16 tokens, and each slice of the rows.
    heads: int
    layers: int
    slices: int
    octets: int  # In a slice.

    @property
    def warps(self) -> int:
        return self.heads * self.layers * self.slices

    @property
    def rows(self) -> int:
        return self.group * self.query_tokens

    @property
    def warp_rows(self) -> int:
        return min(self.rows, self.octets * OCTET)

    @property
    def block_rows(self) -> int:
        return self.slices * self.warp_rows

    @property
    def row_teams(self) -> int:
        return math.ceil(self.rows / self.block_rows)

    @property
    def teams(self) -> int:
        """The blocks that take the same tokens, for other KV heads or other rows."""
        return self.kv_heads // self.heads * self.row_teams

    @property
    def slot_bytes(self) -> int:
        return self.head_size * self.itemsize

    @property
    def stage_tokens(self) -> int:
        return self.layers * TILE

    @property
    def values_at(self) -> int:
        """A stage is [keys and values, heads, tokens, slot]."""
        return self.heads * self.stage_tokens * self.slot_bytes

    @property
    def part_bytes(self) -> int:
        return 4 * (self.head_size + PART_TAIL)

    @property
    def parts_bytes(self) -> int:
        return self.warps * self.warp_rows * self.part_bytes

    @property
    def stages(self) -> int:
        """As many as fit beside the warps' parts, with a little left for barriers."""
        return min(MAX_STAGES, (SHARED_BYTES - self.parts_bytes - 2 * LINE_BYTES) // (2 * self.values_at))

    def chunk_at(self, token: Any, chunk: Any) -> Any:
        """Where 16 bytes of a slot lie among those of one head. It takes Python's integers, or a kernel's.

        `ldmatrix` reads the same chunk of 8 tokens at once. Those would all lie in the same banks of shared memory, so
        each token's chunks are permuted by an exclusive or.
        """
        twist = token & 7 if self.slot_bytes >= LINE_BYTES else (token >> 1) & 3
        return token * self.slot_bytes + (chunk ^ twist) * CHUNK_BYTES

    def count_blocks(self, processors: int) -> int:
        """In each team."""
        return max(1, processors // self.teams)

    @property
    def scratch(self) -> Scratch:
        return Scratch(self.kv_heads, self.group, self.query_tokens, self.head_size)


def choose_tiling(kv_heads: int, group: int, query_tokens: int, head_size: int, itemsize: int) -> Tiling:
    """This depends on the model alone, so that no batch or length needs another compilation."""
    all_octets = math.ceil(group * query_tokens / OCTET)
    octets = min(all_octets, 2, MAX_WARP_DIMENSIONS // head_size)
    slices = min(MAX_WARPS, math.ceil(all_octets / octets))
    tiles = min(STAGE_BYTES // (2 * TILE * head_size * itemsize), 1 << (MAX_WARPS // slices).bit_length() - 1)
    # Slots of 128 bytes or fewer are read 3% faster in pairs. With only two KV heads, the longer merge costs more.
    heads = math.gcd(2, kv_heads, tiles) if head_size * itemsize <= LINE_BYTES and kv_heads > 2 else 1
    return Tiling(kv_heads, group, query_tokens, head_size, itemsize, heads, tiles // heads, slices, octets)
