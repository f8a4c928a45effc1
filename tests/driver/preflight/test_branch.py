"""Where a branch starts, and which folder a saved file with a new tag leads to."""

import json
import shutil
import sys

import pytest

from driver.preflight import software
from driver.preflight.branch import start_of
from driver.settings.load import parse
from tandem.run.checkpoints import Position
from tandem.system.errors import InputError
from tests.commands import ROOT

OLD = ROOT / "tests/end_to_end/begun_on_220d296/run"
LEARNING = json.loads((OLD / "run.json").read_text())["learning"]


def start(folder, *flags, load=OLD, **learning):
    config = parse(["--model=qwen", f"--run.dir={folder}", f"--checkpoint.load={load}", *flags]).config
    return start_of(config, LEARNING | learning)


def test_a_branch_goes_on_only_where_that_means_something(tmp_path):
    other, there = {"data.train": "other rows"}, Position(3, {"": 6})
    copy = shutil.copytree(OLD / "checkpoints/iter_0000003", tmp_path / "copy")
    assert (
        start(tmp_path).position == start(tmp_path, "--checkpoint.load_position", load=copy, **other).position == there
    )
    assert start(tmp_path, "--checkpoint.load_position=false").position == Position()
    afresh = [
        start(tmp_path, **other),
        start(tmp_path, "--checkpoint.load_optimizer=false"),
        start(tmp_path, load=copy),
    ]
    for found, reason in zip(afresh, ("other data", "the optimizer does", "its data is unknown"), strict=True):
        assert (found.position, reason in found.notes[0]) == (Position(), True)
    with pytest.raises(InputError, match=r"goes on after step 3 of checkpoint\.load, and run\.steps is 3"):
        start(tmp_path, "--run.steps=3")


def test_a_branch_that_began_at_0_and_has_no_checkpoint_yet_stays_there(tmp_path):
    folder = shutil.copytree(OLD, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert start(folder).position == Position()


def test_a_saved_dry_run_gives_each_tag_its_own_folder(tandem, qwen, tmp_path):
    (tmp_path / "saved.yaml").write_text(tandem("run", "lookup", "--model", qwen, "--run.tag=a", "--dry-run")[1])
    cases = {
        (): "lookup-a",
        ("--run.tag=a",): "lookup-a",
        ("--run.tag", "b"): "lookup-b",
        ("--run.tag=null",): "lookup",
    }
    cases["--run.tag=b", "--run.dir=runs/own"] = "own"
    for flags, name in cases.items():
        assert parse(["saved.yaml", *flags]).config.run.dir == tmp_path / "runs" / name


@pytest.mark.parametrize("extra", ["tensorboard", "mlflow"])
def test_a_tracker_that_is_missing_gets_the_command_that_installs_it(extra, tandem, qwen, monkeypatch):
    assert software.missing_trackers(parse(["--model=qwen", f"--{extra}"]).config) == []
    monkeypatch.setitem(sys.modules, extra, None)
    code, _, errors = tandem("run", "--model", qwen, f"--{extra}")
    assert (code, f"pip install 'tandem-rl[{extra}]'" in errors) == (2, True)


def test_a_trackers_flag_leaves_a_recipe_alone_and_a_uri_needs_its_scheme():
    config = parse(["--tensorboard", "gsm8k"]).config
    assert (config.tensorboard.enabled, config.run.dir.name) == (True, "gsm8k")
    with pytest.raises(InputError, match="should look like http://HOST:5000"):
        parse(["gsm8k", "--mlflow", "localhost:5000"])
