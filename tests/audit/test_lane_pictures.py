"""Pictures of real kernels, from the auditor's traces and from the stepper."""

import re
import runpy
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from kernellib import audit, stepping, workbench
from kernellib.audit.model.findings import Access, Lane, LaneTrace
from kernellib.audit.model.records import SourceLine
from kernellib.incidents.gdn import cases as gdn_cases
from kernellib.incidents.paged_decode import lengths as paged_lengths
from kernellib.incidents.turboquant import tail as turboquant_tail
from kernellib.viz.drawing.indices import view_of
from kernellib.viz.drawing.scenes import scene_of
from kernellib.viz.drawing.tile import as_tiles
from kernellib.viz.lane_explorer import explore_lanes
from kernellib.viz.lanes import draw_lanes, draw_offsets
from kernellib.viz.threads import draw_threads, thread_scene
from tests.viz import painted

# Rows and columns of the tensor, then of the tile.
COPIES = [(40, 27, 16, 16), (5, 100, 8, 128), (3, 128, 8, 128), (6, 5, 4, 16), (3, 64, 4, 128), (3, 100, 1, 1024)]


@triton.jit
def copy_kernel(x, y, n_rows, n_columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < n_rows) & (columns < n_columns)
    tl.store(y + rows * n_columns + columns, tl.load(x + rows * n_columns + columns, inside), inside)


def copy(rows, columns, tile_rows=16, tile_columns=16):
    x, y = (torch.empty(rows, columns, device="cuda") for _ in range(2))
    grid = (triton.cdiv(rows, tile_rows), triton.cdiv(columns, tile_columns))
    copy_kernel[grid](x, y, rows, columns, tile_rows, tile_columns)


def paged():
    paged_lengths.decode(paged_lengths.make_batch([38], 16, "cuda"))


@pytest.fixture(scope="module")
def launches():
    def every_case():
        for sizes in COPIES:
            copy(*sizes)
        gdn_cases.one_slot(5, 64, "triton", heads=32)
        gdn_cases.one_slot(5, 64, "cute", heads=32)
        paged()

    return audit.launches(every_case)


def in_figure(lanes, number=-1):
    plot = scene_of(lanes).plots[number]
    return painted.cells(painted.boxes_in_figure(draw_lanes({"lanes": lanes}).figure.axes[number]), plot)


def tail(length, beyond="masked-out-of-range", n_lanes=8):
    lanes = tuple(Lane(offset, offset, offset, "live" if offset < length else beyond) for offset in range(n_lanes))
    return LaneTrace(Access(0, "load", "x", SourceLine("kernel.py", 7)), (0, 0, 0), (), lanes, 0, length, 4)


@pytest.mark.parametrize("number", range(len(COPIES)), ids=map(str, COPIES))
def test_a_trace_is_drawn_in_the_shape_of_its_tile(launches, number):
    rows, columns, tile_rows, tile_columns = COPIES[number]
    top, left = (rows - 1) // tile_rows * tile_rows, (columns - 1) // tile_columns * tile_columns
    found = in_figure(audit.trace(launches[number], "x", program=[-1, -1]))
    assert found.keys() == {(top + row, left + column) for row, column in np.ndindex(tile_rows, tile_columns)}
    assert all((state == "live") == (row < rows and column < columns) for (row, column), state in found.items())


def test_paged_keys_are_painted_page_by_page(launches):
    trace = audit.trace(launches[len(COPIES) + 2], "keys_ptr")
    recorded = stepping.record(paged).access("keys_ptr")
    traced = [lane.offset for lane in trace.lanes], [lane.state for lane in trace.lanes]
    for lanes, (offsets, states) in ((trace, traced), (recorded, (recorded.offsets, recorded.states))):
        found = in_figure(lanes)
        painted.assert_paints_exactly(found, view_of(as_tiles(lanes)).tensor.strides, offsets, states)
        tokens_in_pages = Counter(index[0] for index, state in found.items() if state == "live" and index[-1] == 0)
        assert sorted(tokens_in_pages.values()) == [6, 16, 16]
        assert Counter(found.values())["live"] == 4864


def test_block_table_lanes_keep_their_order():
    for lanes in turboquant_tail.last_tiles([70])[70].values():
        assert [state for _, state in sorted(in_figure(lanes, 0).items())] == lanes.states.ravel().tolist()
        painted.assert_paints_exactly(in_figure(lanes), [1], lanes.offsets, lanes.states)


