"""The tile explorer paints what was recorded, with scripts and without."""

import io

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

from kernellib.stepping import STATES
from kernellib.stepping.access import LaunchAccesses
from kernellib.viz.drawing.scenes import scene_of
from kernellib.viz.explorers.tiles import explore_tiles
from kernellib.viz.lane_explorer import explore_lanes
from tests.browser import pages
from tests.viz import painted
from tests.viz.test_tiles import random_access

DARK = 'data-jp-theme-light="false" style="--jp-content-font-color1: #eee; --jp-layout-color0: #111"'
# Each box as the browser has laid it out, in percent of its plot.
_BOXES = """area => {
  const whole = area.getBoundingClientRect();
  return [...area.querySelectorAll("[class^=kl-paint-]")].map(it => {
    const {left, top, width, height} = it.getBoundingClientRect();
    const sizes = [left - whole.left, top - whole.top, width, height];
    const shares = sizes.map((size, place) => size / (place % 2 ? whole.height : whole.width));
    return [it.className.replace("kl-paint-", ""), ...shares.map(share => 100 * share)];
  });
}"""


def tile_of(program):
    rows, columns = np.ogrid[:8, :16]
    rows, columns = rows + program // 2 * 8, columns + program % 2 * 16
    mask = (rows < 20) & (columns < 27)
    return painted.access(painted.tensor((20, 27)), rows * 27 + columns, mask, program=program, operation="store")


TILES = tuple(map(tile_of, range(6)))
LAUNCH = LaunchAccesses("kernel", (6, 1, 1), tuple(tile.program for tile in TILES), {}, TILES)


@pytest.fixture
def show(watch, tmp_path):
    def show(fragment, body="", **options):
        (tmp_path / "page.html").write_text(f'<!doctype html><meta charset="utf-8"><body {body}>{fragment.html}')
        return watch.open((tmp_path / "page.html").as_uri(), **options).locator(".kl-explorer")

    return show


def on_screen(area, lanes):
    plot = scene_of(lanes).plots[-1]
    return painted.cells(painted.boxes_in_data({"boxes": area.evaluate(_BOXES)}, plot), plot)


def test_each_program_is_painted_as_recorded(show):
    explorer = show(explore_tiles(LAUNCH))
    for program, tile in enumerate(TILES):
        explorer.locator("input").fill(str(program))
        top, left = program // 2 * 8, program % 2 * 16
        expected = {(top + row, left + column): state for (row, column), state in np.ndenumerate(tile.states)}
        assert on_screen(explorer.locator(".kl-tiles-own .kl-area"), tile) == expected


def test_random_layouts_are_painted_as_recorded(show):
    series = {str(seed): random_access(seed) for seed in range(20)}
    explorer = show(explore_lanes(series))
    for seed, lanes in series.items():
        explorer.locator("input").fill(seed)
        plot = scene_of(lanes).plots[-1]
        expected = painted.cells(painted.boxes_in_data(plot.as_data(), plot), plot, STATES)
        assert on_screen(explorer.locator(".kl-area").last, lanes) == expected


def test_the_frame_without_scripts_is_the_one_that_the_script_draws(show):
    still = show(explore_tiles(LAUNCH), java_script_enabled=False)
    expect(still).to_contain_text("Program 4: 64 of 128 lanes point outside x, but are masked.")
    explorer = show(explore_tiles(LAUNCH))
    for program in "04":
        explorer.locator("input").fill(program)
    assert explorer.locator(".kl-tiles-pair").inner_html() == still.locator(".kl-tiles-pair").inner_html()


def test_a_click_on_the_map_picks_the_program_there(show):
    explorer = show(explore_tiles(LAUNCH))
    area = explorer.locator(".kl-tiles-map .kl-area")
    size = area.bounding_box()
    area.click(position={"x": size["width"] * 20 / 27, "y": size["height"] * 10 / 20})
    expect(explorer.locator("label b")).to_have_text("3")


@pytest.mark.parametrize("rows", [128, 512])
def test_the_map_shows_the_gaps_between_interleaved_rows(show, rows):
    """Program 0 has every fourth row, so it should colour about a quarter of the map, and blacken none of it."""
    offsets, x = np.arange(rows * 16).reshape(rows, 16), painted.tensor((rows, 16))
    tiles = tuple(painted.access(x, offsets[program::4], True, program=program) for program in range(4))
    explorer = show(explore_tiles(LaunchAccesses("kernel", (4, 1, 1), tuple(it.program for it in tiles), {}, tiles)))
    pixels = imread(io.BytesIO(explorer.locator(".kl-tiles-map .kl-area").screenshot()))[..., :3]
    assert (pixels.max(-1) < 0.4).mean() < 0.01
    assert 0.15 < (pixels[..., 0] < 0.3).mean() < 0.4


@pytest.mark.parametrize("body", ["", DARK], ids=["light", "dark"])
def test_keyboard_and_phone(show, body):
    explorer = show(explore_tiles(LAUNCH), body, viewport=pages.PHONE)
    pages.check_keyboard(explorer)
    pages.check_looks(explorer)
