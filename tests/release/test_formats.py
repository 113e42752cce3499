"""Files that earlier versions wrote. They are never regenerated: a new format gets new ones."""

import shutil
from pathlib import Path

import pytest
import torch
from pandas.testing import assert_frame_equal
from transformers import AutoModelForCausalLM

import headscope as hs

VERSION_1 = Path(__file__).parents[1] / "formats" / "1"
DATA = [[1, 5, 6, 7, 5, 6], [2, 3, 2, 3, 4], [9, 8, 7, 6]]


@pytest.fixture(scope="module")
def pruned():
    return hs.load(VERSION_1 / "pruned", device="cpu")


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_result_opens_and_its_model_still_gives_it(pruned, suffix):
    stored, fresh = hs.read(VERSION_1 / f"result.{suffix}"), hs.ablate(pruned, DATA)
    assert_frame_equal(stored.df, fresh.df[list(stored.df)], atol=1e-5)
    assert "3 heads were pruned" in repr(stored)
    if suffix != "csv":
        assert_frame_equal(stored.per_example, fresh.per_example, atol=1e-5)


def test_a_pruned_model_loads_here_and_with_its_own_code(pruned):
    assert pruned.heads == ["0.0", "0.2", "0.3", "1.2", "1.3"]
    theirs = AutoModelForCausalLM.from_pretrained(VERSION_1 / "pruned", trust_remote_code=True)
    with torch.no_grad():
        torch.testing.assert_close(
            theirs(torch.tensor(DATA[:1])).logits[0], pruned.run(DATA[0]).logits
        )


def test_a_resume_folder_is_read_and_finished(pruned, tmp_path):
    folder = shutil.copytree(VERSION_1 / "resume", tmp_path / "resume")
    assert hs.read(folder).df["examples"].tolist() == [2, 2, 2, 1, 1]
    before = {file: file.stat().st_ino for file in folder.glob("units/sweep-*")}
    result = hs.ablate(pruned, DATA, resume=folder)
    stored = hs.read(VERSION_1 / "result.json").df
    assert_frame_equal(result.df[list(stored)], stored, atol=1e-5)
    assert {file: file.stat().st_ino for file in before} == before
