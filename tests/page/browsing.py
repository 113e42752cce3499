"""What the tests of the page do and look for."""

import torch
from playwright.sync_api import expect

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def real_pattern(theirs, tokens, layer, head):
    with torch.no_grad():
        return theirs(torch.tensor([tokens]), output_attentions=True).attentions[layer][0, head]


def drawn(page):
    page.wait_for_selector("body[data-drawn]")
    return page


def middle_of(page, query, key, size):
    box = page.locator(".cells").first.bounding_box()
    return [box[a] + (i + 0.5) * box["width"] / size for a, i in (("x", key), ("y", query))]


def weights(page):
    return [float(text) for text in page.locator(".panel:visible .weight").all_inner_texts()]


def point_at(page, query, key, size):
    page.mouse.move(*middle_of(page, query, key, size))
    return weights(page)


def shows(page, *heads):
    expect(page.locator(".panel:visible h2")).to_have_text([f"Head {head}" for head in heads])


def tokens_of(page, panel=0):
    return page.locator(".text").nth(panel).get_by_role("option")


def address(page):
    return "#" + page.url.partition("#")[2]