@pytest.mark.parametrize(("number", "tensor"), [(0, "pool_ptr"), (1, "states")], ids=["triton", "cute"])
def test_each_element_has_the_number_of_its_thread(launches, number, tensor):
    trace = audit.trace(launches[len(COPIES) + number], tensor, operation="load", program=[3])
    (plot,) = thread_scene(trace).plots
    picture = draw_threads(trace)
    axes, shown = picture.figure.axes[0], {}
    for paint, *corners in painted.boxes_in_figure(axes):
        left, top, right, bottom = corners
        labels = [
            it.get_text()
            for it in axes.texts
            if left < it.get_position()[0] < right and top < it.get_position()[1] < bottom
        ]
        for index in painted.cells([(paint, *corners)], plot, ["first", "tint-0"]):
            (shown[int(np.dot(index, trace.strides))],) = map(int, labels)
    assert shown == {lane.offset: lane.thread for lane in trace.lanes}
    assert picture.title == f"Each of 32 threads reads {len(shown) // 32} elements of {tensor}, 16 bytes at a time"


def test_a_tile_too_dense_for_numbers_has_its_corner_enlarged(launches):
    whole, corner = draw_threads(audit.trace(launches[len(COPIES) - 1], "x")).figure.axes
    assert not whole.texts
    assert corner.texts


def test_a_large_grid_is_listed_at_both_ends():
    html = workbench.tiles(copy, rows=16 * 500, columns=16, tensors="y").html
    assert "64 of 500 programs" in html
    assert '"47", "484"' in html
    assert "load x" not in html


def test_the_threshold_of_a_search_whose_tensor_grows_as_a_square():
    report = audit.check(lambda side: copy(side, side), side=range(46_330, 46_350))
    picture = draw_offsets(report)
    # The row's start and the column are added to the pointer one by one, so it is the last row's start that wraps.
    assert 46_340 * 46_341 < 2**31 <= 46_341 * 46_342
    assert picture.title == "The offset into x wraps from side = 46,342, at 8.59 GB"
    sides, offsets = picture.figure.axes[0].lines[0].get_xydata().T
    np.testing.assert_allclose(offsets * 1e9, sides**2 - 1, atol=0.5)
    with pytest.raises(ValueError, match="no offset wraps"):
        draw_offsets(replace(report, findings=()))


def test_the_title_names_the_worst_trace():
    picture = draw_lanes({"masked": tail(2), "no mask": tail(5, "out-of-range"), "idle": tail(0, n_lanes=0)})
    assert picture.title == "no mask: 3 of 8 lanes are live outside x"


def test_the_offsets_picture_follows_the_lane_that_wraps_first():
    def at(slot):
        offsets = [2**31 - 17 + 8 * slot + lane for lane in range(8)]
        lanes = [Lane(0, it - 2**32 * (it >= 2**31), it, "wrapped" if it >= 2**31 else "live") for it in offsets]
        return replace(tail(8), lanes=tuple(lanes))

    picture = draw_offsets({slot: at(slot) for slot in range(4)}, "slot")
    assert picture.title == "The offset into x wraps from slot 2, at 8.59 GB"
    texts = {text.get_text() for text in picture.figure.axes[1].texts}
    assert texts >= {"2,147,483,640 fits", "2,147,483,648\nbecomes -2,147,483,648"}
    assert "has wrapped by slot 3" in draw_offsets({0: at(0), 3: at(3)}, "slot").title
    assert draw_offsets({0: at(0)}, "slot").title == "No offset into x wraps"


def test_the_explorer_opens_where_it_matters():
    series = {"8": tail(8), "7": {"mask": tail(7), "none": tail(7, "out-of-range")}, "6": tail(6)}
    assert repr(explore_lanes(series)).startswith("size 7: ")
    assert repr(explore_lanes(series, opening="6")) == "size 6: 2 of 8 lanes point outside x, but are masked"


@pytest.mark.parametrize("show", [draw_lanes, explore_lanes, draw_threads])
def test_nothing_to_show(show):
    with pytest.raises(ValueError, match="at least one"):
        show({})


def test_the_example_of_the_manual(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/pictures.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    # Triton reads a kernel's source from its file.
    (tmp_path / "example.py").write_text(example)
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
