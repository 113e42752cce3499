"""Named positions in `attribute` and `detect`, against transformers."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from tiny import ids_of

import headscope as hs

ROWS = pd.DataFrame(
    [("a of the in a", "of the", "in", "of"), ("a and to the to of in", "and", "to", "the")],
    columns=["prompt", "answer", "wrong", "at_X"],
)
SLOTS = 2, 4  # of X


@pytest.fixture(scope="module")
def runs(theirs, tokenizer):
    with torch.no_grad():
        prompts = (torch.tensor([ids_of(tokenizer, prompt)]) for prompt in ROWS["prompt"])
        return [theirs(tokens, output_attentions=True) for tokens in prompts]


def test_attribute_splits_the_logit_at_a_position(model, tokenizer, runs):
    def mean_logit(words):
        ids = (ids_of(tokenizer, f" {word}")[1] for word in words)
        return np.mean([r.logits[0, x, i] for r, x, i in zip(runs, SLOTS, ids, strict=True)])

    result = hs.attribute(model, ROWS, position="X")
    expected = mean_logit(ROWS["answer"]) - mean_logit(ROWS["wrong"])
    assert [result.baseline, result.df["effect"].sum()] == pytest.approx([expected] * 2, abs=1e-4)
    assert "at position X" in repr(result)
    plain = hs.attribute(model, ROWS[["prompt", "at_X"]], position="X")
    assert plain.df["effect"].sum() == pytest.approx(mean_logit(["the", "to"]), abs=1e-4)


def test_detect_scores_attention_between_positions(model, runs):
    patterns = {"pairs": [("END", "X")], "function": lambda tokens, at: [(at["END"], at["X"])]}
    result = hs.detect(model, ROWS, heads="1.2", attends="END:X,X+1:-5", patterns=patterns)
    first, second = (run.attentions[1][0, 2].numpy() for run in runs)
    row = result.df.iloc[0]
    expected = (first[-1, 2] + second[-1, 4]) / 2
    assert [*row[["END_to_X", *patterns]]] == pytest.approx([expected] * 3, abs=1e-5)
    assert row["X_plus_1_to_minus_5"] == pytest.approx((first[3, 1] + second[5, 3]) / 2, abs=1e-5)
    assert "END to X" in result.plot().get_title(loc="left")


def test_detect_counts_the_queries_at_a_position(cli, folder, runs, tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv")
    options = "--prompts", tmp_path / "rows.csv", "--heads", "1.2", "--attends", "X:1", "--json"
    result = json.loads(cli("detect", folder, "--position", "X", *options)[1])
    seen = [r.attentions[1][0, 2, x, : x + 1].numpy() for r, x in zip(runs, SLOTS, strict=True)]
    expected = {
        "X_to_1": np.mean([p[1] for p in seen]),
        "previous_token": np.mean([p[-2] for p in seen]),
        "entropy": np.mean([scipy.stats.entropy(p) for p in seen]),
    }
    assert {name: result["rows"][0][name] for name in expected} == pytest.approx(expected, abs=1e-5)
    chance = {row["score"]: row["chance"] for row in result["chance"]}
    assert [chance["entropy"], chance["distance"]] == pytest.approx([np.log(15) / 2, 1.5])


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (hs.attribute, {"position": 7}, "row 0 .* predicts nothing at position 7"),
        (hs.attribute, {"position": "Y"}, "no position named Y"),
        (hs.detect, {"position": 30}, "out of range"),
        (hs.detect, {"attends": "END:Y"}, "no position named Y"),
        (hs.detect, {"attends": "X:END"}, "key after its query in row [01]"),
        (hs.detect, {"attends": "END"}, "write FROM:TO"),
    ],
)
def test_bad_positions(model, command, options, message):
    with pytest.raises(hs.HeadscopeError, match=message):
        command(model, ROWS, **options)
