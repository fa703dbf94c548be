"""The memory in which blocks leave the parts of a request. This is plain arithmetic, and does not import CuTe DSL.

It holds the notes and then the slots. A slot has a part for each KV head and row, where a row is one query token of one
query head. A part is fp32 numbers: the D weighted sums, the peak that the weights are relative to (in log2 units), the
total of the weights, the fault, and padding.

Only a block's first and last segments can be parts of a request, so the memory need not grow with the batch. Block b
leaves a segment that continues a request in slot b, and one that starts a request in slot `blocks` + b.
"""

from dataclasses import dataclass
from typing import Any

PART_TAIL = 4
# The request's first query, its number of queries, its first slot, and its number of further slots.
NOTE_SIZE = 4
# About as many threads of the merge as a card runs at once. Each has four dimensions.
WAVE_DIMENSIONS = 2**19
MIN_WAYS, MAX_WAYS = 4, 16


@dataclass(frozen=True)
class Scratch:
    """The methods take Python's integers, or a kernel's."""

    kv_heads: int
    group: int
    query_tokens: int
    head_size: int
    # The parts that one segment leaves for a row. With several, every segment has that many slots of its own.
    copies: int = 1

    @property
    def rows(self) -> int:
        return self.group * self.query_tokens

    @property
    def slot_shape(self) -> tuple[int, int, int]:
        return self.kv_heads, self.rows, self.head_size + PART_TAIL

    def count_notes(self, blocks: Any, batch: Any) -> Any:
        return blocks if self.copies == 1 else batch

    def count_slots(self, blocks: Any, batch: Any) -> Any:
        return 2 * blocks if self.copies == 1 else (blocks + batch) * self.copies

    def size(self, blocks: int, batch: int) -> int:
        """In words."""
        slot_size = self.kv_heads * self.rows * (self.head_size + PART_TAIL)
        return self.count_notes(blocks, batch) * NOTE_SIZE + self.count_slots(blocks, batch) * slot_size

    def choose_log2_ways(self, blocks: int, batch: int) -> int:
        """The most lanes that share a merge. There are several even in a large batch, in case one request is long."""
        dimensions = min(batch, self.count_notes(blocks, batch)) * self.kv_heads * self.rows * self.head_size
        wanted = min(max(blocks * self.copies // batch // 2, MIN_WAYS), MAX_WAYS)
        return max(min(wanted, WAVE_DIMENSIONS // dimensions), 1).bit_length() - 1
