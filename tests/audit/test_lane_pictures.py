import re
from dataclasses import replace

import pytest

from kernellib.audit.findings import Access, Lane, LaneTrace
from kernellib.audit.records import SourceLine
from kernellib.viz._lane_layout import lay_out
from kernellib.viz.lane_explorer import explore_lanes
from kernellib.viz.lanes import draw_lanes, draw_offsets


def tail(length, beyond="masked-out-of-range", tensor="x", n_lanes=8):
    lanes = tuple(Lane(offset, offset, offset, "live" if offset < length else beyond) for offset in range(n_lanes))
    return LaneTrace(Access(0, "load", tensor, SourceLine("kernel.py", 7)), (0, 0, 0), (), lanes, 0, length, 4)


def test_lanes_past_the_end_lie_beside_the_tensor():
    layout = lay_out(tail(6))
    assert layout.tensor == (0, 0.75)
    assert sorted((it.state, it.memory) for it in layout.stretches) == [
        ("live", (0, 0.75)),
        ("masked-out-of-range", (0.75, 1)),
    ]


def test_the_title_names_the_worst_trace():
    picture = draw_lanes({"masked": tail(2), "no mask": tail(5, "out-of-range"), "idle": tail(0, n_lanes=0)})
    assert picture.figure.get_suptitle() == "no mask: 3 of 8 lanes are live outside x"


def test_the_offsets_picture_follows_the_lane_that_wraps_first():
    def at(slot):
        offsets = [2**31 - 17 + 8 * slot + lane for lane in range(8)]
        lanes = [Lane(0, it - 2**32 * (it >= 2**31), it, "wrapped" if it >= 2**31 else "live") for it in offsets]
        return replace(tail(8), lanes=tuple(lanes))

    figure = draw_offsets({slot: at(slot) for slot in range(4)}, "slot").figure
    assert figure.get_suptitle() == "The offset into x wraps from slot 2"
    assert {text.get_text() for text in figure.axes[1].texts} == {"2,147,483,640", "-2,147,483,648"}
    assert draw_offsets({0: at(0)}, "slot").figure.get_suptitle() == "No offset into x wraps"


def test_the_explorer_opens_where_it_matters_without_scripts():
    html = explore_lanes({"8": tail(8), "7": {"mask": tail(7), "none": tail(7, "out-of-range")}, "6": tail(6)}).html
    assert re.findall(r'<div class="kl-frame"( hidden)?>', html) == [" hidden", "", " hidden"]


def test_names_stay_text():
    markup = "</script><img src=x>$\\bad$"
    draw_lanes({markup: tail(3, tensor=markup)})
    html = explore_lanes({markup: {markup: tail(3, tensor=markup)}}, slider=markup).html
    assert "<img" not in html
    assert html.count("</script>") == 1


@pytest.mark.parametrize("show", [draw_lanes, explore_lanes])
def test_nothing_to_show(show):
    with pytest.raises(ValueError, match="at least one"):
        show({})
