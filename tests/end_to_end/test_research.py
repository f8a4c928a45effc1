"""The second experiment and the later ones: a notebook, a sweep, a branch, a preview, and trackers."""

import json
import os
import re
import signal

import pytest

from tandem.run.folder import RunFolder
from tandem.run.journal import read_batch
from tandem.run.status import status_of
from tests.commands import ROOT, finish, flags, record_of, steps_of, succeeded, wait_for
from tests.end_to_end.conftest import make_task
from tests.end_to_end.drill import FINAL
from tests.end_to_end.test_installed import ALONE, venv_without_tandem, wheel  # noqa: F401 (a fixture)
from tests.trackers import in_mlflow, in_tensorboard

EXECUTE = """
import json, sys
import nbclient, nbformat

notebook = nbformat.read(sys.argv[1], 4)
notebook.cells[1].source += f"\\nMODEL, STEPS = {sys.argv[2]!r}, 3"
notebook.cells.append(nbformat.v4.new_code_cell("import tandem; print(tandem.__file__)"))
nbclient.execute(notebook, timeout=400)
print(json.dumps([output for cell in notebook.cells for output in cell.get("outputs", [])]))
"""
SCRIPT = """
import datasets, json, sys, time
from driver import Run, start

async def agent(talk):
    await talk.generate(3)
    talk.add("user", "Again.")
    await talk.generate(3)

rows = datasets.Dataset.from_list([{"prompt": str(n), "label": n} for n in range(8)])
settings = {"model": sys.argv[1], "data.train": rows, "rollout.agent": agent, "run": {"dir": sys.argv[2], "steps": 500}}
settings |= {"rollout.prompts": 2, "rollout.max_tokens": 64}
settings["reward.name"] = lambda sample: sample.response_tokens[-1] % 2
start(settings)
run = start(settings)
while run.status().step < 2:
    time.sleep(0.2)
stopped = run.stop(keep=True)
ended = Run(sys.argv[2]).resume({"run.steps": stopped.step + 1}).follow()
print(json.dumps([stopped.state, ended.state, ended.step - stopped.step, len(run.samples(1)["messages"][0])]))
"""


@pytest.mark.services
def test_the_example_notebook_trains_and_plots_from_the_wheel(wheel, user, qwen):  # noqa: F811
    python = venv_without_tandem(user.folder / "venv")
    user.env = {name: value for name, value in user.env.items() if name != "PYTHONPATH"}
    succeeded(user.run(python, "-m", "pip", "install", "--ignore-installed", *ALONE, wheel))
    jupyter = {"JUPYTER_PATH": user.folder, "JUPYTER_DATA_DIR": user.folder, "IPYTHONDIR": user.folder / "ipython"}
    done = succeeded(user.run(python, "-c", EXECUTE, ROOT / "examples/notebook.ipynb", qwen, **jupyter))
    outputs, folder = json.loads(done.stdout), user.folder / "runs/second"
    assert outputs[-1]["text"].startswith(str(user.folder / "venv"))
    assert "step 3/3" in "".join(each.get("text", "") for each in outputs)
    assert sum("image/png" in each.get("data", {}) for each in outputs) == 1
    samples = read_batch(folder / "rollouts", 3)
    assert [each.parts["is_number"] for each in samples] == [each.response.strip().isdigit() for each in samples]
    assert not any("\x1b" in each.get("text", "") for each in outputs)
    assert (folder / FINAL).exists()


