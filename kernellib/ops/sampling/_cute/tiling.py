"""How a row is divided among a cluster, and what lies where in a block's shared memory."""

import math
from dataclasses import dataclass

WARP, WARPS, QUAD, QUAD_BYTES = 32, 8, 4, 16
THREADS = WARPS * WARP
# A block then holds 64 KB of a row, and three blocks share an SM: two can load while the third draws.
MAX_QUADS = 16
# Hopper's largest cluster. The smallest has two blocks, so that every launch is one of clusters.
MIN_BLOCKS, MAX_BLOCKS = 2, 16
MAX_TOKENS = MAX_BLOCKS * THREADS * MAX_QUADS * QUAD
BINS = 128
# The most that a block sends to each block in an exchange is its histogram, with 16 bits for each bin.
MESSAGE_BYTES = 2 * BINS
BARRIER_BYTES = 8


@dataclass(frozen=True)
class Tiling:
    """A quad is four neighbouring tokens. The threads of the whole cluster take a row's quads in turn."""

    blocks: int
    quads: int  # For each thread.
    is_logits: bool

    @classmethod
    def of(cls, vocabulary: int, is_logits: bool) -> "Tiling":
        """It depends on nothing else, so a row's sums and random numbers are the same in any batch."""
        blocks = max(MIN_BLOCKS, -(-vocabulary // (THREADS * MAX_QUADS * QUAD)))
        return cls(blocks, -(-vocabulary // (blocks * THREADS * QUAD)), is_logits)

    @property
    def nothing(self) -> float:
        """Only a value above this can be drawn. A NaN fails every comparison, so it is never drawn either."""
        return -math.inf if self.is_logits else 0.0

    @property
    def threads(self) -> int:
        return self.blocks * THREADS

    @property
    def mailbox_bytes(self) -> int:
        return self.blocks * MESSAGE_BYTES

    @property
    def mailboxes_at(self) -> int:
        return self.quads * THREADS * QUAD_BYTES

    @property
    def histogram_at(self) -> int:
        return self.mailboxes_at + 2 * self.mailbox_bytes

    @property
    def barriers_at(self) -> int:
        return self.histogram_at + BINS * 4

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + 2 * BARRIER_BYTES
