"""Whole runs of other families, in other layouts, which transformers then retraces."""

import json

import pytest
import torch

from tests import tiny
from tests.commands import steps_of, succeeded
from tests.end_to_end.retrace import check_transformers_retraces


@pytest.mark.slow
def test_experts_train_with_a_longer_rope_and_go_on_in_a_pipeline(drill, models):
    drill.settings |= {"model": models("deepseek"), "override.rope_scaling.factor": 8, "run.deterministic": False}
    assert "Layers: torch. Attention: tiled SDPA." in drill.run("--trainer.ep", 2, "--run.steps", 3) + log_of(drill)
    drill.run("--trainer.stage_layers", "1,2", "--trainer.recompute")
    start = drill.dir.parent / "start"
    tiny.save_model(start, **tiny.MODELS["deepseek"])
    tiny.edit_json(start / "config.json", rope_parameters=tiny.MODELS["deepseek"]["rope_parameters"] | {"factor": 8})
    check_transformers_retraces(drill.dir, start)

    succeeded(drill.user.tandem("export", drill.dir, exported := drill.task / "exported"))
    torch.testing.assert_close(tiny.stored(exported), tiny.stored(drill.dir / "hf"), rtol=0, atol=0)
    assert json.loads((exported / "config.json").read_text())["rope_scaling"]["factor"] == 8


@pytest.mark.slow
def test_a_scripts_shape_trains_from_random_weights_without_the_hub(drill):
    smaller = {"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 320, "num_experts": 8, "head_dim": 16}
    drill.settings |= {"model": "qwen3-30B-A3B", "random_weights": True, "run.deterministic": False}
    drill.settings |= {f"override.{name}": value for name, value in smaller.items()}
    drill.run("--trainer.tp", 2, "--trainer.cp", 2, "--trainer.ep", 4, "--run.steps", 2)
    assert [line["logprob_gap"] < 1e-4 < line["grad_norm"] for line in steps_of(drill.dir)] == [True, True]
    assert tiny.load(drill.dir / "hf").config.num_experts_per_tok == 8


def log_of(drill):
    return (drill.dir / "logs/trainer-0.log").read_text()
