"""The published pages. KERNELLIB_SITE names a folder of reports to check in place of the small site made here."""

import os
import random
import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kernellib.viz.explorers._growing_tensors import KV_CACHE, ROUTER_LOGITS
from kernellib.viz.explorers.overflow import CARDS, LINE_END, Choice
from tests.browser import pages
from tests.publish.writing import report, write_notebook

LISTING = "from kernellib.viz import text\ntext.source(text.table)"
WIDE_TABLE = "text.table([{'line': 'ops/fused_neighborhood_attention.py:188', 'offset': 2**31, 'wraps to': -(2**31)}])"
# Boxes that scroll up and down, of which a page should have none outside its explorers.
SCROLLING = """[...document.querySelectorAll("main *:not(.kl-explorer *, .sections, math)")]
  .filter(it => ["auto", "scroll"].includes(getComputedStyle(it).overflowY) && it.scrollHeight > it.clientHeight)
  .map(it => it.outerHTML.slice(0, 100))"""
# Fonts with tall glyphs, such as Noto Sans Mono, reach past a line's box. This makes one of a font that CI has.
TALL_FONT = """@font-face { font-family: tall; src: local("DejaVu Sans Mono");
  ascent-override: 107%; descent-override: 30% }
pre { font-family: tall !important }"""
CUT_CELLS = """[...document.querySelectorAll("table:has(thead):not(.kl-explorer *, .kl-audit *) td")]
  .filter(it => it.getBoundingClientRect().right > innerWidth).map(it => it.textContent)"""


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    if os.environ.get("KERNELLIB_SITE"):
        return Path(os.environ["KERNELLIB_SITE"]).resolve()
    folder = tmp_path_factory.mktemp("site")
    explorers = write_notebook(folder / "explorers.ipynb", *pages.EXPLORERS.values())
    failing = write_notebook(folder / "failing.ipynb", "raise KeyError('slot' * 100)", prose="# Fails\n## Here")
    listings = write_notebook(folder / "listings.ipynb", LISTING, WIDE_TABLE, prose="# Lists\n## One\n## Two")
    assert report(explorers, failing, listings, "--out", folder).exit_code == 1
    assert "every cell passed" in (folder / "explorers.html").read_text()
    return folder


@pytest.mark.parametrize("viewport", [pages.DESKTOP, pages.PHONE], ids=["desktop", "phone"])
def test_every_page_fits_and_its_explorers_work(viewport, site, watch):
    kinds = set()
    for path in site.glob("*.html"):
        page = watch.open(path.as_uri(), viewport)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], path.name
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)"), path.name
        page.add_style_tag(content=TALL_FONT)
        page.evaluate("document.fonts.load('12px tall')")
        assert (page.evaluate(SCROLLING), page.evaluate(CUT_CELLS)) == ([], []), path.name
        expect(page.locator(".sections a:visible")).to_have_count(page.locator(".text_cell h2").count())
        for explorer in page.locator(".kl-explorer").all():
            kinds.add(explorer.get_attribute("data-explorer"))
            pages.check_looks(explorer)
            pages.check_keyboard(explorer)
        page.close()
    assert kinds >= set(pages.EXPLORERS)


def test_links_lead_from_the_index_through_every_report_and_back(site, watch):
    page = watch.open((site / "index.html").as_uri())
    titles = page.locator("article h3").all_inner_texts()
    assert len(titles) == len(list(site.glob("*.html"))) - 1
    page.locator("article").first.click()
    for title in titles:
        expect(page.locator("h1")).to_have_text(title)
        for link in page.locator("a[href]").evaluate_all("links => links.map(link => link.getAttribute('href'))"):
            if link.startswith("#"):
                assert page.evaluate("link => !!document.getElementById(decodeURIComponent(link.slice(1)))", link)
            elif not link.startswith("https://"):
                assert (site / link.partition("#")[0]).is_file(), f"{title} links to {link}"
        page.locator("a[rel=next]" if title != titles[-1] else "header a").click()
    expect(page.locator("h1")).to_have_text("kernellib")


def test_on_a_phone_a_tap_enlarges_a_figure_and_another_shrinks_it(watch, tmp_path):
    cell = "from kernellib.viz.style import Picture, new_figure\nPicture(new_figure('Wide', 2))"
    assert report(write_notebook(tmp_path / "figure.ipynb", cell), "--out", tmp_path).exit_code == 0
    page = watch.open((tmp_path / "figure.html").as_uri(), pages.PHONE, has_touch=True)
    figure, widths = page.locator(".output_png img"), []
    for _ in range(3):
        widths.append(figure.bounding_box()["width"])
        assert page.evaluate("document.documentElement.scrollWidth") <= pages.PHONE["width"]
        figure.tap(position={"x": 20, "y": 20})
    assert widths[0] == widths[2] < pages.PHONE["width"] < widths[1]


