from collections import Counter

from kernellib.incidents.turboquant_tail import last_tiles


def test_lanes_of_the_last_tile():
    """70 tokens fill 5 pages, and their last tile spans entries 4 to 7. 113 fill all 8."""
    traces = last_tiles(range(70, 114, 43))
    seen = {
        length: {name: Counter((lane.offset, lane.state) for lane in trace.lanes) for name, trace in variants.items()}
        for length, variants in traces.items()
    }
    masked = {(4, "live"): 6, (4, "masked"): 10} | {(entry, "masked-out-of-range"): 16 for entry in (5, 6, 7)}
    assert seen[70] == {
        "mask only": masked,
        "page index clamped": {(4, "live"): 6, (0, "masked"): 58},
        "token offset clamped": {(4, "live"): 6, (4, "masked"): 58},
        "no mask": {(4, "live"): 16} | {(entry, "out-of-range"): 16 for entry in (5, 6, 7)},
        "kernellib": masked,
    }
    assert seen[113]["no mask"] == {(entry, "live"): 16 for entry in range(4, 8)}
