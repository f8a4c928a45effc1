"""Functions and rows that a script or a notebook gives as settings."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest

from driver.api.inputs import config_of, flags_of
from tandem.agents.calculator import solve
from tandem.config.task import DataConfig
from tandem.data.rows import Rows
from tandem.system.errors import InputError
from tests.commands import shell_env

SCRIPT = """
import collections, dataclasses, enum, functools, re, sys
from pathlib import Path
import numpy as np
from driver.api.functions import name_for

WORDS, NUMBER, TABLE = {"red", "green", "blue", "grey"}, re.compile(r"\\d+"), np.arange(3)

@dataclasses.dataclass
class Weights:
    colour: float = 2

    @functools.cached_property
    def own(self):
        return self.colour

    def of(self, text):
        return self.own * (text in WORDS)

Pair = collections.namedtuple("Pair", "a b")

class Kind(enum.Enum):
    GOOD = 1

@functools.cache
def depth(n):
    return n and 1 + depth(n - 1)

def scaled(factor):
    def reward(sample):
        if sample in {"a", "b", "c"}:
            raise KeyError(sample)
        three = TABLE[Pair(1, 2).b] + Kind.GOOD.value
        return factor * Weights().of(sample) + depth(3) + len(NUMBER.findall(sample)) + three
    return reward

print(name_for("reward.name", scaled(10), Path(sys.argv[1])))
"""
LOAD = """
import sys, traceback
from pathlib import Path
from tandem.plugins import UserCode, load_plugin

reward = load_plugin("reward", sys.argv[1], UserCode(Path.cwd()), "sample").function
print(reward("red"))
try:
    reward("a")
except KeyError:
    print(traceback.format_exc())
"""
ROWS = [{"prompt": "ünï", "label": 1, "tags": ["a"]}, {"prompt": "two", "label": 2, "tags": ["b", "c"]}]


def saved(script, folder, seed=0):
    (file := folder / f"script{seed}.py").write_text("\n" * seed + script)
    command, env = [sys.executable, file, folder / "inputs"], shell_env(PYTHONHASHSEED=seed)
    name = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    file.unlink()
    return name


def test_a_function_runs_elsewhere_with_all_that_it_uses_and_shows_its_lines(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", LOAD, saved(SCRIPT, tmp_path)], text=True)
    assert output.startswith("26\n")
    assert "raise KeyError(sample)" in output


def test_the_same_code_has_the_same_name_in_any_process_and_each_edit_gives_another(tmp_path):
    [name] = {saved(SCRIPT, tmp_path, seed) for seed in (1, 2, 3)}
    edits = {"scaled(10)": "scaled(11)", '"grey"': '"gray"', "= 2": "= 3", "own * ": "own + ", "1 + d": "2 + d"}
    edits |= {"arange(3)": "arange(4)", "GOOD = 1": "GOOD = 2"}
    assert len({name, *(saved(SCRIPT.replace(*each), tmp_path) for each in edits.items())}) == 1 + len(edits)


def test_a_function_of_a_module_keeps_its_name_and_any_plug_in_may_be_one(tmp_path):
    source = {"data": ROWS, "reward": lambda sample: 1, "weight": 2}
    settings = {"model": "qwen", "rollout": {"agent": solve}, "data.sources": {"a.b": source}}
    config = config_of(flags_of(settings | {"reward.add": {lambda sample: 2: 0.5}, "run.seed": np.int64(3)}, tmp_path))
    assert (config.rollout.agent, config.run.seed) == ("tandem.agents.calculator:solve", 3)
    task, [(added, weight)] = config.sources["a.b"], config.reward.add.items()
    assert (task.weight, weight, task.reward != added) == (2, 0.5, True)
    assert {Path(each.partition(":")[0]) for each in (task.data, task.reward, added)} == set(tmp_path.iterdir())


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list, pandas.DataFrame])
def test_rows_read_back_as_they_were_given(form, tmp_path):
    file = config_of(flags_of({"model": "qwen", "data": {"train": form(ROWS)}}, tmp_path)).data.train
    rows = Rows(file, [Path(file)], DataConfig())
    assert [{"prompt": row.prompt, "label": row.label, **row.metadata} for row in rows] == ROWS


def test_a_view_of_a_dataset_gives_only_its_rows(tmp_path):
    [flag] = flags_of({"data.train": datasets.Dataset.from_list(ROWS).select([1])}, tmp_path)
    assert pandas.read_parquet(flag.partition("=")[2])["label"].tolist() == [2]


def test_mistakes_are_named_and_no_key_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "made-up-key-1234")
    key, lock = os.environ["JUDGE_API_KEY"], threading.Lock()
    cases = {
        "holds the value of JUDGE_API_KEY": {"reward.name": lambda sample: key},
        "can't be sent to another process": {"reward.name": lambda sample: lock},
        r"Row 1 of data.train can't be written as JSON: it holds a lock": {"data.train": [{}, {"prompt": lock}]},
        r"several splits.*data\['train'\]": {
            "data.train": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))
        },
        "is a dict, as a slice of a Dataset is": {"data.train": datasets.Dataset.from_list(ROWS)[:1]},
        "should be a dict": "gsm8k",
    }
    for message, settings in cases.items():
        with pytest.raises(InputError, match=message):
            flags_of(settings, tmp_path)
    assert list(tmp_path.iterdir()) == []
