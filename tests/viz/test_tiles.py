import re
import subprocess
import sys
from collections import Counter
from importlib.resources import files

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from kernellib.stepping import STATES
from kernellib.stepping.access import LaunchAccesses
from kernellib.viz.drawing.indices import view_of
from kernellib.viz.drawing.program_map import Programs, map_programs
from kernellib.viz.drawing.scenes import scene_of
from kernellib.viz.drawing.tile import as_tiles
from kernellib.viz.explorers.tiles import explore_tiles
from kernellib.viz.lane_explorer import explore_lanes
from kernellib.viz.style import MARKS, TINTS
from kernellib.viz.tiles import draw_programs, draw_tiles
from tests.viz import painted
from tests.viz.painted import access, tensor


def drawn(lanes):
    plot = scene_of(lanes).plots[-1]
    return painted.cells(painted.boxes_in_data(plot.as_data(), plot), plot)


def random_access(seed):
    """A tile on a permuted, padded, sliced or broadcast tensor, perhaps gathered, recast, far away or wrapped."""
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 3, 5, 8, 13, 70], random.integers(1, 6)).tolist()
    strides, step = [0] * len(shape), int(random.choice([1, 1, 1, 2]))
    for axis in random.permutation(len(shape)) if random.random() < 0.4 else reversed(range(len(shape))):
        if random.random() > 0.1:
            strides[axis] = step
            step = step * shape[axis] + int(random.choice([0, 0, 3])) if random.random() > 0.05 else step + 1
    offsets, mask = np.int64(np.dot([random.integers(size) for size in shape], strides)), np.bool_(True)
    for axis in random.permutation(len(shape))[: random.integers(0, 4)]:
        along = np.arange(2 ** random.integers(1, 4))
        steps = random.integers(-2, shape[axis] + 2, len(along)) if random.random() < 0.25 else along
        offsets = offsets[..., None] + steps * strides[axis]
        mask = mask[..., None] & (along < random.integers(len(along) + 3))
    intended = offsets + random.choice([0, 0, 0, 0, 1, -500, 10**10])
    offsets = intended - 2**32 * (random.random() < 0.15) * (intended >= np.median(intended))
    return access(tensor(shape, strides), offsets, mask, intended=intended, width=int(random.choice([1, 1, 1, 4])))


@pytest.mark.parametrize("seeds", [range(first, first + 100) for first in (0, 100, 200, 300)], ids=str)
def test_what_is_painted_is_what_was_recorded(seeds):
    for seed in seeds:
        lanes = random_access(seed)
        scene, view = scene_of(lanes), view_of(as_tiles(lanes))
        plot = scene.plots[-1]
        pictures = [painted.boxes_in_data(scene.as_data()["plots"][-1], plot)]
        if seed % 25 == 0:
            axes = draw_tiles(lanes).figure.axes[-1]
            pictures.append(painted.boxes_in_figure(axes))
            for axis, ticks in ((plot.placement.rows, axes.yaxis), (plot.placement.columns, axes.xaxis)):
                for position, label in zip(ticks.get_ticklocs(), ticks.get_ticklabels(), strict=True):
                    (index,) = axis.indices[np.isclose(axis.starts + 0.5, position)].tolist()
                    assert [int(part) for part in label.get_text().replace(",", "").split("·")] == index
        offsets = lanes.offsets[..., None] + np.arange(lanes.width)
        states = np.broadcast_to(np.asarray(lanes.states)[..., None], offsets.shape)
        for boxes in pictures:
            found = painted.cells(boxes, plot)
            painted.assert_paints_exactly(found, view.tensor.strides, offsets, states)
            on_tensor = painted.cells(boxes, plot, ["tensor"])
            assert all(
                (index in on_tensor) == view.holds(np.array((*index, 0)[: len(view.names)])) for index in found
            ), seed


def test_the_pixels_of_a_figure_show_the_tile():
    rows, columns = np.ogrid[4:8, 8:16]
    figure = draw_tiles(access(tensor((7, 13)), rows * 13 + columns, (rows < 7) & (columns < 13))).figure
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1]
    blue = set()
    for row, column in np.ndindex(8, 16):
        x, y = figure.axes[0].transData.transform((column + 0.5, row + 0.5)).astype(int)
        if "#" + bytes(pixels[y, x, :3]).hex() == MARKS["live"].colour:
            blue.add((row, column))
    assert blue == {(row, column) for row in range(4, 7) for column in range(8, 13)}


