import json

import pytest
from scipy.stats import spearmanr
from tiny import PROMPTS, random_gpt2

import headscope as hs


def test_results_are_lined_up_by_head_and_named_by_what_differs(model, tmp_path):
    mean, zero = hs.ablate(model, PROMPTS), hs.ablate(model, PROMPTS, method="zero")
    both = hs.compare([mean, zero.save(tmp_path / "zero.csv")])
    assert list(both.df) == ["layer", "head", "method mean", "method zero", "spread"]
    assert both.df["method zero"].tolist() == zero.df["effect"].tolist()
    assert both.df["spread"].tolist() == (mean.df["effect"] - zero.df["effect"]).abs().tolist()
    correlation = spearmanr(mean.df["effect"], zero.df["effect"]).statistic
    assert both.tables["agreement"]["rank_correlation"][1] == pytest.approx(correlation)
    assert repr(hs.read(both.save(tmp_path / "both.parquet"))) == repr(both)
    assert [label.get_text() for label in both.plot().get_xticklabels()] == both.names


def test_heads_that_one_result_lacks_are_null(model):
    results = {"=a": hs.detect(model, n=2, layer="1-2"), "$b$": hs.detect(model, n=2, layer="0-1")}
    both = hs.compare(results, by="entropy").df
    assert both["layer"].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert both["spread"].notna().tolist() == [False] * 4 + [True] * 4 + [False] * 4


def test_training_checkpoints_are_named_by_revision(tmp_path, tokenizer, monkeypatch, cli):
    for seed, step in enumerate(["step1", "step2"]):
        random_gpt2(seed).save_pretrained(tmp_path / f"commit{step}")
        tokenizer.save_pretrained(tmp_path / f"commit{step}")
    monkeypatch.setattr(
        "headscope.weights.hub.download", lambda _, r, accept: tmp_path / f"commit{r}"
    )
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for step, file in zip(["step1", "step2"], files, strict=True):
        assert cli("detect", "some/model", "--revision", step, "--n", 2, "--out", file)[0] == 0
    row = json.loads(cli("compare", *files, "--json", "--plot", tmp_path / "a.png")[1])["rows"][0]
    assert row["step1"] != row["step2"]


@pytest.mark.filterwarnings("ignore:only .* too few")
def test_pruning_curves_say_which_refits_are_full(model):
    both = hs.compare([hs.prune(model, PROMPTS, remove=n, step=2, controls=0) for n in (2, 4)])
    assert "except at remove 2: [2]; remove 4: [4]" in repr(both)
    ax = both.plot()
    assert len(ax.lines) == 2
    assert "refits are quick ones" in ax.get_title("left")


def test_named_and_counted_positions_are_not_lined_up(model):
    named, counted = (
        hs.patch(model, task=t, n=1, heads="2.0", by_position=True) for t in ("ioi", "induction")
    )
    with pytest.raises(hs.HeadscopeError, match="of one kind"):
        hs.compare([named, counted], by="share")


def test_unlike_results_are_refused(model):
    effects = hs.ablate(model, PROMPTS)
    for other, message in [
        (hs.detect(model, n=2), "no column 'effect'"),
        (hs.patch(model, n=2, by_position=True), "of one kind"),
        (effects.df, "not a result"),
    ]:
        with pytest.raises(hs.HeadscopeError, match=message):
            hs.compare([effects, other])
    with pytest.warns(hs.HeadscopeWarning, match="different metrics"):
        hs.compare([effects, hs.ablate(model, PROMPTS, metric="kl")])
