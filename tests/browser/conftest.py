import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

pytest.register_assert_rewrite("tests.browser.pages")


# One for each module, since Playwright keeps an event loop running in this thread while it is open.
@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not chromium:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs Chromium on the PATH, as from `apt-get install chromium`")
    with sync_playwright() as playwright:
        # Playwright itself turns off the browser's own traffic: updates, sync and the first run's pages.
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def watch(browser):
    """Opens pages, and fails the test if one logs an error or asks another host for anything."""
    from tests.browser.pages import Watch  # After the registration above.

    watch = Watch(browser)
    yield watch
    watch.close()
    assert watch.complaints == []
