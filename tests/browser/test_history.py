"""Back, Forward and Reload, on pages opened from disk, for every kind of explorer."""

import pytest
from playwright.sync_api import expect

from kernellib.viz.explorers._growing_tensors import ROUTER_LOGITS
from kernellib.viz.explorers.overflow import Choice
from tests.browser import pages

# What each control says, and all that is drawn. The order of attributes and the mark of a past focus mean nothing.
SNAPSHOT = """root => [...root.querySelectorAll(".kl-body, .kl-body *")].filter(it => it.checkVisibility()).map(it => [
  it.localName, it.value ?? "", it.checked ?? "", it.childElementCount ? "" : it.textContent,
  ...["class", "style", "x", "y", "width", "d", "aria-pressed"].map(name => it.getAttribute(name) ?? ""),
].join(" "))"""


def open_page(watch, tmp_path, *kinds):
    (tmp_path / "other.html").write_text("<!doctype html><p>Another page")
    explorers = "".join(map(pages.explorer_html, kinds))
    (tmp_path / "page.html").write_text(f'<!doctype html><meta charset="utf-8"><a href="other.html">On</a>{explorers}')
    return watch.open((tmp_path / "page.html").as_uri())


def settle(page):
    page.evaluate("new Promise(done => setTimeout(done, 50))")


def leave_and_come_back(page):
    page.get_by_role("link", name="On", exact=True).click()
    page.wait_for_url("**/other.html")
    page.go_back()
    settle(page)


@pytest.mark.parametrize("kind", pages.EXPLORERS)
def test_an_explorer_comes_back_as_it_was_left(kind, watch, tmp_path):
    page = open_page(watch, tmp_path, kind, kind)
    untouched, explorer = page.locator(".kl-explorer").all()
    opening = explorer.evaluate(SNAPSHOT)
    for control in explorer.locator("select:enabled, input:enabled").filter(visible=True).all():
        before = control.input_value()
        control.press("ArrowDown")
        if control.input_value() == before:
            control.press("ArrowUp")
    left = explorer.evaluate(SNAPSHOT)
    assert left != opening

    leave_and_come_back(page)
    assert explorer.evaluate(SNAPSHOT) == left
    assert untouched.evaluate(SNAPSHOT) == opening
    page.go_back()
    page.go_forward()
    settle(page)
    assert explorer.evaluate(SNAPSHOT) == left
    page.reload()
    settle(page)
    # Some browsers keep a form over a reload, and some do not. A mixture of the two would be wrong.
    assert explorer.evaluate(SNAPSHOT) in (opening, left)


def test_the_overflow_explorer_comes_back_with_its_model_card_and_slot(watch, tmp_path):
    page = open_page(watch, tmp_path, "overflow")
    explorer = page.locator(".kl-explorer")
    explorer.locator("[name=model]").select_option("Qwen3.5-122B-A10B")
    explorer.locator("[name=card]").select_option("24")
    explorer.locator("[name=layers]").fill("36")
    explorer.locator("[name=bad]").click()
    leave_and_come_back(page)
    expect(explorer.locator(".kl-verdict")).to_contain_text("Slot 2,016")
    expect(explorer).to_contain_text("cannot reach")
    pages.check_overflow_numbers(explorer, Choice(pages.STATE_POOL, "Qwen3.5-122B-A10B", "float32", 1, 24, 36), 2016)


def test_the_overflow_explorer_comes_back_on_another_tab(watch, tmp_path):
    page = open_page(watch, tmp_path, "overflow")
    explorer = page.locator(".kl-explorer")
    explorer.get_by_role("button", name="Router logits").click()
    explorer.locator("[name=model]").select_option("Qwen1.5-MoE-A2.7B")
    explorer.locator("[name=index]").fill("40000000")
    leave_and_come_back(page)
    pages.check_overflow_numbers(explorer, Choice(ROUTER_LOGITS, "Qwen1.5-MoE-A2.7B", "bfloat16"), 40_000_000)
