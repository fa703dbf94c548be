from collections import Counter

import pytest

from kernellib.viz.overflow_explorer import explore_overflow, frame

PADDED = {"heads": 32, "head_elements": 16384, "stride": 540_672, "itemsize": 4}


@pytest.mark.parametrize(
    ("slot", "heads", "ending"),
    [
        (3970, {"right": 32}, "32 bits still hold every offset."),
        (3971, {"right": 29, "before": 3}, "8.59 GB before the pool."),
        (7943, {"before": 25, "inside": 7}, "in slot 0."),
        (7944, {"inside": 32}, "in slot 1, and nothing faults."),
        (8191, {"inside": 32}, "in slot 248, and nothing faults."),
    ],
)
def test_where_a_slot_lands(slot, heads, ending):
    shown = frame(**PADDED, pool_bytes=80 * 10**9, slot=slot)
    assert Counter(shown["heads"]) == heads
    assert shown["verdict"].endswith(ending)


def test_a_card_reaches_the_bug_from_the_byte_that_completes_the_slot():
    needed = 3972 * 540_672 * 4
    assert "can reach" in frame(**PADDED, pool_bytes=needed, slot=0)["reach"]
    assert "cannot reach" in frame(**PADDED, pool_bytes=needed - 1, slot=0)["reach"]


def test_the_first_frame_needs_no_script_and_names_stay_text():
    name = "<b>mine</b>"
    html = explore_overflow({name: 32}, {"bf16": 2}, 16384, model=name, dtype="bf16", padding_heads=0)._repr_html_()
    assert "Slot 4,096: 32 of 32 heads go wrong" in html.partition("<script>")[0]
    assert name not in html
