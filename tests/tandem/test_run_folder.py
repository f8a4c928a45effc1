import dataclasses
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from tandem import publish
from tandem.errors import InputError, RunError
from tandem.messages import printable
from tandem.run import checkpoints, metrics
from tandem.run.folder import RunFolder
from tandem.run.journal import Journal
from tests.tiny import sample

BATCH = [
    sample(3, [1, 2], [4, 5], 0.1, text="é\n\0", label=2**70, metadata={"a": [1]}, logprobs=np.float32([-0.1, -2])),
    sample(4, [9], [6], None, label="7", finish_reason="length"),
]


def test_the_journal_gives_back_what_it_was_given(tmp_path):
    Journal(tmp_path).write(2, BATCH)
    for written, read in zip(BATCH, Journal(tmp_path).read(2), strict=True):
        np.testing.assert_equal(dataclasses.asdict(read), dataclasses.asdict(written))


def test_pyarrow_opens_the_journal_without_what_was_set_aside(tmp_path):
    journal = Journal(tmp_path)
    for step in (1, 2, 3):
        journal.write(step, BATCH)
    journal.set_aside(after_step=1, attempt=2)
    assert (journal.last_step, 2 in journal) == (1, False)
    assert pq.read_table(tmp_path)["step"].to_pylist() == [1, 1]
    assert len(list(tmp_path.rglob("*.parquet"))) == 3


def test_a_damaged_batch_is_named(tmp_path):
    (tmp_path / "step_0000001.parquet").write_bytes(b"PAR1")
    with pytest.raises(RunError, match="step_0000001"):
        Journal(tmp_path).read(1)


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


def test_only_the_newest_checkpoints_are_kept_and_a_draft_is_none(tmp_path):
    for step in (9, 10, 11):
        checkpoints.path_of(tmp_path, step).mkdir()
    publish.begin_folder(checkpoints.path_of(tmp_path, 12))
    checkpoints.announce(tmp_path, 11, keep=2)
    assert checkpoints.saved_steps(tmp_path) == [10, 11]
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "11"


def test_a_folder_of_someone_elses_or_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "hf").mkdir()
    with pytest.raises(InputError, match="would overwrite its hf"):
        RunFolder(tmp_path).check_usable()
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        RunFolder(tmp_path).check_usable()


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\x9bé\n") == "a\\x1b[2J\\x0d\\x9bé\n"
