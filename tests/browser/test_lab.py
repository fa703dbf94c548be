"""`kernellib lab`, as its user meets it."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import urllib3
from nbformat.v4 import new_code_cell, new_output
from playwright.sync_api import expect

from kernellib.viz.explorers._growing_tensors import KV_CACHE
from kernellib.viz.explorers.overflow import Choice
from tests.browser import pages
from tests.publish.writing import write_notebook

# The server itself would ask other hosts for news, updates and extensions.
OFFLINE = {
    "news_url": None,
    "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "extension_manager": "readonly",
}
SETTINGS = {
    "apputils-extension/themes": {"theme": "JupyterLab Dark"},
    "apputils-extension/notification": {"fetchNews": "false"},
}


@pytest.fixture(scope="module")
def lab_url(browser, tmp_path_factory):
    """The address that the command prints, with its token. No setting of the user's own is read or written."""
    config, notebooks = tmp_path_factory.mktemp("config"), tmp_path_factory.mktemp("notebooks")
    for name, values in SETTINGS.items():
        path = config / "lab" / "user-settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    (config / "jupyter_lab_config.json").write_text(json.dumps({"LabApp": OFFLINE}))
    write_notebook(notebooks / "explorers.ipynb", *pages.EXPLORERS.values(), *pages.STILLS.values())
    outputs = [new_output("display_data", {"text/html": pages.explorer_html(kind)}) for kind in pages.EXPLORERS]
    write_notebook(notebooks / "saved.ipynb", *(new_code_cell("explore()", outputs=[output]) for output in outputs))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JUPYTER")}
    environment |= {"JUPYTER_CONFIG_DIR": str(config), "JUPYTER_DATA_DIR": str(config), "IPYTHONDIR": str(config)}
    command = [sys.executable, "-m", "kernellib", "lab", notebooks, "--port", str(port), "--no-browser"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127\.0\.0\.1:\d+/lab\?token=\w+", line) for line in server.stderr)
            url = next(filter(None, addresses))[0]
            # Jupyter prints its address before it listens.
            urllib3.request("GET", url.partition("/lab")[0] + "/api", retries=urllib3.Retry(8, backoff_factor=0.2))
            yield url
        finally:
            server.terminate()
            server.communicate()


def test_a_notebook_runs_and_its_explorers_work_in_the_dark_theme(lab_url, watch):
    assert urllib3.request("GET", lab_url.partition("/lab")[0] + "/api/contents").status == 403

    page = watch.open(lab_url, {"width": 1400, "height": 3000})
    page.locator(".jp-DirListing-item", has_text="explorers.ipynb").dblclick()
    # JupyterLab drops cells that are run before the kernel is there, and the toolbar says idle from the start.
    page.get_by_text("(ipykernel) | Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
    explorers = {kind: page.locator(f"[data-explorer={kind}]") for kind in pages.EXPLORERS}
    for explorer in explorers.values():
        explorer.wait_for()
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    for explorer in explorers.values():
        pages.check_looks(explorer)
        pages.check_keyboard(explorer)
    for selector in pages.STILLS:
        still = page.locator(selector)
        still.wait_for(timeout=120_000)
        expect(still).to_have_css("background-color", "rgb(17, 17, 17)")
        pages.check_looks(still)

    overflow = explorers["overflow"]
    overflow.locator("[name=bad]").press("Enter")
    overflow.locator("[name=slider]").press("ArrowUp")
    pages.check_overflow_numbers(overflow, Choice(pages.STATE_POOL, "Qwen3-Next-80B-A3B", "float32", 1), 3972)
    overflow.get_by_role("button", name="KV cache").press("Enter")
    overflow.locator("[name=model]").press("ArrowDown")
    pages.check_overflow_numbers(overflow, Choice(KV_CACHE, "Llama-2-7B", "bfloat16"), 16_384)

    explorers["lanes"].locator("input").press("End")
    expect(explorers["lanes"].locator(".kl-verdict:visible")).to_contain_text("2 of 8 lanes are live outside $x$")


def test_an_untrusted_notebook_shows_one_frame_of_each_explorer_and_how_to_get_the_rest(lab_url, watch):
    page = watch.open(
        lab_url.replace("/lab", "/lab/workspaces/saved/tree/saved.ipynb"), {"width": 1400, "height": 3000}
    )
    outputs = page.locator(".kl-explorer")
    expect(outputs).to_have_count(len(pages.EXPLORERS), timeout=90_000)
    # A trusted output elsewhere on the page brings its style sheet along.
    for kind in pages.EXPLORERS:
        page.add_style_tag(content=re.search(r"<style>(.*?)</style>", pages.explorer_html(kind), re.DOTALL)[1])
    shown = dict(zip(pages.EXPLORERS, outputs.all_inner_texts(), strict=True))
    assert all("Trust Notebook" in text for text in shown.values())
    assert all(text.strip() for text in outputs.locator(".kl-still").all_inner_texts())
    expect(outputs.locator(":is(input, select, button, textarea):visible")).to_have_count(0)
    assert "length: 7" in shown["lanes"]
    assert re.findall(r"\w+ (?:of )?8 lanes", shown["lanes"]) == ["1 of 8 lanes"]
    assert "Slot 3,971: 3 of 32 heads go wrong." in shown["overflow"]
    assert "Row 37, column 89 goes to byte 11,349." in shown["scales"]
