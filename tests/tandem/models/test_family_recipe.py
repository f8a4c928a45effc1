"""A family is one new file: examples/extending/family.py, in a copy of the source, against transformers."""

import random
import shutil
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tandem.models.config import read_architecture
from tandem.models.families import FAMILIES
from tests import tiny
from tests.commands import ROOT, succeeded

MINISTRAL = tiny.WINDOWS | {"family": "ministral"}


def test_one_new_file_is_enough_to_convert_train_and_serve_a_family(user):
    assert "ministral" not in FAMILIES
    for package in ("tandem", "actors"):
        shutil.copytree(ROOT / package, user.folder / package)
    shutil.copy(ROOT / "examples/extending/family.py", user.folder / "tandem/models/families/ministral.py")
    succeeded(user.run(sys.executable, __file__, PYTHONPATH=f"{user.folder}:{ROOT}", TORCHDYNAMO_DISABLE=1))


@pytest.mark.parametrize(
    "mistake", [("FAMILY =", "family ="), ('("ministral",)', '"ministral"'), ('"ministral"', '"llama"')]
)
def test_a_mistake_in_a_familys_file_is_named(user, mistake):
    shutil.copytree(ROOT / "tandem", user.folder / "tandem")
    text = (ROOT / "examples/extending/family.py").read_text().replace(*mistake)
    (user.folder / "tandem/models/families/ministral.py").write_text(text)
    result = user.run(sys.executable, "-m", "driver", "models", PYTHONPATH=f"{user.folder}:{ROOT}")
    assert (result.returncode, "ministral.py needs a FAMILY" in result.stderr) == (2, True)


def compare_with_transformers(folder):
    from actors.compute import device
    from actors.engine.decoder import Decoder
    from actors.engine.protocol import SamplingParams
    from actors.engine.scheduler import Generation, Scheduler
    from actors.trainer.patches.setup import start_megatron
    from actors.weights.convert import to_torch_dist
    from tandem.planner.parallelism import Parallelism
    from tests.training import make_batch, make_trainer

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute := device.choose("cpu", "float32"), Parallelism())
    reference = tiny.load(model := tiny.save_model(folder / "model", **MINISTRAL))

    to_torch_dist(model, folder / "converted", [])
    trainer = make_trainer(tiny.save_model(folder / "other", seed=1, **MINISTRAL))
    trainer.load(folder / "converted/release")
    assert trainer.train(make_batch(reference), 1)["logprob_gap"] < 1e-5

    scheduler = Scheduler(Decoder(model, compute))
    reply = Generation("", [5, 6, 7], SamplingParams(max_new_tokens=8), frozenset(), random.Random(0))
    scheduler.add([reply])
    while scheduler.busy:
        scheduler.step()
    assert len(reply.tokens) == 8
    assert reply.logprobs == pytest.approx(tiny.logprobs(reference, reply.prompt, reply.tokens).tolist(), abs=5e-5)

    assert not read_architecture(model).is_generic


if __name__ == "__main__":
    compare_with_transformers(Path.cwd())
