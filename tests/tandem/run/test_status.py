import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tandem.run import changes, heartbeat, metrics
from tandem.run.folder import RunFolder, RunWriter
from tandem.run.status import status_of
from tandem.system.errors import InputError
from tests.commands import wait_for

BEAT = "import sys, time, pathlib, tandem.run.heartbeat as p; p.Heartbeat(pathlib.Path(sys.argv[1])); time.sleep(600)"


@contextmanager
def job_in(path):
    folder = RunFolder(path)
    RunWriter(folder).update(state="running", step=3)
    folder.live.mkdir()
    with subprocess.Popen([sys.executable, "-c", BEAT, folder.heartbeat("job")]) as process:
        try:
            wait_for(folder.heartbeat("job").exists)
            yield folder, process
        finally:
            process.kill()


def test_a_live_job_holds_its_run_and_a_killed_one_has_failed(tmp_path):
    with job_in(tmp_path) as (folder, process):
        assert (status_of(folder).state, status_of(folder).job_pid) == ("running", process.pid)
        with pytest.raises(InputError, match=f"Another job is training .* process {process.pid}"):
            folder.check_no_job()
        process.kill()
        wait_for(lambda: status_of(folder).state == "failed")  # It is a zombie until the block ends.
        folder.check_no_job()
        assert (status_of(folder).step, status_of(folder).on_cluster) == (3, False)


def test_a_frozen_process_is_noticed_and_a_live_one_is_not(tmp_path):
    with job_in(tmp_path / "a") as (frozen, process), job_in(tmp_path / "b") as (live, _):
        watch = heartbeat.HeartbeatMonitor([live.heartbeat("job"), frozen.heartbeat("job")], seconds=3, started=True)
        process.send_signal(signal.SIGSTOP)
        assert wait_for(watch.silent) == frozen.heartbeat("job")


def test_a_copy_of_a_live_run_is_not_held(tmp_path):
    with job_in(tmp_path / "run"):
        copy = RunFolder(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
        assert (status_of(copy).job_pid, status_of(copy).on_cluster) == (None, False)
        copy.check_no_job()


def test_a_pid_that_now_names_another_process_is_not_a_job(tmp_path):
    with job_in(tmp_path) as (folder, _):
        other = folder.live / "other.json"
        other.touch()
        facts = json.loads(folder.heartbeat("job").read_text()) | {"inode": other.stat().st_ino}
        for born, counts in ((facts["born"], True), (1.0, False)):
            other.write_text(json.dumps(facts | {"born": born}))
            assert bool(heartbeat.read(other)) == counts


@pytest.mark.parametrize(
    ("now", "since", "expected"),
    [({}, 0, None), ({"optimizer.lr": 2}, 0, 5), ({"optimizer.lr": 2, "reward.name": "b"}, 0, 4), ({}, 6, 4)],
)
def test_how_much_of_the_journal_outlives_a_change(now, since, expected):
    learning = {"optimizer.lr": 1, "reward.name": "a"}
    assert changes.last_valid_batch({"learning": learning, "learning_since": since}, learning | now, 4) == expected


@pytest.mark.parametrize("verb", ["status", "logs", "stop"])
def test_a_folder_that_is_no_run_is_named(verb, user):
    result = user.tandem(verb, "nowhere")
    assert (result.returncode, "nowhere holds no Tandem run" in result.stderr) == (2, True)


@pytest.mark.parametrize(("advantage", "expected"), [(None, None), ("mine in code 12ab", 5)])
def test_a_setting_that_an_older_run_lacks_had_its_default(advantage, expected):
    now = {"optimizer.lr": 1, "data.ignore": [], "algorithm.advantage": advantage}
    assert changes.last_valid_batch({"learning": {"optimizer.lr": 1}}, now, 4) == expected


@pytest.mark.parametrize("length", [0, 30])
def test_a_cut_record_is_read_from_its_backup(length, tmp_path):
    writer = RunWriter(folder := RunFolder(tmp_path))
    writer.update(learning={"optimizer.lr": 1})
    writer.begin_attempt()
    folder.record_file.write_text(folder.record_file.read_text()[:length])
    assert (folder.record()["learning"], RunWriter(folder).begin_attempt()) == ({"optimizer.lr": 1}, 2)

    (folder.checkpoints / "iter_0000002").mkdir(parents=True)
    for each in (folder.record_file, folder.record_backup):
        each.write_text("")
    with pytest.raises(InputError, match=r"run\.json, line 1: not JSON.* --checkpoint.load"):
        folder.record()


def test_the_time_that_faults_cost_counts_retraining_and_no_pause_on_purpose(tmp_path):
    ends = [{"number": 1}, {"number": 2, "end": "Stopped, because you asked."}, {"number": 3, "end": "Finished."}]
    RunWriter(folder := RunFolder(tmp_path)).update(state="finished", attempts=ends)
    # A step takes 10 seconds. Attempt 1 is killed after step 3, and a server is replaced during step 7.
    steps = [(1, 1, 0), (1, 2, 10), (1, 3, 20), (2, 3, 50), (2, 4, 60), (2, 5, 70), (3, 6, 9000), (3, 7, 9030)]
    for attempt, step, time in steps:
        line = {"step": step, "attempt": attempt, "time": time, "step_seconds": 10}
        metrics.append(folder.metrics, line | ({"recoveries": 1} if step == 7 else {}))
    assert status_of(folder, with_lost_fraction=True).lost_fraction == (30 + 20) / 100
