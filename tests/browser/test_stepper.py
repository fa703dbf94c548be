"""The stepper, by keyboard, by pointer, on a phone and without scripts."""

import functools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from playwright.sync_api import expect

from kernellib import stepping, workbench
from kernellib.viz.explorers import stepper as step_explorer
from tests.browser import pages

PHONE = {"width": 390, "height": 844}


@triton.jit
def doubled(x):
    return x * 2  # </script><img src=x onerror="alert(1)">


@triton.jit
def sample_kernel(x_ptr, words_ptr, slot, stride):
    lanes = tl.arange(0, 4)[:, None] * 64 + tl.arange(0, 64)[None, :]
    words = tl.load(words_ptr + tl.arange(0, 4))
    x = tl.load(x_ptr + lanes, lanes < 250, other=-float("inf"))
    for _ in range(2):
        x = doubled(x)
    offsets = slot * stride + lanes
    tl.store(x_ptr + offsets, x + words.to(tl.float32)[:, None])


def case():
    x = torch.empty(3, 2**30, device="cuda")
    x[0, :256] = torch.linspace(-1, 1, 256)
    x[0, 1] = float("nan")
    words = torch.tensor([2**63 - 1, -(2**63), 2**53 + 1, 0], device="cuda")
    sample_kernel[(1,)](x, words, 2, 2**30)


recording = functools.cache(lambda: stepping.record(case))


@pytest.fixture
def opened(watch, tmp_path):
    def open_stepper(at=None, viewport=pages.DESKTOP, **options):
        path = tmp_path / "stepper.html"
        path.write_text(f"<!doctype html><meta charset=utf-8>{workbench.step(recording(), at=at).html}")
        explorer = watch.open(path.as_uri(), viewport, **options).locator(".kl-explorer")
        if options.get("java_script_enabled", True):
            explorer.locator(".kl-step").wait_for()
        return explorer

    return open_stepper


def expect_step(explorer, line, headline=""):
    expect(explorer.locator(".kl-step-line[aria-current]")).to_contain_text(line)
    expect(explorer.locator(".kl-step-headline")).to_contain_text(headline)


def test_the_keys_go_into_over_and_out_of_loops_and_helpers(opened):
    explorer = opened("x = tl.load")
    explorer.locator(".kl-step-source").focus()
    for key, line, headline in [
        ("ArrowDown", "for _", "ended after 2 iterations"),
        ("ArrowUp", "x = tl.load", "loads 250 of 256 lanes from x_ptr"),
        ("ArrowRight", "for _", "Iteration 0 begins"),
        ("ArrowRight", "def doubled", "calls doubled"),
        ("ArrowRight", "return x * 2  # </script><img", "doubled returns"),
        ("Shift+ArrowDown", "x = doubled(x)", "x is a tile of 4 x 64"),
        ("ArrowDown", "for _", "Iteration 1 begins"),
        ("ArrowDown", "x = doubled(x)", ""),
        ("ArrowLeft", "return x * 2", ""),
        ("f", "offsets =", "offsets wraps in 256 of 256 lanes"),
        ("a", "tl.store", "256 of the store's 256 lanes wrap"),
        ("ArrowRight", "tl.store", ""),
        ("Home", "def sample_kernel", "starts"),
        ("ArrowLeft", "def sample_kernel", ""),
    ]:
        explorer.page.keyboard.press(key)
        expect_step(explorer, line, headline)


def test_buttons_the_slider_and_a_click_on_a_line_move_the_step(opened):
    explorer = opened("def ")
    for iteration in (0, 1, 0):
        explorer.locator(".kl-step-line", has_text="x = doubled").click()
        expect(explorer.locator(".kl-step-stack")).to_contain_text(f"iteration {iteration}")
    expect(explorer.locator(".kl-step-changed b")).to_have_text(["x"])
    for name, line in [("Back", "return x"), ("Out", "x = doubled"), ("Over", "for _"), ("Next fault", "offsets =")]:
        explorer.get_by_role("button", name=name).click()
        expect_step(explorer, line)
    explorer.get_by_role("slider").fill("2")
    expect_step(explorer, "words =")
    expect(explorer.locator("[data-name=x]")).to_have_count(0)


def test_a_lane_is_read_exactly_by_keyboard_and_by_pointer(opened):
    explorer = opened("x = tl.load")
    readout, tile = explorer.locator(".kl-step-readout"), explorer.locator(".kl-step-tile")
    for key, text in [("ArrowRight", "x[0, 1] = nan"), ("End", "x[3, 63] = -inf"), ("Home", "x[0, 0] = -1")]:
        tile.press(key)
        expect(readout).to_have_text(text)
    box = tile.locator("canvas").bounding_box()
    explorer.page.mouse.move(box["x"] + box["width"] * 40.5 / 64, box["y"] + box["height"] * 2.5 / 4)
    expect(readout).to_contain_text("x[2, 40] = ")
    assert np.float32(readout.inner_text().split(" = ")[1]) == recording().value("x", at="x = tl.load")[2, 40]

    explorer.locator(".kl-step-variables").press("ArrowUp")
    tile.press("Home")
    for lane, word in enumerate(recording().value("words")):
        expect(readout).to_have_text(f"words[{lane}] = {word:,}")
        tile.press("ArrowRight")
    expect_step(explorer, "x = tl.load")


@pytest.mark.parametrize("viewport", [PHONE, pages.DESKTOP], ids=["phone", "desktop"])
def test_it_opens_at_the_fault_and_every_step_fits_and_can_be_read(opened, viewport):
    explorer = opened(viewport=viewport)
    expect_step(explorer, "tl.store", "wrap")
    expect(explorer.locator(".kl-step-readout")).to_have_text(
        "offsets[0, 0] = -2,147,483,648, meant to be 2,147,483,648"
    )
    expect(explorer.locator(".kl-step-accesses .kl-area .kl-paint-wrapped").first).to_be_visible()
    for place in range(len(recording().steps)):
        explorer.get_by_role("slider").fill(str(place))
        pages.check_looks(explorer)
        pane, line = (explorer.locator(it).bounding_box() for it in (".kl-step-source", ".kl-step-line[aria-current]"))
        assert pane["y"] <= line["y"] <= pane["y"] + pane["height"] - line["height"]
    assert explorer.page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    pages.check_keyboard(opened("x = tl.load", viewport))


def test_without_scripts_the_first_frame_makes_the_point(opened):
    text = opened(viewport=PHONE, java_script_enabled=False).inner_text()
    assert "256 of the store's 256 lanes wrap" in text
    assert "2 * 1,073,741,824 = 2,147,483,648, which int32 holds as -2,147,483,648" in text
    assert "tl.store(x_ptr + offsets" in text.partition("▶")[2].splitlines()[0]
    assert "Forward" not in text


def test_a_tile_that_was_cut_says_so_and_keeps_true_values(opened, monkeypatch):
    monkeypatch.setattr(step_explorer, "_PAGE_BYTES", 0)
    monkeypatch.setattr(step_explorer, "_FEWEST_TILE_BYTES", 2000)
    explorer = opened("def ")
    explorer.get_by_role("slider").fill(str(recording().find("tl.store")))
    explorer.locator("[data-name=x]").click()
    expect(explorer.locator(".kl-step-note")).to_contain_text("the page keeps the first")
    explorer.locator(".kl-step-tile").press("End")
    name, value = explorer.locator(".kl-step-readout").inner_text().split(" = ")
    assert np.float32(value) == recording().value("x")[tuple(map(int, name[2:-1].split(",")))]
