from collections import Counter

from kernellib.incidents.turboquant.tail import last_tiles, slider_lengths


def test_lanes_of_the_last_tile():
    """70 tokens fill 5 pages, and their last tile spans entries 4 to 7. 113 fill all 8."""
    traces = last_tiles([70, 113, 198])
    seen = {
        length: {name: Counter(zip(it.offsets.flat, it.states.flat, strict=True)) for name, it in variants.items()}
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
    assert seen[198]["kernellib"] == seen[198]["mask only"], "the second split's second tile"


def test_the_slider_has_the_lengths_that_the_notebook_names():
    for length in (1, 64, 70, 129, 203):
        assert {64, 128, length} <= set(slider_lengths(length))
