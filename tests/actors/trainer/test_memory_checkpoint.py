from types import SimpleNamespace

import psutil
import pytest
import torch

from actors.trainer.memory_checkpoint import MemoryCheckpoint
from tandem.run.checkpoints import Position
from tests import tiny
from tests.training import make_batch, make_trainer, weights

pytestmark = pytest.mark.usefixtures("megatron")

POSITION = Position(1, {"": 4})


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "memory").touch()
    return path


@pytest.mark.parametrize(("dtype", "asleep"), [("float32", False), ("bfloat16", True)])
def test_a_new_trainer_goes_on_bit_for_bit(dtype, asleep, qwen, other_qwen, file):
    first, second = (make_trainer(each, dtype=dtype) for each in (qwen, other_qwen))
    batch = make_batch(tiny.load(qwen))
    first.train(batch, 1)
    if asleep:
        first.offload.sleep()
    MemoryCheckpoint(file, "key").save(first.trained.values(), POSITION, "lineage")
    found = MemoryCheckpoint(file, "key")
    assert found.position("lineage") == POSITION
    found.load(second.trained.values())
    for each in (first, second):
        each.train(batch, 2)
    torch.testing.assert_close(weights(second), weights(first), rtol=0, atol=0)


def test_a_copy_of_other_settings_or_another_lineage_or_one_that_was_cut_short_is_not_found(qwen, file, monkeypatch):
    models, memory = make_trainer(qwen).trained.values(), MemoryCheckpoint(file, "key")
    assert memory.position("lineage") is None
    memory.save(models, POSITION, "lineage")
    assert (memory.position("other"), MemoryCheckpoint(file, "other").position("lineage")) == (None, None)
    monkeypatch.setattr("actors.trainer.memory_checkpoint._copy", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        memory.save(models, Position(2, {"": 8}), "lineage")
    assert memory.position("lineage") is None


def test_a_node_that_is_short_of_memory_gets_no_copy(qwen, file, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    (memory := MemoryCheckpoint(file, "key")).save(make_trainer(qwen).trained.values(), POSITION, "lineage")
    assert (memory.position("lineage"), file.stat().st_size < 1000) == (None, True)
