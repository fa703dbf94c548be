"""Share a ragged batch equally among a fixed number of workers.

The requests are laid end to end, and that line is cut into equal shares, at tile boundaries. A worker's share is a few
segments, each a stretch of one request. At most one request is cut between two workers, so the partial results and
the merges are bounded by the number of workers, whatever the batch.
"""

from typing import NamedTuple

import numpy as np

# A segment's start leaves the pipeline empty for about as long as this many tiles take.
START_TILES = 1
# A smaller share would spend its time on starting and on the merge.
MIN_SHARE_TILES = 4
# In place of a slot: the segment is its whole request, and writes the output itself.
WHOLE = -1


class Schedule(NamedTuple):
    """Tables of a fixed shape, padded with zeros, so that a captured graph can be planned again."""

    shares: np.ndarray  # [workers, 2]: the first segment, and the end.
    segments: np.ndarray  # [B + workers, 5]: request, its start in `indices`, first token, end, slot or WHOLE.
    merges: np.ndarray  # [workers, 3]: request, first slot, number of slots.


def slots_needed(workers: int) -> int:
    """Only the first and the last segment of a share can be part of a request."""
    return 2 * workers


def make_schedule(spans: np.ndarray, workers: int, tile: int, may_split: bool) -> Schedule:
    pages_at, firsts, ends = spans.T
    first_tiles = firsts // tile
    tiles = -(-ends // tile) - first_tiles
    # A request takes its start and then its tiles, as stretches of the line.
    edges = np.concatenate([[0], np.cumsum(START_TILES + tiles)])
    busy = int(np.clip(edges[-1] // MIN_SHARE_TILES, 1, workers))
    cuts = np.minimum(np.arange(workers + 1), busy) * edges[-1] // busy
    owners = np.searchsorted(edges, cuts, "right") - 1
    # A cut that would leave a segment with no tile moves back to the start of its request.
    cuts = np.where((cuts - edges[owners] > START_TILES) & may_split, cuts, edges[owners])

    points = np.union1d(edges, cuts)
    request = np.searchsorted(edges, points[:-1], "right") - 1
    first, end = (
        np.clip((first_tiles[request] + at - edges[request] - START_TILES) * tile, firsts[request], ends[request])
        for at in (points[:-1], points[1:])
    )
    pieces = np.bincount(request, minlength=len(spans))
    is_part = pieces[request] > 1
    slot = np.where(is_part, np.cumsum(is_part) - 1, WHOLE)
    (split,) = np.nonzero(pieces > 1)
    share_edges = np.searchsorted(points, cuts)
    return Schedule(
        _table(workers, share_edges[:-1], share_edges[1:]),
        _table(len(spans) + workers, request, pages_at[request], first, end, slot),
        _table(workers, split, np.cumsum(pieces[split]) - pieces[split], pieces[split]),
    )


def _table(rows: int, *columns: np.ndarray) -> np.ndarray:
    table = np.zeros((rows, len(columns)), np.int32)
    table[: len(columns[0])] = np.stack(columns, 1)
    return table