@pytest.mark.slow
def test_a_script_starts_stops_and_resumes_an_agent_that_it_defines(regular, qwen, first_runs, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    output = succeeded(regular.run("python", script, qwen, tmp_path / "run")).stdout
    assert output.count("is going already") == 1
    assert json.loads(output.splitlines()[-1]) == ["stopped", "finished", 1, 4]
    assert "The agent's own limit on a turn's tokens" in (tmp_path / "run/logs/job.log").read_text()


@pytest.mark.services
def test_a_sweep_that_is_killed_half_way_ends_in_four_runs_and_one_report(regular, qwen, unbroken):
    settings = make_task(regular.folder, qwen, "sweep") | {"data.eval": "null"}
    command = ["tandem", "sweep", *flags(settings), "--over", "optimizer.lr=0.001,0.01", "--over", "run.seed=0,1"]
    folders = [settings["run.dir"] / f"lr-{lr}_seed-{seed}" for lr in (0.001, 0.01) for seed in (0, 1)]
    sweep = regular.start(*command)
    wait_for(lambda: record_of(folders[1]).get("state") == "finished" or sweep.poll() is not None, 600)
    (hold := settings["run.dir"].parent / "hold-6").touch()
    wait_for(lambda: hold.with_name("reached-6").exists() or sweep.poll() is not None, 300)
    sweep.kill()
    os.kill(status_of(RunFolder(folders[2])).job_pid, signal.SIGKILL)
    hold.unlink()
    finish(sweep)

    said = succeeded(regular.run(*command)).stderr
    assert [(record_of(each)["state"], record_of(each)["attempt"]) for each in folders] == [
        ("finished", n) for n in (1, 1, 2, 1)
    ]
    weights = [(each / FINAL).read_bytes() for each in folders]
    assert (len(set(weights)), weights[0] == (unbroken / FINAL).read_bytes()) == (4, True)
    one, two = (steps_of(each)[-1]["reward"] for each in folders[2:])
    spread = f"{(one + two) / 2:.3f} ± {abs(one - two) / 2**0.5:.3f}"
    assert re.search(rf"optimizer.lr 0.01 +2 of 2 +{spread}", said), said
    assert json.dumps(spread) in (settings["run.dir"] / "report.html").read_text()


@pytest.mark.services
def test_a_killed_branch_ends_with_its_parents_bits_and_the_trackers_have_each_step_once(drill, unbroken):
    uri = f"sqlite:///{drill.task}/mlflow.db"
    drill.settings |= {"checkpoint.load": unbroken / "checkpoints/iter_0000004", "tensorboard": True, "mlflow": uri}
    drill.settings["checkpoint.in_memory"] = False
    drill.arm("optimizer-6")
    drill.start()
    with drill.at("optimizer-6"):
        drill.send("job")
        assert "The branch goes on after step 4" in drill.ends(1)
    drill.run()
    assert drill.same_bits_as(unbroken)
    assert ([line["step"] for line in steps_of(drill.dir)], list(drill.journal("row"))) == ([5, 5, 6], [5, 6])
    for key in ("reward", "entropy", "lr"):
        expected = [(line["step"], pytest.approx(line[key])) for line in steps_of(unbroken)[4:]]
        assert (in_tensorboard(drill.dir, key), in_mlflow(uri, key)[1]) == (expected, expected)
    for found in (in_tensorboard(drill.dir, "eval/reward"), in_mlflow(uri, "eval/reward")[1]):
        assert [step for step, _ in found] == [4, 6]


@pytest.mark.services
def test_a_preview_shows_the_first_batch_of_the_real_run_and_saves_no_model(regular, qwen, unbroken):
    settings = make_task(regular.folder, qwen, "preview")
    shown = succeeded(regular.tandem("preview", *flags(settings))).stdout
    [folder] = regular.folder.glob("preview/run-preview/*")
    first, batches = read_batch(unbroken / "rollouts", 1), [read_batch(folder / "rollouts", step) for step in (1, 2)]
    assert [each.response for each in batches[0]] == [each.response for each in first]
    rewards = [each.reward for batch in batches for each in batch]
    signal = sum(len(set(rewards[at : at + 4])) > 1 for at in range(0, 16, 4)) / 4
    assert f"Row {first[0].row}, with the label {first[0].label}:" in shown
    assert all(
        text in shown for text in (f"mean {sum(rewards) / 16:.3g}", f"{signal:.0%} of the groups", "for 6 steps")
    )
    assert [path.exists() for path in (settings["run.dir"], folder / "hf")] + list(
        folder.glob("checkpoints/iter_*")
    ) == [False] * 2