def test_without_scripts_the_first_frame_shows_and_no_control_pretends(site, watch):
    page = watch.open((site / "index.html").as_uri(), java_script_enabled=False)
    expect(page.locator(".kl-verdict")).to_contain_text("Slot 3,971: 3 of 32 heads go wrong.")
    expect(page.locator(".kl-notice")).to_be_visible()
    expect(page.locator(".kl-explorer :enabled:not(option)")).to_have_count(0)


@pytest.mark.parametrize("tensor", [pages.STATE_POOL, KV_CACHE, ROUTER_LOGITS], ids=lambda tensor: tensor.unit)
def test_the_overflow_explorer_agrees_with_python(tensor, site, watch):
    explorer = watch.open((site / "index.html").as_uri(), pages.PHONE).locator(".kl-explorer")
    explorer.get_by_role("button", name=tensor.label).press("Enter")
    choose = random.Random(0)
    for model in tensor.models:
        dtype, card = choose.choice([*tensor.itemsizes]), choose.choice([*CARDS.values()])
        padding, layers = choose.randrange(4) * tensor.padded, choose.randint(1, 60) if tensor.layered else 1
        chosen = Choice(tensor, model, dtype, padding, card, layers)
        for name, value in {"model": model, "dtype": dtype, "card": card}.items():
            explorer.locator(f"[name={name}]").select_option(str(value))
        for name, value, applies in [("padding", padding, tensor.padded), ("layers", layers, tensor.layered)]:
            expect(explorer.locator(f"[name={name}]")).to_be_visible(visible=applies)
            if applies:
                explorer.locator(f"[name={name}]").fill(str(value))
        silent, last = -(-(2**32) // chosen.stride), LINE_END // chosen.stride - 1
        for name, index in {"good": chosen.first_failing - 1, "bad": chosen.first_failing, "silent": silent}.items():
            explorer.locator(f"[name={name}]").press("Space")
            pages.check_overflow_numbers(explorer, chosen, index)
        somewhere = choose.randrange(last)
        for typed, index in {silent - 1: silent - 1, somewhere: somewhere, "": 0, -5: 0, 1.9: 1, 1e30: last}.items():
            explorer.locator("[name=index]").fill(str(typed))
            pages.check_overflow_numbers(explorer, chosen, index)
        pages.check_looks(explorer)


def test_the_watch_notices_an_error_and_a_request(watch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        picture = f"http://127.0.0.1:{server.getsockname()[1]}/x.png"
        (tmp_path / "bad.html").write_text(f'<script>missing()</script><img src="{picture}">')
        watch.open((tmp_path / "bad.html").as_uri())
    assert {"missing is not defined", picture} <= set(watch.complaints)
    watch.close()
    watch.complaints.clear()


def test_a_half_typed_padding_does_not_move_the_slot(site, watch):
    explorer = watch.open((site / "index.html").as_uri()).locator(".kl-explorer")
    for typed in ("4000", "1"):
        explorer.locator("[name=padding]").fill(typed)
    expect(explorer.locator("[name=index]")).to_have_value("3971")


def test_the_overflow_explorer_moves_to_a_new_models_limit_and_keeps_each_tab(site, watch):
    explorer = watch.open((site / "index.html").as_uri()).locator(".kl-explorer")
    tabs = {tensor.unit: explorer.get_by_role("button", name=tensor.label) for tensor in (pages.STATE_POOL, KV_CACHE)}
    tabs["page"].click()
    explorer.locator("[name=model]").select_option("Llama-2-7B")
    pages.check_overflow_numbers(explorer, Choice(KV_CACHE, "Llama-2-7B", "bfloat16"), 16_384)
    explorer.locator("[name=dtype]").select_option("float8")
    explorer.locator("[name=index]").fill("77")
    tabs["slot"].click()
    pages.check_overflow_numbers(explorer, Choice(pages.STATE_POOL, "Qwen3-Next-80B-A3B", "float32", 1), 3971)
    tabs["page"].click()
    pages.check_overflow_numbers(explorer, Choice(KV_CACHE, "Llama-2-7B", "float8"), 77)
