"""The schedule, on which the kernel's addresses rest: every token once, in equal shares."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernellib.ops.paged_decode._page_table import MAX_TOKENS
from kernellib.ops.paged_decode._schedule import MIN_SHARE_TILES, START_TILES, WHOLE, make_schedule, slots_needed

TILE = 64


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(0, 200) | st.integers(0, 50_000), max_size=30),
    window=st.integers(1, 60_000),
    workers=st.integers(1, 70),
    may_split=st.booleans(),
)
@example(lengths=[MAX_TOKENS] * 5, window=MAX_TOKENS, workers=396, may_split=True)
@example(lengths=[131_072] + [10] * 500, window=MAX_TOKENS, workers=49, may_split=True)
def test_every_token_once_in_equal_shares(lengths, window, workers, may_split):
    spans = np.array([(7 * n, max(0, end - window), end) for n, end in enumerate(lengths)], np.int64).reshape(-1, 3)
    shares, segments, merges = (table.tolist() for table in make_schedule(spans, workers, TILE, may_split))
    assert (len(shares), len(segments), len(merges)) == (workers, len(lengths) + workers, workers)
    taken = [number for first, end in shares for number in range(first, end)]
    assert len(set(taken)) == len(taken)
    merged = {request: list(range(slot, slot + count)) for request, slot, count in merges if count}
    for request, (pages_at, first, end) in enumerate(spans.tolist()):
        _, starts, firsts, ends, slots = zip(*(segments[n] for n in taken if segments[n][0] == request), strict=True)
        assert set(starts) == {pages_at}
        assert [*firsts, end] == [first, *ends]
        assert first == end or all(a < b for a, b in zip(firsts, ends, strict=True))
        assert list(slots) == merged.get(request, [WHOLE])
    slots = [slot for each in merged.values() for slot in each]
    assert len(set(slots)) == len(slots)
    assert set(slots) <= set(range(slots_needed(workers) if may_split else 0))

    def cost(first, end):
        return START_TILES - (-end // TILE) - first // TILE

    if may_split:
        total = sum(cost(first, end) for _, first, end in spans.tolist())
        longest = max(sum(cost(*segments[n][2:4]) for n in range(*share)) for share in shares)
        assert longest <= max(total / workers, 2 * MIN_SHARE_TILES) + START_TILES + 1
