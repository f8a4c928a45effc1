"""Checkpoints and the journal, when the disk or the numbers go wrong."""

import os
import subprocess

import pytest
import torch

from tandem.run.checkpoints import saved_steps
from tests import tiny
from tests.commands import steps_of

pytestmark = pytest.mark.slow


def test_steps_go_on_while_a_checkpoint_is_written_and_it_has_no_name_until_it_is_whole(drill, unbroken):
    drill.arm("checkpoint-2", "generation-4")
    drill.start()
    with drill.at("checkpoint-2"), drill.at("generation-4"):
        assert (drill.status.step, list(drill.dir.glob("checkpoints/iter_*"))) == (3, [])
    drill.ends(0)
    assert drill.same_bits_as(unbroken)


@pytest.mark.drill("damaged checkpoint")
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_the_bounded_journal_reaches_it(drill, unbroken):
    drill.settings |= {"rollout.keep": 1}
    drill.run("--run.steps=5")
    assert [path.name for path in sorted(drill.dir.glob("checkpoints/iter_*"))] == ["iter_0000004", "iter_0000005"]
    assert 1 not in drill.journal("row")
    part = drill.dir / "checkpoints/iter_0000005/__0_0.distcp"
    content = bytearray(part.read_bytes())
    content[len(content) // 2] ^= 1
    part.write_bytes(content)

    output = drill.run()
    assert "iter_0000005 is damaged: __0_0.distcp" in output
    [renamed] = drill.dir.glob("checkpoints/damaged_iter_0000005*")
    assert (renamed / part.name).read_bytes() == content
    assert "Resuming after step 4, with 1 step to retrain" in output
    assert len(drill.log("generated")) == 48
    assert drill.same_bits_as(unbroken)


def test_a_damaged_batch_is_generated_again(drill, unbroken):
    drill.settings["checkpoint.in_memory"] = False
    drill.arm("optimizer-4")
    drill.start()
    with drill.at("optimizer-4"):
        (drill.dir / "rollouts/step_0000003.parquet").write_bytes(b"PAR1")
        drill.send("rank")
    assert "step_0000003.parquet can't be read" in drill.ends(0)
    assert drill.same_bits_as(unbroken)


@pytest.mark.drill("NaN gradient")
def test_a_nan_gradient_is_skipped_and_a_second_one_stops_the_run(drill, posts):
    drill.arm("nan-2", "nan-4")
    assert "add --trainer.skip_steps 2,4 --resume" in drill.run(code=1)
    assert (drill.status.attempt, drill.status.checkpoint_step) == (1, 3)
    drill.run("--trainer.skip_steps", "2,4", "--resume")
    assert ["grad_norm" in line for line in steps_of(drill.dir)] == [True, False, True, False, True, True]
    assert len(drill.log("generated")) == 48
    assert all(torch.isfinite(each).all() for each in tiny.load(drill.dir / "hf").parameters())

    assert [(each["event"], each["path"]) for each in posts] == [
        (event, "/made-up-hook") for event in ("recovery", "failed", "finished")
    ]
    assert posts[0]["message"] == "Step 2: the gradient's norm is nan, so it was not applied. The batch is skipped."
    assert not [path for path in drill.dir.rglob("*") if path.is_file() and b"made-up-hook" in path.read_bytes()]


def test_a_nan_in_a_steps_second_update_undoes_the_first(drill, make_drill):
    reference, settings = make_drill(), {"optimizer.updates": 2, "checkpoint.every": 0}
    reference.settings |= settings
    reference.run("--trainer.skip_steps=4")
    drill.settings |= settings
    drill.arm("optimizer-4")
    drill.start()
    with drill.at("optimizer-4"):
        drill.arm("nan-4")
    assert "Its updates are undone" in drill.ends(0)
    assert drill.same_bits_as(reference.dir)


@pytest.mark.drill("spike")
def test_a_gradient_that_blows_up_is_undone_and_a_second_one_stops_the_run(drill, make_drill):
    reference, settings = make_drill(), {"run.steps": 8, "checkpoint.every": 4}
    for each in (reference, drill):
        each.settings |= settings
    reference.start("--trainer.skip_steps=6,8")
    drill.arm("spike-6", "spike-8")
    output = drill.run(code=1)
    assert "Step 6: the gradient's norm is 1e+06, and was at most" in output
    assert "Step 6 was skipped already. To skip another, add --trainer.skip_steps 6,8 --resume" in output
    drill.run("--trainer.skip_steps=6,8", "--resume")
    reference.ends(0)
    assert drill.same_bits_as(reference.dir)


def test_an_update_that_blows_up_the_entropy_is_undone_with_the_batch_that_it_sampled(drill, make_drill):
    reference, settings = make_drill(), {"run.steps": 8, "rollout.temperature": 0.02}
    for each in (reference, drill):
        each.settings |= settings
    reference.start("--trainer.skip_steps=6")
    drill.arm("flatten-6")
    output = drill.run()
    assert all(text in output for text in ("Step 7: the entropy is", "The updates since step 5 are undone")), output
    reference.ends(0)
    assert drill.same_bits_as(reference.dir)


@pytest.mark.drill("divergence")
def test_diverged_weights_are_named_and_the_good_checkpoint_serves(drill, unbroken):
    drill.settings |= {"checkpoint.keep": 1, "checkpoint.every": 1, "run.steps": 1}
    drill.run()
    drill.settings |= {"run.steps": 3, "optimizer.lr": 1e30}
    said = drill.run("--resume", code=1)
    assert "error: The weights have diverged by step 2" in said
    assert "The likely cause is optimizer.lr, which is 1e+30" in said
    assert saved_steps(drill.dir / "checkpoints") == [1]
    drill.settings |= {"run.steps": 6, "optimizer.lr": 1e-3}
    assert "Resuming after step 1" in drill.run("--resume")
    assert drill.same_bits_as(unbroken)


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid():
        pytest.skip("needs root, to mount a file system")
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.drill("full disk")
def test_a_full_disk_stops_the_run_with_its_last_good_state(small_disk, drill, unbroken):
    drill.settings["run.dir"] = small_disk / "run"
    # First there is no space for a batch, and then there is some, but not enough for a checkpoint.
    for moment, bytes_left, journal_step in (("generation-3", 0, 2), ("optimizer-4", 300_000, 4)):
        drill.arm(moment)
        drill.start()
        with drill.at(moment):
            drill.until(lambda: drill.status.checkpoint_step == 2)
            space = os.statvfs(small_disk)
            (small_disk / "filler").write_bytes(bytes(space.f_bavail * space.f_frsize - bytes_left))
        output = drill.ends(1)
        assert ("error: The disk is full" in output, "Traceback" in output) == (True, False), output
        assert drill.status.error.startswith("The disk is full")
        assert (drill.status.checkpoint_step, drill.status.journal_step >= journal_step) == (2, True)
        (small_disk / "filler").unlink()
    drill.run()
    assert drill.same_bits_as(unbroken)
