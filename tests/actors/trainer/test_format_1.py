"""format_1/ was written by commit 220d296, whose experts were a parameter each.

Two ranks with EP 2 and a distributed optimizer trained on `batch(1)` and `batch(2)`, saved the checkpoint, and then
trained on `batch(3)`.
"""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import TensorProperties

from actors.compute import device
from actors.trainer.trainer import StepSettings, Trainer
from actors.weights.torch_dist import CheckpointReader
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import OptimizerConfig
from tandem.models.config import read_architecture
from tandem.models.table import rules
from tandem.planner.parallelism import Parallelism
from tests import tiny
from tests.commands import ROOT
from tests.training import weights

FOLDER = ROOT / "tests/actors/trainer/format_1"


def batch(step):
    return [
        tiny.sample(group, [group + 1, step, 3], [(5 * n + 3 * k + group + step) % 16 for k in range(6)], n % 2)
        for group in range(2)
        for n in range(4)
    ]


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_checkpoint_with_experts_goes_on_as_it_did_only_with_its_optimizer(with_optimizer, megatron):
    settings, adam = StepSettings(Algorithm(), 1, 512, True, 9), OptimizerConfig(lr=1e-3, eps=1e-5)
    trainer = Trainer(read_architecture(FOLDER), device.choose("cpu", "float32"), Parallelism(), adam, settings)
    assert trainer.load(FOLDER / "checkpoint", with_optimizer=with_optimizer) == with_optimizer
    trainer.train(batch(3), 3)
    found, expected = weights(trainer), load_file(FOLDER / "after_step_3.safetensors")
    assert {(found[name] - each).abs().max().item() < 1e-6 for name, each in expected.items()} == {with_optimizer}


def test_a_checkpoint_opens_whatever_properties_its_torch_gave_a_tensor(tmp_path, monkeypatch):
    """torch 2.15 adds the strides."""
    file = shutil.copytree(FOLDER / "checkpoint", tmp_path / "newer") / ".metadata"
    metadata, state = pickle.loads(file.read_bytes()), TensorProperties.__getstate__
    monkeypatch.setattr(TensorProperties, "__getstate__", lambda self: (*state(self), None))
    file.write_bytes(pickle.dumps(metadata))
    model = read_architecture(FOLDER)
    newer, older = (
        CheckpointReader(each, model).whole(rules(model)[0]) for each in (file.parent, FOLDER / "checkpoint")
    )
    assert newer.dtype == torch.float32 and newer.equal(older)
