"""A real browser. Every test that visits a page also fails on a console error or a request."""

import os
import shutil
import warnings

import pytest
from marionette_driver.marionette import Marionette
from playwright.sync_api import sync_playwright
from tiny import PROMPTS, random_tokens

import headscope as hs


def program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None and os.environ.get("HEADSCOPE_REQUIRE_BROWSER"):
        pytest.fail(f"{names[0]} is not installed")
    return path or pytest.skip(f"this test of the report's page needs {names[0]}")


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="module")
def browser(playwright):
    path = program("chromium", "chromium-browser", "google-chrome")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with playwright.chromium.launch(executable_path=path, args=quiet) as opened:
        yield opened


@pytest.fixture
def firefox(tmp_path):
    """Through Mozilla's own driver: Playwright needs a newer Firefox than Debian's."""
    path, log = os.path.realpath(program("firefox-esr", "firefox")), str(tmp_path / "firefox.log")
    driver = Marionette(bin=path, port=0, headless=True, gecko_log=log, workspace=str(tmp_path))
    try:
        driver.start_session()
        driver.set_window_rect(width=1400, height=1100)
        driver.timeout.implicit = 30
        yield driver
    finally:
        driver.cleanup()


@pytest.fixture
def visit(browser, tmp_path):
    problems, contexts = [], []

    def opened(html, address="", frames=False, **device):
        (file := tmp_path / "page.html").write_text(html, "utf-8")
        contexts.append(
            browser.new_context(**{"viewport": {"width": 1400, "height": 1000}} | device)
        )
        page = contexts[-1].new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.on(
            "request",
            lambda sent: sent.url.startswith((file.as_uri(), "data:")) or problems.append(sent),
        )
        page.goto(file.as_uri() + address)
        if not frames:
            page.wait_for_selector("body[data-drawn]")
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture(scope="session")
def report(model):
    return hs.report(model, PROMPTS[1:3])


@pytest.fixture(scope="session")
def long_report(model):
    return hs.report(model, random_tokens([9, 120]))


@pytest.fixture(scope="session")
def investigation(model):
    """Results of each kind that the page draws, and a report of them."""
    task = hs.tasks.ioi(8)
    with warnings.catch_warnings(action="ignore"):
        results = {
            "circuit": hs.trace(model, task, edges=40),
            "nodes": hs.patch(model, task, nodes="heads,mlp"),
            "stream": hs.patch(model, task, nodes="resid", by_position=True),
            "kept": hs.ablate(model, task, keep="0.1,2.2@END", controls=2),
            "doses": hs.ablate(model, task, heads="1.1", scale=[0, 2]),
            "texts": hs.generate(model, "one two", scale="1.1=0", max_tokens=4),
        }
        return results, hs.report(model, PROMPTS[1:3], results=results)
