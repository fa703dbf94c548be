"""Share a ragged batch equally among a fixed number of workers.

The requests are laid end to end, and that line is cut into equal shares, at tile boundaries. A worker's share consists
of segments, each of which is a run of tokens from one request. Each cut falls in at most one request, so the number of
partial results and of merges is bounded by the number of workers, whatever the batch.
"""

from typing import NamedTuple

import numpy as np

# While a segment starts, no load is in flight. That costs about as much time as this many tiles.
START_TILES = 1
# A smaller share would spend its time on starting and on the merge.
MIN_SHARE_TILES = 4
# This stands in place of a slot when the segment is its whole request, and so writes the output itself.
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
    # The line is measured in tiles. Each request takes up the cost of its start, and then its own tiles.
    edges = np.zeros(len(spans) + 1, np.int64)
    np.add.accumulate((ends + (tile - 1 + START_TILES * tile)) // tile - first_tiles, out=edges[1:])
    total = int(edges[-1])
    busy = min(max(total // MIN_SHARE_TILES, 1), workers)
    cuts = np.minimum(np.arange(workers + 1) * total // busy, total)
    starts = edges[edges[1:].searchsorted(cuts, "right")]
    # A cut that would leave a segment with no tile moves back to the start of its request.
    is_inside = cuts - starts > (START_TILES if may_split else total)
    cuts = np.where(is_inside, cuts, starts)

    points = np.concatenate([edges, cuts[is_inside]])
    points.sort(kind="stable")
    request = edges[1:].searchsorted(points[:-1], "right")
    origins = (first_tiles - edges[:-1] - START_TILES)[request]
    first = np.maximum((origins + points[:-1]) * tile, firsts[request])
    end = np.minimum((origins + points[1:]) * tile, ends[request])
    pieces = np.bincount(request)
    is_split = pieces > 1
    (split,), (parts,) = is_split.nonzero(), is_split[request].nonzero()
    slot = np.full(len(request), WHOLE)
    slot[parts] = np.arange(len(parts))
    share_edges, slots = points.searchsorted(cuts), pieces[split]
    return Schedule(
        _table(workers, share_edges[:-1], share_edges[1:]),
        _table(len(spans) + workers, request, pages_at[request], first, end, slot),
        _table(workers, split, np.add.accumulate(slots) - slots, slots),
    )


def _table(rows: int, *columns: np.ndarray) -> np.ndarray:
    table = np.zeros((len(columns), rows), np.int32)
    table[:, : len(columns[0])] = columns
    return table.T
