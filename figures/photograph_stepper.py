"""Saves the README's picture of the stepper, from the GDN report that `make figures` has just written."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

FIGURES = Path(__file__).resolve().parent
REPORT = FIGURES.parent / "reports" / "01_gdn_decode.html"

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1200, "height": 1400}, device_scale_factor=1.5)
    page.goto(REPORT.as_uri())
    # The report's second stepper runs the int32 variant at the first slot that wraps. Its next access loads the state.
    stepper = page.locator(".kl-step").nth(1)
    stepper.scroll_into_view_if_needed()
    stepper.get_by_role("button", name="Next access").click()
    stepper.screenshot(path=FIGURES / "stepper.png", style=".kl-step { padding: 16px; background: white; }")
