"""Which slots each warp reads. This is plain arithmetic, and needs neither a GPU nor CuTe DSL.

A slot's size is even, so any 8 slots in a row fill a whole number of 16-byte vectors. A page is therefore seen as rows
of lcm(8, Hk) slots. All the slots in a column of those rows belong to one KV head, and start at the same distance from
a 16-byte boundary. A warp keeps to one column, and takes 16 of its slots at a time: a tile.

A block copies 8 columns. With 1, 2, 4 or 8 KV heads that is the whole row, and so whole pages.
"""

import math
from dataclasses import dataclass

from kernellib.ops._hopper.scratch import Scratch
from kernellib.ops.turboquant._format import SlotFormat

COLUMNS = 8
TILE = 16
# The query heads of one `mma`, which are an octet.
QUERIES = 8


@dataclass(frozen=True)
class Tiling:
    slot: SlotFormat
    kv_heads: int
    group: int
    page_tokens: int
    warps: int  # A multiple of COLUMNS.
    octets: int  # That share a warp's unpacked codes. A KV head with more is read by several blocks.
    tiles: int  # That a warp takes from each stage.

    @property
    def row_tokens(self) -> int:
        return COLUMNS // math.gcd(COLUMNS, self.kv_heads)

    @property
    def row_bytes(self) -> int:
        """Of the block's columns, as they lie in shared memory."""
        return COLUMNS * self.slot.size

    @property
    def stage_rows(self) -> int:
        return self.tiles * TILE * self.warps // COLUMNS

    @property
    def bands(self) -> int:
        """The sets of 8 columns in a row."""
        return self.row_tokens * self.kv_heads // COLUMNS

    @property
    def run_rows(self) -> int:
        """The rows that one copy can take, since they are neighbours in the cache too."""
        return math.gcd(self.page_tokens // self.row_tokens, self.stage_rows) if self.bands == 1 else 1

    @property
    def queries(self) -> int:
        return min(self.group, self.octets * QUERIES)

    @property
    def teams(self) -> int:
        """The blocks that take the same tokens: one for each band and each set of a KV head's query heads."""
        return self.bands * math.ceil(self.group / self.queries)

    @property
    def kept_columns(self) -> int:
        """Those that are left once a block has merged the columns that repeat a KV head."""
        return self.kv_heads if self.bands == 1 else COLUMNS

    @property
    def copies(self) -> int:
        """The parts that a segment leaves for each query head."""
        return self.bands * self.kept_columns // self.kv_heads

    @property
    def scratch(self) -> Scratch:
        return Scratch(self.kv_heads, self.group, 1, self.slot.head_size, self.copies)
