import dataclasses
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from tandem.run import checkpoints, metrics
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence, FenceLost
from tandem.run.folder import RunFolder, RunWriter
from tandem.run.journal import Journal, last_step, read_batch
from tandem.system import publish
from tandem.system.errors import InputError, RunError
from tandem.system.messages import printable
from tests.tiny import sample

BATCH = [
    sample(3, [1, 2], [4, 5], 0.1, text="é\n\0", label=2**70, metadata={"a": [1]}, logprobs=np.float32([-0.1, -2])),
    sample(4, [9], [6], None, label="7", finish_reason="length"),
    sample(4, [9], [6, 7, 8], 1, later_versions=[(1, "1.1"), (2, "2.2")]),
]


def test_the_journal_gives_back_what_it_was_given(tmp_path):
    Journal(Fence.take(tmp_path)).write(2, BATCH)
    for written, read in zip(BATCH, read_batch(tmp_path, 2), strict=True):
        np.testing.assert_equal(dataclasses.asdict(read), dataclasses.asdict(written))


def test_pyarrow_opens_the_journal_without_what_was_set_aside(tmp_path):
    journal = Journal(Fence.take(tmp_path))
    for step in (1, 2, 3):
        journal.write(step, BATCH)
    assert journal.set_aside(after_step=1) == [2, 3]
    journal.write_group(2, BATCH[:1])
    assert (last_step(tmp_path), 2 in journal) == (1, False)
    assert pq.read_table(tmp_path)["step"].to_pylist() == [1, 1, 1]
    assert len(list(tmp_path.rglob("*.parquet"))) == 4


def test_finished_groups_are_kept_until_their_batch_is_whole(tmp_path):
    journal = Journal(Fence.take(tmp_path))
    for each in BATCH:
        journal.write_group(1, [each])
    (tmp_path / "_groups/step_0000001_group_4.parquet").write_bytes(b"")  # as after a loss of power
    assert (list(journal.read_groups(1)), journal.read_groups(2)) == ([3], {})
    journal.write(1, BATCH)
    assert journal.read_groups(1) == {}


def test_a_damaged_batch_is_named(tmp_path):
    (tmp_path / "step_0000001.parquet").write_bytes(b"PAR1")
    with pytest.raises(RunError, match="step_0000001"):
        read_batch(tmp_path, 1)


def test_a_line_that_a_crash_cut_short_does_not_spoil_the_next(tmp_path):
    (tmp_path / "m").write_text('{"step": 1}\n{"step": 2, "rew')
    metrics.append(tmp_path / "m", {"step": 2})
    assert (tmp_path / "m").read_text() == '{"step": 1}\n{"step": 2}\n'


def test_a_failed_write_leaves_the_older_folder(tmp_path):
    with publish.publishing(tmp_path / "hf") as draft:
        (draft / "old").touch()
    with pytest.raises(OSError, match="full"), publish.publishing(tmp_path / "hf") as draft:
        (draft / "half").touch()
        raise OSError("full")
    assert [path.name for path in (tmp_path / "hf").iterdir()] == ["old"]
    with publish.publishing(tmp_path / "hf") as draft:
        (draft / "new").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["hf", "new"]


def publish_checkpoint(fence, step):
    (draft := checkpoints.path_of(fence.drafts, step)).mkdir(parents=True)
    (draft / "part").write_bytes(b"123456789")
    checkpoints.publish(fence, draft, Position(step, {"": 3 * step, "math": 1}), {}, keep=2)
    return checkpoints.path_of(fence.folder, step)


def test_only_the_newest_checkpoints_are_kept_and_a_draft_is_none(tmp_path):
    fence = Fence.take(tmp_path)
    for step in (9, 10, 11):
        newest = publish_checkpoint(fence, step)
    checkpoints.path_of(fence.drafts, 12).mkdir()
    assert checkpoints.saved_steps(tmp_path) == [10, 11]
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "11"
    assert (checkpoints.position_of(newest), checkpoints.damage(newest)) == (Position(11, {"": 33, "math": 1}), None)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("part", b"123456780", "not 9 bytes with CRC-32 cbf43926"),
        ("part", b"", "part is 0 bytes"),
        ("part", None, "part is missing"),
        ("tandem.json", None, "tandem.json is missing"),
        *(("tandem.json", text, "can't be read") for text in (b"", b"[]", b"{}", b"\xff")),
    ],
)
def test_damage_to_a_checkpoint_is_named(name, content, expected, tmp_path):
    path = publish_checkpoint(Fence.take(tmp_path), 1)
    (path / name).unlink() if content is None else (path / name).write_bytes(content)
    assert expected in checkpoints.damage(path)


def test_a_replaced_writer_changes_nothing(tmp_path):
    folder = RunFolder(tmp_path)
    old, saver, journal = RunWriter(folder), Fence.take(folder.checkpoints), Journal(Fence.take(folder.rollouts))
    old.begin_attempt()
    journal.write(1, BATCH)
    assert RunWriter(folder).begin_attempt() == 2
    for each in (folder.checkpoints, folder.rollouts):
        Fence.take(each)

    def visible():
        return {
            path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and ".writer" not in str(path)
        }

    before = visible()
    for write in (
        lambda: old.update(state="failed"),
        lambda: old.add_metrics({"step": 1}),
        lambda: publish_checkpoint(saver, 1),  # It makes its drafts' folder anew, as Megatron would.
        lambda: journal.write(2, BATCH),
        lambda: journal.set_aside(0),
        lambda: journal.drop_up_to(1),
    ):
        with pytest.raises(FenceLost):
            write()
    assert visible() == before


def test_a_writer_that_is_replaced_between_its_check_and_its_rename_still_fails(tmp_path, monkeypatch):
    fence = Fence.take(tmp_path)
    monkeypatch.setattr(publish.os, "fsync", lambda _: Fence.take(tmp_path))
    with pytest.raises(FenceLost):
        fence.write(tmp_path / "file", "late")
    assert not (tmp_path / "file").exists()


def test_a_folder_of_someone_elses_or_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/config.json").touch()
    with pytest.raises(InputError, match="would overwrite its hf"):
        RunFolder(tmp_path).check_usable()
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        RunFolder(tmp_path).check_usable()


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\x9bé\n") == "a\\x1b[2J\\x0d\\x9bé\n"
