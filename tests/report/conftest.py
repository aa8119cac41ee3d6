"""Headless Chromium that can reach only this machine."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.processes import program

_PATIENCE_MS = 90_000
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")  # while Playwright runs, no other test could start an event loop
def browser():
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield (chromium := playwright.chromium.launch(executable_path=program("chromium"), args=_OFFLINE))
        chromium.close()


@pytest.fixture
def tab(browser):
    context = browser.new_context(viewport={"width": 1200, "height": 900}, locale="en-US")
    context.set_default_timeout(_PATIENCE_MS)
    yield context.new_page()
    context.close()
