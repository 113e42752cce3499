"""The report in a real browser. Every test also fails on a console error or a request."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from playwright.sync_api import Error, expect, sync_playwright
from tiny import PROMPTS, ids_of, induction_circuit, random_tokens

import headscope as hs
from headscope.page import patterns

pytestmark = pytest.mark.slow
HOSTILE = 'a </script> <!-- "b" & <s> [red] $x$ =1+1 {{ 2 }} <img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def browser():
    found = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        try:
            if not found and not os.path.exists(playwright.chromium.executable_path):  # noqa: PTH110
                fetch = [sys.executable, "-m", "playwright", "install", "chromium"]
                subprocess.run(fetch, capture_output=True, timeout=300)
            opened = playwright.chromium.launch(executable_path=found, args=quiet)
        except (Error, subprocess.TimeoutExpired):
            if os.environ.get("HEADSCOPE_REQUIRE_BROWSER"):
                raise
            pytest.skip(
                "the tests of the report's page need Chromium, and none was found or fetched"
            )
        yield opened
        opened.close()


@pytest.fixture
def visit(browser, tmp_path):
    problems, context = [], browser.new_context(viewport={"width": 1400, "height": 1000})

    def opened(html, address="", frames=False):
        (file := tmp_path / "page.html").write_text(html, "utf-8")
        page = context.new_page()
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
    context.close()
    assert not problems


@pytest.fixture(scope="module")
def report(model):
    return hs.report(model, PROMPTS[1:3])


def real_pattern(theirs, tokens, layer, head):
    with torch.no_grad():
        return theirs(torch.tensor([tokens]), output_attentions=True).attentions[layer][0, head]


def point_at(page, query, key, size):
    box = page.locator(".cells").first.bounding_box()
    page.mouse.move(
        *(box[a] + (i + 0.5) * box["width"] / size for a, i in (("x", key), ("y", query)))
    )
    return [float(text) for text in page.locator(".panel:visible .weight").all_inner_texts()]


def shows(page, *heads):
    expect(page.locator(".panel:visible h2")).to_have_text([f"Head {head}" for head in heads])


def test_the_number_under_the_pointer_is_the_model_s(visit, report, theirs, tokenizer):
    page = visit(report.html, "#1.2,2.0")
    for index in (0, 1):
        page.select_option("#prompt", str(index))
        page.wait_for_selector("body[data-drawn]")
        tokens = ids_of(tokenizer, PROMPTS[1 + index])
        both = torch.stack([real_pattern(theirs, tokens, *head) for head in ((1, 2), (2, 0))])
        for query, key in [(0, 0), (3, 0), (5, 2), (7, 7), (len(tokens) - 1, 4)]:
            expected = both[:, query, key].tolist()
            assert point_at(page, query, key, len(tokens)) == pytest.approx(expected, abs=1e-4)
    page.check("#hide-first")
    page.wait_for_selector("body[data-drawn]")
    shares = (both[:, 5, 2] / both[:, 5, 1:].sum(1)).tolist()
    assert point_at(page, 5, 2, len(tokens)) == pytest.approx(shares, abs=1e-4)


def test_a_long_pattern_zooms(visit, model, theirs, monkeypatch):
    monkeypatch.setattr(patterns, "_FEW_WEIGHTS", 0)
    (tokens,) = random_tokens([120])
    page, real = visit(hs.report(model, tokens).html, "#0.3"), real_pattern(theirs, tokens, 0, 3)
    key = int(real[80, 20:60].argmax()) + 20
    assert point_at(page, 80, key, 120) == pytest.approx([real[80, key].item()], abs=0.003)
    page.mouse.down()
    page.mouse.up()
    assert point_at(page, 17, 15, 32) == pytest.approx([real[81, key - 1].item()], abs=0.003)
    expect(page.locator(".readout").first).to_contain_text(" 81 to ")


def test_the_picture_and_the_text_are_shaded_by_the_weights(visit):
    report = hs.report(hs.load(induction_circuit(), device="cpu"), [0, 5, 6, 7, 8, 5, 6, 7])
    page = visit(report.html)
    shows(page, "1.0")
    expect(page.locator(".role")).to_contain_text(["induction"])
    red = "c => c.getContext('2d').getImageData(0, 6, 8, 1).data.filter((_, i) => i % 4 == 0)"
    for canvas in (".cells canvas", "a[href='#1.0'] canvas"):
        row = page.locator(canvas).first.evaluate(f"c => [...({red})(c)]")
        assert [value < 100 for value in row[:7]] == [key == 3 for key in range(7)]

    def darkest():
        colours = page.locator(".text span").evaluate_all("all => all.map(s => s.style.background)")
        return min(range(8), key=lambda i: int(colours[i][4:].split(",")[0]) if colours[i] else 255)

    page.locator(".text span").nth(5).hover()
    assert darkest() == 2
    page.get_by_role("button", name="to", exact=True).click()
    page.locator(".text span").nth(3).hover()
    assert darkest() == 6
    page.click(".feeders a[href='#0.1']")
    shows(page, "0.1")


def test_clicks_keys_and_links(visit, report):
    page = visit(report.html, "#nonsense")
    page.click("#grid a[href='#1.1']")
    for key, head in [
        ("Right", "1.2"),
        ("Down", "2.2"),
        ("Down", "2.2"),
        ("Left", "2.1"),
        ("Up", "1.1"),
    ]:
        page.keyboard.press(f"Arrow{key}")
        shows(page, head)
    page.click("#grid a[href='#0.3']", modifiers=["Shift"])
    shows(page, "1.1", "0.3")
    assert page.url.endswith("#1.1,0.3")
    page.get_by_role("button", name="Close").first.click()
    shows(page, "0.3")
    page.evaluate("location.hash = '2.3'")
    shows(page, "2.3")


@pytest.mark.filterwarnings("ignore:only .* too few")
def test_sorting_filtering_and_colouring_by_added_results(visit, model, tmp_path):
    effects, pruned = hs.ablate(model, PROMPTS), hs.prune(model, PROMPTS, remove=3, controls=0)
    added = [effects.save(tmp_path / "a.csv"), pruned, hs.patch(model, n=2, by_position=True)]
    page, label = visit(hs.report(model, results=added).html), "a.csv: ablate, loss"
    page.select_option("#sort", label=label)
    assert page.locator("#grid a").all_inner_texts() == effects.top(12)
    page.select_option("#filter", label=label)
    sizes = effects.df["effect"].abs()
    assert page.locator("#grid a").count() == (sizes >= sizes.max() / 2).sum()
    page.select_option("#colour", label=label)
    expect(page.locator("#legend")).to_contain_text(f"{sizes.max():.4f}")
    page.select_option("#filter", "all")
    page.select_option("#sort", label="result 2: place in the pruning order")
    assert page.locator("#grid a").all_inner_texts()[:3] == pruned.removed
    expect(page.locator(".numbers.added")).to_contain_text("at END")
    assert page.locator("details.added img").count() == 3


def test_hostile_text_is_shown_as_typed(visit, model, tmp_path):
    (text := tmp_path / "<b>.txt").write_text(HOSTILE * 5)
    results = {HOSTILE: hs.ablate(model, HOSTILE, layer=2)}
    page = visit(
        hs.report(model, [HOSTILE, "naïve 猫 🦊\n"], title=HOSTILE, text=text, results=results).html
    )
    assert page.title() == page.inner_text("h1") == page.inner_text("summary") == HOSTILE
    assert page.locator(".text").first.text_content() == f"<|endoftext|>{HOSTILE}"
    assert page.locator("s, img[src=x]").count() == 0
    page.select_option("#prompt", "1")
    expect(page.locator(".text").first).to_contain_text("猫[1/3]猫[2/3]猫[3/3]")
    assert "\ufffd" not in page.inner_text("body")


def test_dark_and_narrow(visit, report):
    page = visit(report.html, "#1.2,2.0")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.click("#theme")
    assert page.evaluate(background) != light
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator(".cells").first.bounding_box()["width"] > 200


def test_two_reports_in_one_notebook_do_not_collide(visit, report, model):
    other = hs.report(model, HOSTILE, layer=0)
    page = visit(f"<meta charset=utf-8>{report._repr_html_()}{other._repr_html_()}", frames=True)
    first, second = (page.frame_locator("iframe").nth(index) for index in (0, 1))
    second.locator("#grid a[href='#0.1']").click()
    first.locator("#grid a[href='#2.2']").click()
    page.keyboard.press("ArrowRight")
    shows(first, "2.3")
    shows(second, "0.1")
    assert "#" not in page.url
