"""Browsers for the tests of the live page. They are the system's own, and reach nothing but loopback."""

import os
import shutil

import pytest

from tests.helpers import PATIENCE, numbered

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

CHROMIUM_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FIREFOX_OFFLINE = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
# Most of a test's time would go in waiting for the page's next poll.
HASTE = "{ const later = setTimeout; window.setTimeout = (action, ms) => later(action, ms < 1000 ? ms : ms / 4); }"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    names = {"chromium": ["chromium", "chromium-browser"], "firefox": ["firefox-esr"]}[request.param]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip(f"needs {names[0]} on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with playwright.sync_playwright() as driver:
        if request.param == "chromium":
            yield driver.chromium.launch(executable_path=path, args=CHROMIUM_OFFLINE, chromium_sandbox=not is_root)
        else:
            yield _launch_firefox(driver, path)


def _launch_firefox(driver, path):
    """The channel drives an unpatched Firefox, over WebDriver BiDi."""
    preferences = FIREFOX_OFFLINE | {"ui.prefersReducedMotion": 1}
    firefox = driver.firefox.launch(channel="moz-firefox", executable_path=path, firefox_user_prefs=preferences)
    try:
        firefox.new_context().close()
    except playwright.Error as error:
        if "unknown command" not in error.message:
            raise
        pytest.skip("this Playwright is too new for this Firefox; install the one of requirements-system.txt")
    return firefox


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if a script does, if the CSP refuses anything, or if the page asks another host."""
    problems = []
    options = {"reduced_motion": "reduce"} if browser.browser_type.name == "chromium" else {}
    with browser.new_context(**options) as context:
        context.add_init_script(HASTE)

        def visit(origin, rest="", *, complete=True):
            """A page that is `complete` finds every file that it asks for."""
            page = context.new_page()
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", lambda message: "Security" in message.text and problems.append(message.text))
            page.on("request", lambda request: request.url.startswith(f"{origin}/") or problems.append(request.url))
            page.on("response", lambda response: complete and response.status == 404 and problems.append(response.url))
            page.goto(f"{origin}/{rest}", wait_until="commit")
            return page

        yield visit
    assert problems == []


def fill(client, name="experience", count=1234):
    replay = client.replay(name, capacity=2000)
    replay.insert(numbered(0, count))
    replay.sample(100)


def expect_state(page, state):
    expect(page.get_by_role("status")).to_have_text(state)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
