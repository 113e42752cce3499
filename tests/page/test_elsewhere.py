"""The page in Firefox, and inside notebooks."""

import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import pytest
from browsing import drawn, point_at, real_pattern, shows
from playwright.sync_api import expect
from tiny import PROMPTS, ids_of

import headscope as hs

pytestmark = pytest.mark.slow


def test_firefox(firefox, investigation, theirs, tokenizer, tmp_path):
    page, problems = firefox.new_page(viewport={"width": 1400, "height": 1000}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.goto(investigation[1].save(tmp_path / "page.html").as_uri() + "#L1H2")
    shows(drawn(page), "1.2")
    tokens = ids_of(tokenizer, PROMPTS[1])
    expected = real_pattern(theirs, tokens, 1, 2)[5, 2].item()
    assert point_at(page, 5, 2, len(tokens)) == pytest.approx([expected], abs=1e-4)
    for tab in page.get_by_role("tab").all():
        tab.click()
        expect(drawn(page).get_by_role("tabpanel")).to_be_visible()
    page.get_by_role("tab", name="circuit").click()
    expect(page.locator(".diagram .edge").first).to_be_attached()
    assert not problems


def test_two_reports_in_one_notebook_do_not_collide(visit, report, model):
    other = hs.report(model, 'a </script> "b" &amp;', layer=0)
    page = visit(f"<meta charset=utf-8>{report._repr_html_()}{other._repr_html_()}", frames=True)
    first, second = (page.frame_locator("iframe").nth(index) for index in (0, 1))
    second.locator("#grid a[href='#0.1']").click()
    first.locator("#grid a[href='#2.2']").click()
    page.keyboard.press("ArrowRight")
    shows(first, "2.3")
    shows(second, "0.1")
    assert "#" not in page.url


@pytest.fixture
def lab(tmp_path):
    """The address of the notebook `tmp_path`/n.ipynb, in a server on the loopback."""
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    token, home = secrets.token_hex(), tmp_path / "jupyter"
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    offline += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = os.environ | dict.fromkeys(folders, str(home)) | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", *options, *offline]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            while not any(home.glob("jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.1)
            url = json.loads((home / f"jpserver-{server.pid}.json").read_text())["url"]
            yield f"{url}lab/tree/n.ipynb?token={token}"
        finally:
            server.terminate()


def test_inline_in_jupyterlab(browser, lab, folder, tmp_path):
    cell = nbformat.v4.new_code_cell(f"import headscope as hs\nhs.report({str(folder)!r}, 'a b a')")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "n.ipynb")
    with browser.new_page(viewport={"width": 1500, "height": 1200}) as page:
        page.set_default_timeout(120_000)
        page.goto(lab)
        page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]")
        page.locator(".jp-CodeCell .cm-content").click()
        page.keyboard.press("Control+Enter")
        frame, before = page.frame_locator("iframe[title='headscope report']"), page.url
        frame.locator("#grid a[href='#1.1']").click()
        page.keyboard.press("ArrowDown")
        shows(frame, "2.1")
        frame.get_by_role("tab", name="Lens").click()
        expect(frame.locator("#lens .reading")).to_contain_text("predicts")
        assert page.url == before
