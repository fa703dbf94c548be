"""The PTX view in a browser: what it marks is what the compiler's line table says."""

import pytest
from playwright.sync_api import expect

from kernellib import workbench
from kernellib.ops import gdn
from kernellib.viz.explorers.listings import Compiled, Row, Statement
from kernellib.viz.explorers.ptx import explore_ptx
from tests.browser import pages
from tests.workbench import kernels


@pytest.fixture(scope="module")
def view():
    edits = workbench.edit(gdn, TILE_ELEMENTS=2048).replace("e = tl.exp(x)", "e = tl.exp(tl.sin(x))")
    return workbench.ptx(kernels.decode, edits=edits, slots=2)


@pytest.fixture
def show(watch, tmp_path):
    def show(html, viewport=pages.DESKTOP, style="", **options):
        head = '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        (tmp_path / "page.html").write_text(f'{head}<body style="{style}">{html}')
        explorer = watch.open((tmp_path / "page.html").as_uri(), viewport, **options).locator(".kl-explorer")
        if options.get("java_script_enabled", True):
            expect(explorer).to_have_attribute("data-listed", "0")
        return explorer

    return show


def marked(explorer, pane):
    return explorer.locator(f"{pane} .kl-lit").all_inner_texts()


def test_a_line_marks_its_instructions_in_either_version(view, show):
    explorer = show(view.html)
    for version, compiled in (("1", view.before), ("0", view.after)):
        explorer.locator("[name=version]").select_option(version)
        expect(explorer).to_have_attribute("data-listed", version)
        for text in ("state = tl.load(", "_softplus(a + dt_bias)"):
            explorer.locator("[data-row]", has_text=text).click()
            assert marked(explorer, ".kl-assembly") == compiled.instructions_of(text)
    explorer.locator("[name=alone]").check()
    expect(explorer.locator("[data-statement]:visible")).to_have_count(len(view.after.instructions_of(text)))


def test_an_instruction_marks_its_line_in_a_helper_and_the_call(view, show):
    explorer = show(view.html)
    explorer.locator("[data-row]", has_text="state = tl.load(").click()
    number = next(
        n
        for n, each in enumerate(view.after.statements)
        if each.rows and "tl.sin" in view.after.rows[each.rows[0]].text
    )
    explorer.locator(f"[data-statement='{number}']").click()
    expect(explorer.locator(".kl-python .kl-lit")).to_contain_text("e = tl.exp(tl.sin(x))")
    expect(explorer.locator(".kl-python .kl-lit")).to_be_in_viewport()
    if len(view.after.statements[number].rows) > 1:
        expect(explorer.locator(".kl-chain")).to_contain_text("_softplus(a + dt_bias)")


@pytest.mark.parametrize(
    "style", ["", "--jp-layout-color0: #111; --jp-content-font-color1: #fff"], ids=["light", "dark"]
)
def test_it_works_by_keyboard_on_a_phone(view, show, style):
    explorer = show(view.html, pages.PHONE, style)
    pages.check_looks(explorer)
    pages.check_keyboard(explorer)
    assert len(view.html) < 400_000


def test_without_scripts_it_shows_the_edited_line_and_its_instructions(view, show):
    explorer = show(view.html, java_script_enabled=False)
    assert "tl.sin" in marked(explorer, ".kl-python")[0]
    shown = marked(explorer, ".kl-assembly")
    assert shown
    assert shown == view.after.instructions_of("tl.sin")[: len(shown)]
    expect(explorer.locator("input:visible")).to_have_count(0)


def test_source_stays_text_and_ptx_without_lines_is_listed(show):
    text = "x = y  # </script><img src=nowhere>"
    rows, statements = (Row("<b>", "k.py", 1, text),), (Statement("mov.b32 %r1, 0;", (0,)), Statement("ret;"))
    explorer = show(explore_ptx(Compiled("<i>", "sm_90", (1, 1, 1), 32, 4, 0, 0, "ptxas", "", rows, statements)).html)
    expect(explorer.locator(".kl-python .kl-lit")).to_contain_text(text)
    explorer = show(explore_ptx(Compiled("k", "sm_90", (1, 1, 1), 32, 4, 0, 0, "ptxas", "", (), statements[1:])).html)
    expect(explorer.locator(".kl-says")).to_contain_text("no source line")