@pytest.mark.parametrize(
    "strides", [(27, 1), (32, 1), (1, 40), (54, 2)], ids=["packed", "padded", "transposed", "step"]
)
def test_masked_lanes_overhang_the_edges_that_they_run_past(strides):
    rows, columns = np.ogrid[32:48, 16:32]
    lanes = access(tensor((40, 27), strides), rows * strides[0] + columns * strides[1], (rows < 40) & (columns < 27))
    expected = {(32 + row, 16 + column): state for (row, column), state in np.ndenumerate(lanes.states)}
    assert {index[:2]: state for index, state in drawn(lanes).items()} == expected


def test_a_masked_halo_lies_before_the_row():
    columns = np.arange(-2, 6)
    assert drawn(access(tensor((3, 9)), 9 + columns, columns >= 0)).keys() == {(1, column) for column in columns}


def test_lanes_with_no_mask_land_on_the_next_row():
    assert drawn(access(tensor((3, 5)), np.arange(8))) == {divmod(offset, 5): "live" for offset in range(8)}


def test_a_flat_tile_keeps_running_through_the_rows():
    offsets = np.arange(8, 24)
    assert drawn(access(tensor((3, 5)), offsets, offsets < 15)).keys() == {divmod(offset, 5) for offset in offsets}


def test_a_flat_tensor_is_drawn_in_the_rows_of_its_tile():
    rows, columns = np.ogrid[2:4, 8:12]
    assert drawn(access(tensor((200,)), rows * 20 + columns)).keys() == set(np.broadcast(rows, columns))


def test_a_wrapped_tile_is_drawn_where_it_lands_and_where_it_was_meant():
    intended = 2**31 + np.arange(1024).reshape(8, 128)
    pool = tensor((3972, 32, 128, 128), (540_672, 16_384, 128, 1))
    scene = scene_of(access(pool, intended - 2**32, intended=intended))
    (plot,) = scene.plots
    meant = painted.cells(painted.boxes_in_data(plot.as_data(), plot), plot, ["meant"])
    assert meant.keys() == {(3971, 29, row, column) for row, column in np.ndindex(8, 128)}
    assert scene.legend[0] == ("wrapped", "wrapped: 1,024 lanes, up to 8.59 GB before the start")
    assert len(plot.placement.rows.keys) < 40
    assert len(plot.cuts()) == 3


def test_only_lanes_that_run_were_meant_to_go_anywhere():
    intended = 2**31 + np.arange(8)
    (plot,) = scene_of(access(tensor((2**32,)), intended - 2**32, np.arange(8) < 5, intended=intended)).plots
    meant = painted.cells(painted.boxes_in_data(plot.as_data(), plot), plot, ["meant"])
    assert meant.keys() == {(offset,) for offset in intended[:5]}


def test_live_lanes_in_the_padding_are_not_called_inside():
    scene = scene_of(access(tensor((4, 6), (8, 1)), np.arange(8)))
    assert scene.conclusion == "2 of 8 lanes are live outside x, in the memory around it"


def test_an_explorer_says_what_it_leaves_out():
    offsets = np.random.default_rng(0).choice(300 * 300, 8192, replace=False)
    plot = scene_of(access(tensor((300, 300)), offsets)).plots[-1]
    assert f"the last {len(plot.boxes) - 4096:,} pieces are not drawn" in plot.as_data()["caption"]


@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (1, 1)])
def test_tensors_with_next_to_nothing_in_them(shape):
    lanes = access(tensor(shape), np.arange(4), np.arange(4) < np.prod(shape))
    assert Counter(drawn(lanes).values()) == lanes.counts
    draw_programs([lanes])


