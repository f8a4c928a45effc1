"""The API on run folders that are there, and on mistakes. tests/end_to_end/test_research.py trains with it."""

import sys

import pytest

import driver
from driver import Run, start
from driver.api.grid import Grid, read_over
from driver.api.preview import expected_seconds
from driver.settings.load import parse
from tandem.system.errors import InputError, RunError
from tests.commands import ROOT
from tests.made_up_runs import HOSTILE, make_agent_run, make_run

OLD = ROOT / "tests/end_to_end/begun_on_220d296/run"


def test_metrics_have_a_row_for_each_step_with_its_last_values(tmp_path):
    table = Run(make_run(tmp_path, 5).path).metrics()
    assert table.index.tolist() == list(range(6))
    assert (table["eval/accuracy"][0], table["attempt"].tolist()[1:]) == (0.25, [1, 1, 2, 2, 2])


def test_samples_have_their_json_decoded(tmp_path):
    run = Run(make_agent_run(tmp_path, 5).path)
    table = run.samples([2, 4])
    assert (table["step"].tolist(), "logprobs" in table, len(run.samples())) == ([2] * 6 + [4] * 6, False, 30)
    assert (table["metadata"][0], table["messages"][0][2]["content"]) == ({HOSTILE: 1}, HOSTILE)
    assert run.samples(2, tokens=True)["response_tokens"][0].tolist() == [7]
    for arguments, message in (
        ({"steps": 9}, "It has steps 1 to 5"),
        ({"evaluation": "aime"}, "has not been evaluated"),
    ):
        with pytest.raises(InputError, match=message):
            run.samples(**arguments)


def test_a_folder_of_the_released_version_opens(tmp_path):
    run = Run(OLD)
    assert (len(run.samples()), len(run.samples(evaluation="")), run.metrics().index[-1]) == (40, 2, 5)
    assert '"prompt_counts":{"":{"drawn":10' in run.report(output=tmp_path / "page.html").read_text()
    with pytest.raises(RunError, match="has failed at step 5"):
        run.follow()


def test_without_pandas_the_command_that_installs_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.delitem(sys.modules, "driver.api.tables", raising=False)
    monkeypatch.delattr(driver.api, "tables", raising=False)
    with pytest.raises(InputError, match=r"pip install 'tandem-rl\[notebook\]'"):
        Run(make_run(tmp_path, 5).path).metrics()


@pytest.mark.usefixtures("tandem")
def test_a_mistake_is_raised_before_anything_starts(qwen, tmp_path):
    with pytest.raises(InputError, match=r"Did you mean optimizer\.lr"):
        start({"model": qwen, "optimizer.lrr": 1})
    with pytest.raises(InputError, match="should take one argument"):
        start({"model": qwen, "reward.name": lambda response, label: 1})
    with pytest.raises(InputError, match="holds no Tandem run"):
        Run("nowhere").metrics()
    assert not (tmp_path / "home/heads").exists()


@pytest.mark.usefixtures("tandem")
def test_a_grid_has_a_folder_and_a_command_for_each_combination(tmp_path):
    over = read_over(["optimizer.lr=1e-6, 3e-6", "reward.name=a/grade.py:f,b/grade.py:f", 'rollout.stop=["a,b"]'])
    grid = Grid.of(["gsm8k", "--optimizer.lr", "1", "--run.tag=x"], over)
    configs = [parse(each).config for each in grid.runs.values()]
    assert [(each.optimizer.lr, each.reward.name[-12], each.rollout.stop) for each in configs] == [
        (lr, folder, ("a,b",)) for lr in (1e-6, 3e-6) for folder in "ab"
    ]
    assert [each.run.dir for each in configs] == [tmp_path / "runs/gsm8k-x-sweep" / name for name in grid.runs]
    assert next(iter(grid.runs)).startswith("lr-1e-6_reward.name-f-")
    assert {(each.run.on_failure, each.wandb.group) for each in configs} == {("free", "gsm8k-x-sweep")}
    assert not any(parse(each).notes for each in grid.runs.values())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Nothing varies"),
        (["--over", "run.seed"], "should look like KEY=A,B"),
        (["--over", "run.seed=0,0"], "each of them once"),
        (["--over", "run.seed=0", "--over", "run.seed=1"], "has run.seed twice"),
        (["--over", "optimizer.lrr=1,2"], "Did you mean optimizer.lr"),
        (["--over", "optimizer.lr=1e-5,0.00001"], "lr-1e-5 and lr-0.00001 have the same settings"),
        (["--over", "run.tag=a,b"], "can't vary"),
        (["--over", f"run.seed={list(range(300))}"], "the limit is 256"),
        (["--over", "run.seed=0,1", "--checkpoint.export", "out/{step}"], "can't share checkpoint.export"),
        (["--over", "rollout.samples=2,1"], "samples-1: grpo compares"),
    ],
)
def test_a_sweeps_mistakes_are_found_before_its_first_run(words, message, tandem, qwen, tmp_path):
    code, _, errors = tandem("sweep", "--model", qwen, *words)
    assert (code, message in errors, (tmp_path / "runs").exists()) == (2, True, False), errors


@pytest.mark.parametrize(("gpus", "at_once"), [(2, 3), (4, 2), (8, 1)])
def test_as_many_run_at_once_as_the_gpus_hold(gpus, at_once, tandem, qwen):
    cluster = ["--cluster.hardware=H100", f"--cluster.gpus_per_node={gpus}", "--rollout.engine=sglang"]
    code, _, errors = tandem("sweep", "--model", qwen, *cluster, "--over", "run.seed=0,1,2", "--dry-run")
    assert (code, f"{at_once} at a time" in errors) == (0, True), errors


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [10 + 4 + 1, 40 + 4 + 1]),
        (["--trainer.skip_zero_advantage=false"], [10 + 8 + 1, 40 + 8 + 1]),
        (["--algorithm.dynamic_sampling"], [10 + 8 + 1, 80 + 8 + 1]),
        (["--rollout.max_staleness=1"], [5 + 1, 40 + 1]),
    ],
)
def test_a_whole_steps_time_from_a_quarter_of_it_in_which_half_the_groups_have_signal(flags, expected):
    timed = {"generate_seconds": 10, "train_seconds": 2, "sync_seconds": 1}
    assert expected_seconds(parse(["--model=qwen", *flags]).config, timed, 4, 0.5)["step_seconds"] == expected
