"""What a report holds. test_page.py opens it in a browser."""

import json
import re

import numpy as np
import oracle
import pytest
import torch
from tiny import FAMILIES, PROMPTS, ids_of, random_gpt2, random_model, random_tokens

import headscope as hs
from headscope.data.text import SAMPLE, text_windows
from headscope.page import patterns


def page_data(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report.html, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("few", "room", "code"), [(10**6, 0, (65535, 0.5)), (0, 10**9, (255, 0.5)), (0, 0, (255, 1.0))]
)
def test_the_stated_error_is_the_real_one(model, theirs, monkeypatch, few, room, code):
    monkeypatch.setattr(patterns, "_FEW_WEIGHTS", few)
    monkeypatch.setattr(patterns, "_SMALL_BYTES", room)
    prompts = random_tokens([100, 3])
    report = hs.report(model, prompts)
    errors = []
    for index, tokens in enumerate(prompts):
        with torch.no_grad():
            real = theirs(torch.tensor([tokens]), output_attentions=True).attentions
        for head in model.heads:
            errors.append(
                np.abs(report.pattern(head, index) - real[head.layer][0, head.head].numpy()).max(
                    axis=None
                )
            )
    assert tuple(page_data(report)["code"].values()) == code
    stated = float(re.search(r"largest error is ([^,]+),", report.html)[1])
    assert max(errors) - 2e-6 <= stated <= 1.2 * max(errors)
    assert stated < 0.005


def test_its_numbers_are_those_of_the_other_commands(model):
    report = hs.report(model, PROMPTS, exact=True)
    data, found, effects = page_data(report), hs.detect(model).df, hs.ablate(model, PROMPTS).df
    values = {
        measure["name"]: np.array([*measure["values"].values()]) for measure in data["measures"]
    }
    assert values["induction"] == pytest.approx(
        found[["induction", "induction_low", "induction_high"]].to_numpy()
    )
    assert values["effect on loss (exact)"] == pytest.approx(
        effects[["effect", "low", "high"]].to_numpy()
    )
    head = data["heads"][9]
    best = hs.circuits(model, into="2.1:k")
    assert [name for name, _ in head["feeders"]["k"]] == best.top(3)
    source, promoted, suppressed = head["moves"][0]
    ov, token = model.head("2.1").ov, source.replace("␣", " ").replace("↵", "\n")
    assert promoted == ov.promotes(token, 6)["token"].tolist()
    assert suppressed == ov.suppresses(token, 6)["token"].tolist()
    assert "estimated" not in repr(report)
    assert "estimated" in repr(hs.report(model, PROMPTS))


def test_passages_are_where_the_write_is_largest(model, theirs):
    report = hs.report(model, "a b", text=SAMPLE, tokens=256, context=32, heads="1.2")
    windows = text_windows(SAMPLE, model.tokenizer, tokens=256, context=32).prompts
    W_O = theirs.transformer.h[1].attn.c_proj.weight[16:24].detach()
    norms = torch.stack(
        [(oracle.outputs(theirs, list(w))[1, 1:, 2] @ W_O).norm(dim=1) for w in windows]
    )
    shown = page_data(report)["heads"][0]["passages"]
    assert [passage[0] for passage in shown] == pytest.approx(
        norms.amax(1).topk(3).values.tolist(), abs=1e-3
    )
    window, place = divmod(int(norms.argmax()), 31)
    assert shown[0][2] == model.tokenizer.label(windows[window][place + 1])


@pytest.mark.filterwarnings("ignore:only .* too few")
@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_pruned(kind, tokenizer):
    model = hs.load(random_model(kind), tokenizer=tokenizer, device="cpu")
    small = hs.prune(model, PROMPTS, layer=0, remove="100%", controls=0, step=9).model
    report = hs.report(small, PROMPTS[1], text=SAMPLE, tokens=128)
    expected = small.run(ids_of(tokenizer, PROMPTS[1])).pattern("2.1").numpy()
    assert report.pattern("2.1").to_numpy() == pytest.approx(expected, abs=1e-4)
    assert "refitted" in report.html


def test_too_much_is_refused_with_what_would_fit(model, monkeypatch):
    monkeypatch.setattr(patterns, "MOST_WEIGHTS", 20_000)
    with pytest.raises(hs.HeadscopeError, match="up to 3 heads with --layer or --heads"):
        hs.report(model, random_tokens([100]))


def test_results_that_do_not_belong_are_refused(model):
    other = hs.ablate(hs.load(random_gpt2(n_layer=2)), random_tokens([5]))
    for result, message in [
        (other, "not those of"),
        (hs.detect(model, n=2), "ablate, patch or prune"),
    ]:
        with pytest.raises(hs.HeadscopeError, match=message):
            hs.report(model, results=result)


@pytest.mark.filterwarnings("error:Glyph")
def test_figures(model):
    report = hs.report(model, "naïve 猫 $x$")
    ax = report.plot("1.2")
    drawn = np.tril(ax.collections[0].get_array().filled(0))
    assert drawn == pytest.approx(model.run("naïve 猫 $x$").pattern("1.2").numpy(), abs=1e-4)
    assert "U+732B[1/3]" in [label.get_text() for label in ax.get_yticklabels()]
    ax.figure.canvas.draw()
    assert [own.get_title("left") for own in report.plot(layer=2).figure.axes[:4]] == model.select(
        2
    )


def test_the_command(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("report.html", "report-2.html"):
        code, out, _ = cli("report", folder, "--task", "ioi", "--n", 6, "--layer", 1)
        assert code == 0
        assert f"open {name}" in out
        assert "shows the first 4" in (tmp_path / name).read_text("utf-8")
    assert cli("report", folder, "--heads", "1.1", "--plot", "a.pdf")[0] == 0
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert ".html" in cli("report", "./no-model", "--out", "a.csv")[2]
