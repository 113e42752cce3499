"""Programs and files from commit 0fe8d3e keep working. What it wrote is never written again."""

import json
import shutil

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from released import CALLS, STOPPED_AFTER, VERSION_1, flags, python_interface

import headscope as hs

THEN = json.loads((VERSION_1 / "interface.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:only .* too few")


@pytest.fixture(scope="module")
def tiny():
    return hs.load(VERSION_1 / "tiny", device="cpu")


def test_names_and_arguments():
    now = python_interface()
    for name, released in THEN["python"].items():
        by_place = [p for p in released if p[1] == "POSITIONAL_OR_KEYWORD"]
        added = [p for p in now[name] if p not in released]
        # A required argument may gain a default.
        assert [p[:2] for p in now[name][: len(by_place)]] == [p[:2] for p in by_place], name
        assert all(p in now[name] for p in released if p[2] is not None), name
        assert all(default or kind == "VAR_KEYWORD" for _, kind, default in added), name


def test_flags():
    now = flags()
    for command, released in THEN["flags"].items():
        assert released.items() <= now[command].items(), command


@pytest.mark.parametrize("command", THEN["options"])
def test_shared_options(command):
    # None stands for the default, so the call gets as far as the model.
    options = dict.fromkeys(THEN["options"][command])
    with pytest.raises(hs.HeadscopeError, match="no folder"):
        getattr(hs, command)("./no-model", **options)


def assert_holds(now, then):
    """Every released column, in its order. The sums of the tiny model's answers reach 50."""
    assert [name for name in now if name in then] == list(then)
    assert_frame_equal(now[list(then)], then, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "report"])
def test_a_command_gives_the_values_that_it_stored(tiny, name):
    then, now = hs.read(VERSION_1 / "commands" / f"{name}.json"), CALLS[name](tiny)
    assert repr(then).splitlines()[0] == repr(now).splitlines()[0]
    assert now.baseline == pytest.approx(then.baseline, abs=1e-5)
    assert_holds(now.df[: len(then.df)] if name == "check" else now.df, then.df)  # it checks more
    for table, rows in then.tables.items():
        count = 4 if table == "gains" else len(rows)  # the rest of `gains` are timings
        assert_holds(now.tables[table][:count], rows[:count])
    assert then.run.keys() <= now.run.keys()
    assert then.run["options"].items() <= now.run["options"].items()


def test_a_report_gives_its_rows(tiny):
    rows = json.loads((VERSION_1 / "commands" / "report.json").read_text())["rows"]
    assert_holds(CALLS["report"](tiny).df, pd.DataFrame(rows))


@pytest.mark.parametrize("name", STOPPED_AFTER)
def test_an_unfinished_folder_is_finished_by_the_same_command(tiny, name, tmp_path):
    folder = shutil.copytree(VERSION_1 / "unfinished" / name, tmp_path / "run")
    assert "PARTIAL" in repr(hs.read(folder))
    units = [f for f in folder.glob("units/*.safetensors") if f.stem not in ("form", "result")]
    before = {file: file.stat().st_ino for file in units}
    result = CALLS[name](tiny, batch_size=2, resume=folder)
    assert_holds(result.df, hs.read(VERSION_1 / "commands" / f"{name}.json").df)
    assert len(before) == STOPPED_AFTER[name]
    assert {file: file.stat().st_ino for file in units} == before
    assert not list(folder.glob("units/choose-*"))[2:]  # no step was chosen under a second name
