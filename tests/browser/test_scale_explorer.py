import random

import pytest
from playwright.sync_api import expect

from kernellib.ops.fp4._layout import padded
from kernellib.viz.explorers.scales import SHUFFLES, Matrix, explore_scales, frame
from tests.browser import pages

DOWN = Matrix(2880, 90)
# What JupyterLab's dark theme sets.
DARK = 'data-jp-theme-light="false" style="--jp-content-font-color1: #ffffffde; --jp-layout-color0: #111"'
SHOWN = """root => {
  const marks = root.querySelector(".kl-panes").style;
  return {
    text: Object.fromEntries([...root.querySelectorAll("[data-text]")].map(it => [it.dataset.text, it.textContent])),
    marks: Object.fromEntries([...marks].map(name => [name.slice(2), +marks.getPropertyValue(name)])),
    words: [...root.querySelectorAll(".kl-tile span")]
      .map(it => [+it.textContent, +it.style.getPropertyValue("--live")]),
  };
}"""


@pytest.fixture
def open_explorer(watch, tmp_path):
    def opened(viewport=pages.DESKTOP, theme="", **options):
        path = tmp_path / "scales.html"
        path.write_text(f"<!doctype html><body {theme}>{explore_scales(DOWN.rows, DOWN.columns).html}")
        return watch.open(path.as_uri(), viewport, **options).locator(".kl-explorer")

    return opened


def check(explorer, matrix, row, column):
    assert explorer.evaluate(SHOWN) == frame(matrix, row, column)


def centre(pane, x, across, y, down):
    box = pane.bounding_box()
    return box["x"] + (x + 0.5) * box["width"] / across, box["y"] + (y + 0.5) * box["height"] / down


def covers(mark, point):
    box = mark.bounding_box()
    return 0 <= point[0] - box["x"] <= box["width"] and 0 <= point[1] - box["y"] <= box["height"]


def test_without_scripts_the_first_frame_shows_and_no_control_pretends(open_explorer):
    explorer = open_explorer(java_script_enabled=False)
    expect(explorer.locator(".kl-verdict")).to_have_text("Row 37, column 89 goes to byte 11,349.")
    expect(explorer.locator(":enabled:not(option), [tabindex]")).to_have_count(0)
    check(explorer, DOWN, 37, 89)


@pytest.mark.parametrize(
    ("viewport", "theme"), [(pages.DESKTOP, ""), (pages.PHONE, DARK)], ids=["desktop", "dark phone"]
)
def test_its_numbers_are_pythons(open_explorer, viewport, theme):
    explorer, choose = open_explorer(viewport, theme), random.Random(0)
    pages.check_keyboard(explorer)
    for rows, columns in [(32, 1), (128, 4), (5760, 88), (2880, 90), (65_536, 511)]:
        explorer.locator("[name=rows]").fill(str(rows))
        explorer.locator("[name=columns]").fill(str(columns))
        all_rows, all_columns = padded(rows, columns)
        places = [(choose.randrange(rows), choose.randrange(columns)) for _ in range(2)]
        for block, (row, column) in zip(SHUFFLES, [(all_rows - 2, all_columns - 1), *places], strict=True):
            explorer.locator("[name=block]").select_option(str(block))
            explorer.locator("[name=row]").fill(str(row))
            explorer.locator("[name=column]").fill(str(column))
            check(explorer, Matrix(rows, columns, block), row, column)
        pages.check_looks(explorer)


def test_the_pointer_chooses_a_scale_or_a_byte(open_explorer):
    explorer, shuffled = open_explorer(), Matrix(2880, 90, 32)
    explorer.locator("[name=block]").select_option("32")
    explorer.locator("[name=band]").press("End")
    matrix, tile = explorer.locator(".kl-matrix"), explorer.locator(".kl-tile")
    explorer.page.mouse.move(*(point := centre(matrix, 10, 92, 36, 128)))
    check(explorer, shuffled, 2816 + 36, 10)
    assert covers(explorer.locator(".kl-scale"), point)
    assert covers(explorer.locator(".kl-byte"), centre(tile, 6, 16, 1, 32))
    explorer.page.mouse.move(*centre(tile, 13, 16, 9, 32))
    check(explorer, shuffled, 2816 + 96 + 5, 9)


@pytest.mark.parametrize("way", ["typed", "clicked"])
def test_a_passing_pointer_does_not_lose_the_chosen_scale(way, open_explorer):
    explorer = open_explorer()
    mouse, matrix, tile = explorer.page.mouse, explorer.locator(".kl-matrix"), explorer.locator(".kl-tile")
    mouse.move(*centre(matrix, 50, 92, 100, 128))
    mouse.move(0, 0)
    check(explorer, DOWN, 37, 89)
    if way == "typed":
        explorer.locator("[name=row]").fill("5")
        explorer.locator("[name=column]").fill("7")
    else:
        mouse.click(*centre(matrix, 7, 92, 5, 128))
    for point in (centre(matrix, 50, 92, 100, 128), centre(tile, 13, 16, 9, 32), (0, 0)):
        mouse.move(*point)
        check(explorer, DOWN, 5, 7)
    mouse.click(*centre(matrix, 50, 92, 100, 128))
    check(explorer, DOWN, 100, 50)


def test_a_size_that_has_no_room_for_the_chosen_scale_says_so(open_explorer):
    explorer = open_explorer()
    explorer.locator("[name=columns]").fill("8")
    expect(explorer.get_by_role("status")).to_contain_text("no row 37, column 89")
    explorer.locator("[name=columns]").fill("96")
    expect(explorer.get_by_role("status")).to_be_empty()


def test_a_tap_chooses_and_the_panes_stay_where_they_are(open_explorer):
    explorer = open_explorer(pages.PHONE, has_touch=True)
    tile = explorer.locator(".kl-tile")
    before = tile.bounding_box()
    for byte, line, row, column in [(4, 2, 34, 88), (15, 20, 116, 91)]:
        explorer.page.touchscreen.tap(*centre(tile, byte, 16, line, 32))
        check(explorer, DOWN, row, column)
        assert tile.bounding_box() == before


def test_arrow_keys_cross_words_tiles_and_bands(open_explorer):
    explorer = open_explorer()
    explorer.locator("[name=row]").fill("127")
    steps = [
        (".kl-matrix", "ArrowDown", 128, 89),
        (".kl-matrix", "ArrowLeft", 128, 88),
        (".kl-tile", "ArrowLeft", 255, 87),
        (".kl-tile", "ArrowUp", 254, 87),
        (".kl-tile", "ArrowRight", 159, 84),
    ]
    for pane, key, row, column in steps:
        explorer.locator(pane).press(key)
        check(explorer, DOWN, row, column)


def test_a_half_typed_size_does_not_move_the_selection(open_explorer):
    explorer = open_explorer()
    explorer.locator("[name=column]").fill("80")
    for typed in ("1", "12", "128"):
        explorer.locator("[name=columns]").fill(typed)
    expect(explorer.locator("[name=column]")).to_have_value("80")


def test_what_is_typed_is_brought_into_range(open_explorer):
    explorer = open_explorer()
    for name, typed, kept in [
        ("rows", "100", "96"),
        ("columns", "", "1"),
        ("row", "1e9", "127"),
        ("column", "-3", "0"),
    ]:
        explorer.locator(f"[name={name}]").fill(typed)
        explorer.locator(f"[name={name}]").blur()
        expect(explorer.locator(f"[name={name}]")).to_have_value(kept)
        expect(explorer.get_by_role("status")).to_contain_text(f"so {typed or 'an empty field'} is read as {kept}.")
    check(explorer, Matrix(96, 1), 127, 0)
