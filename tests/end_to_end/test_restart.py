import os
import signal

import pyarrow.parquet as pq

from tests.commands import alive, finish, flags, record_of, steps_of, succeeded, wait_for
from tests.end_to_end.conftest import make_task


def test_after_a_killed_trainer_the_same_command_ends_with_the_bits_of_an_unbroken_run(first_runs, regular, qwen):
    settings = make_task(regular.folder, qwen, "killed")
    task, run = regular.folder / "killed", settings["run.dir"]
    (task / "hold-6").touch()  # Checkpoint at 2, journal to 3, and batch 4 in flight.
    driver = regular.start("tandem", "run", *flags(settings))
    wait_for(lambda: (task / "reached-6").exists() or driver.poll() is not None)
    before = record_of(run)

    second = regular.tandem("run", *flags(settings))
    assert (second.returncode, "Another job is training" in second.stderr) == (2, True)

    os.kill(before["trainer_pids"][0], signal.SIGKILL)
    (task / "hold-6").unlink()
    failed = finish(driver)
    assert failed.returncode == 1
    assert "A process died while training step 4" in failed.stderr
    assert "The servers stay up" in failed.stderr

    assert "with 2 steps to retrain" in succeeded(regular.tandem("run", *flags(settings))).stderr
    assert record_of(run)["servers"] == before["servers"]
    assert [line["step"] for line in steps_of(run)] == [1, 2, 3, 3, 4, 5, 6]
    versions = pq.read_table(run / "rollouts")["weight_version"].unique().to_pylist()
    assert versions == ["1.0", "1.1", "1.2", "1.3", "2.4", "2.5"]
    final = "hf/model.safetensors"
    assert (run / final).read_bytes() == (first_runs.one_rank.dir / final).read_bytes()


def test_a_reward_that_always_fails_is_shown_with_the_users_line_and_idle_servers_go(first_runs, regular, qwen):
    settings = make_task(regular.folder, qwen, "failing") | {"run.idle_minutes": 0.01}
    settings |= {"reward.name": settings["reward.name"].replace(":even", ":broken")}
    settings |= {"checkpoint.load": first_runs.one_rank.dir}
    failed = regular.tandem("run", *flags(settings))
    assert failed.returncode == 1
    assert failed.stderr.count('return {}["no such key"]') == 1
    assert "one/run/checkpoints/iter_0000006" in (settings["run.dir"] / "logs/trainer-0.log").read_text()
    record = record_of(settings["run.dir"])
    assert record["state"] == "failed"
    wait_for(lambda: not alive(record["servers"][0]["pid"]) and not alive(record["session_pid"]), 60)


def test_a_stopped_job_is_not_a_success(first_runs, regular, qwen):
    settings = make_task(regular.folder, qwen, "stopped") | {"run.on_failure": "free"}
    driver = regular.start("tandem", "run", *flags(settings))
    job = next(line for line in driver.stderr if line.startswith("Submitted job")).split()[2]
    wait_for(lambda: record_of(settings["run.dir"]))
    succeeded(regular.ray("job", "stop", job))
    assert finish(driver).returncode not in (0, 2)