@pytest.mark.parametrize("seed", range(10))
def test_the_map_counts_the_programs_of_each_element(seed):
    random, x = np.random.default_rng(seed), tensor((12, 20))
    corners = random.integers(0, (9, 13), (5, 2))
    rows, columns = np.ogrid[:4, :8]
    tiles = [(top + rows) * 20 + left + columns for top, left in corners]
    stores = [access(x, tile, columns < 7, program=number, operation="store") for number, tile in enumerate(tiles)]
    writers = Counter(divmod(offset, 20) for tile in tiles for offset in tile[:, :7].ravel().tolist())
    whole = map_programs(as_tiles(stores), Programs([each.program for each in stores], (5, 1, 1)))
    (plot,) = whole.scene.plots
    boxes = painted.boxes_in_data(plot.as_data(), plot)
    assert painted.cells(boxes, plot, ["clash"]).keys() == {index for index, count in writers.items() if count > 1}
    for number, tile in enumerate(tiles):
        own = {divmod(offset, 20) for offset in tile[:, :7].ravel().tolist()}
        assert painted.cells(boxes, plot, [f"tint-{number}"]).keys() == {index for index in own if writers[index] == 1}
        chosen = painted.boxes_in_data({"boxes": plot.in_percent(whole.boxes_of(number))}, plot)
        assert painted.cells(chosen, plot, ["chosen"]).keys() == own
    assert ("tensor", f"written by no program: {240 - len(writers)} elements") in whole.scene.legend


def launch(starts, grid, operation="store", size=16):
    x = tensor((size,))
    found = [access(x, start + np.arange(4), program=n, operation=operation) for n, start in enumerate(starts)]
    return LaunchAccesses("kernel", (grid, 1, 1), tuple(each.program for each in found), {"x": x}, tuple(found))


@pytest.mark.parametrize(
    ("accesses", "title"),
    [
        (launch([0, 4, 8, 12], 4), "Every element of x is written by exactly one program"),
        (launch([0, 4, 8], 3), "12 of the 16 elements of x are written, each by exactly one program"),
        (launch([0, 3], 2), "2 programs write the same 1 element of x"),
        (launch([0, 0, 0], 3, "load", size=4), "Every element of x is read by 3 programs"),
        (launch([0, 14], 2), "2 elements outside x are written"),
        (launch([0], 9), "In 1 of 9 programs, 4 of the 16 elements of x are written, each by exactly one program"),
    ],
)
def test_the_title_of_a_map(accesses, title):
    assert draw_programs(accesses).title == title


def test_the_picker_opens_at_the_program_that_goes_wrong():
    assert repr(explore_tiles(launch([0, 14, 4], 3))).endswith("Program 1: 2 of 4 lanes are live outside x.")


def test_names_stay_text():
    markup = "</script><img src=x>$\\bad$"
    lanes = access(tensor((3, 4), name=markup), np.arange(8) // 2)
    draw_tiles({markup: lanes}, axes=(markup, markup))
    every = LaunchAccesses(markup, (1, 1, 1), ((0, 0, 0),), {}, (lanes,))
    for fragment in (explore_tiles(every, axes=(markup, markup)), explore_lanes({markup: {markup: lanes}}, markup)):
        assert "<img" not in fragment.html
        assert fragment.html.count("</script>") == 1


def test_explorers_and_figures_use_the_same_colours():
    css = (files("kernellib.viz") / "templates/scene.css").read_text()
    for state in STATES:
        assert re.search(rf"^\.kl-paint-{state} {{ background: [^;]*{MARKS[state].colour};", css, re.MULTILINE)
    assert str(list(TINTS)).replace("'", '"') in css


def test_mistakes_are_named():
    lanes = access(tensor((3, 4)), np.arange(4))
    with pytest.raises(ValueError, match=r"axes has 1 names, but x has the shape \(3, 4\)"):
        draw_tiles(lanes, axes=("row",))
    with pytest.raises(ValueError, match="no access touches y; the tensors are x"):
        draw_programs([lanes], tensors=["y"])
    with pytest.raises(TypeError, match="expected an access"):
        draw_tiles([np.arange(4)])
    with pytest.raises(ValueError, match="nothing to draw"):
        draw_tiles([])


def test_the_tile_explorer_needs_no_matplotlib():
    code = "import sys, kernellib.viz.explorers.tiles; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
