"""What a table of effects says in words, and with its bars."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tiny import random_tokens

import headscope as hs
from headscope.engine.intervals import mean_interval
from headscope.results.verdict import verdict

TEXT = {"kind": "text", "tokens": 1024, "examples": 8, "text_tokens": 10**6}


def rows_from(samples):
    effect, low, high = mean_interval(samples, np.ones(samples.shape[1]))
    rows = pd.DataFrame(
        {"layer": 5, "head": range(len(samples)), "effect": effect, "low": low, "high": high}
    )
    return rows.sort_values("effect", key=abs, ascending=False)


def test_it_names_what_is_clear_and_the_data_that_it_asks_for_settles_the_rest():
    rng, means, spreads = (
        np.random.default_rng(0),
        np.array([[1, -0.6, 0.1, 0.3]]).T,
        np.array([[0.1, 0.1, 2, 1]]).T,
    )
    noise = stats.zscore(rng.normal(size=(4, 8)), 1, ddof=1)
    text = verdict(rows_from(means + spreads * noise), TEXT, "loss")
    assert text.startswith("The loss clearly rises for 5.0; it clearly falls for 5.1.")
    windows = int(re.search(r"--tokens (\d+)", text)[1]) // 128
    later = rows_from(means + spreads * stats.zscore(rng.normal(size=(4, windows)), 1, ddof=1))
    assert (later["high"] - later["low"]).max() == pytest.approx(0.5, rel=0.05)
    assert "of a longer --text" in verdict(
        rows_from(means + spreads * noise), TEXT | {"text_tokens": 2000}, "loss"
    )


def test_it_claims_nothing_that_is_not_there():
    noise = stats.zscore(np.random.default_rng(0).normal(size=(3, 8)), 1)
    assert verdict(rows_from(0.01 + noise), TEXT, "loss").startswith(
        "No effect on the loss is clear"
    )
    assert "One example" in verdict(rows_from(noise[:, :1]), TEXT, "loss")
    assert "smaller than 50." in verdict(
        rows_from(np.array([[100], [0], [0]]) + noise), TEXT, "loss"
    )


def test_kl_has_student_s_interval(model):
    result = hs.ablate(model, random_tokens([12] * 6), heads="1.1")
    each = result.per_example["kl"]
    expected = stats.t.interval(0.95, 5, each.mean(), stats.sem(each))
    assert result.df[["kl_low", "kl_high"]].iloc[0].tolist() == pytest.approx(list(expected))
    assert "kl = how far the predictions move" in repr(result)


def test_bars_point_the_way_of_their_sign(model):
    result = hs.ablate(model, random_tokens([12] * 6))
    lines = [line for line in repr(result).splitlines() if "│" in line]
    assert len({line.index("│") for line in lines}) == 1
    sides = {
        (line.split()[1][0], "█" in line.split("│")[0], "█" in line.split("│")[1]) for line in lines
    }
    assert sides - {("+", False, False), ("-", False, False)} == {
        ("+", False, True),
        ("-", True, False),
    }
