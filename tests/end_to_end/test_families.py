"""Whole runs of each family, of models that have none, and with images."""

import copy
import json
import random
import time

import numpy as np
import pytest

from tandem.run.journal import read_batch
from tests import pictures, sglang, tiny
from tests.commands import steps_of, succeeded, write_lines

SHOWS_ITS_OWN = """
from PIL import Image

async def solve(talk):
    first = await talk.generate(3)
    talk.add("tool", "Here.", images=[Image.new("RGB", (16, 24), (len(first.text.encode()), 0, 0))])
    await talk.generate(3)
"""
ON_A_CPU_SGLANG = {name: {} for name in ("glm4", "glm4_moe")} | {"gemma3_text": {"initializer_range": 0.03}}
ON_A_CPU_SGLANG |= {name: {"sliding_window": None} for name in ("mistral", "phi3")}
ON_A_CPU_SGLANG["olmo3"] = {"rope_scaling": tiny.YARN | {"rope_theta": 500000.0, "attention_factor": 1.4}}


def check_three_steps(drill, folder):
    drill.settings |= {"model": folder, "run.steps": 3, "run.deterministic": False, "data.max_tokens": 60}
    output = drill.run()
    assert [line["logprob_gap"] < 1e-4 < line["grad_norm"] for line in steps_of(drill.dir)] == [True] * 3
    before, after = (tiny.logprobs(tiny.load(each), [5, 6], [7, 8]) for each in (folder, drill.dir / "hf"))
    assert (before - after).abs().max() > 1e-3
    return output


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.NEWER)
def test_each_family_trains_three_steps(name, drill, models):
    check_three_steps(drill, models(name))


@pytest.mark.slow
def test_gpt_oss_trains_from_its_mxfp4_files(drill):
    drill.settings |= {"model": tiny.save_mxfp4(drill.task / "model"), "run.steps": 2, "rollout.sync": "disk"}
    assert "Casting the model from MXFP4" in drill.run()
    assert [line["logprob_gap"] < 1e-4 < line["grad_norm"] for line in steps_of(drill.dir)] == [True] * 2
    assert tiny.load(drill.dir / "hf").config.num_local_experts == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_A_CPU_SGLANG)
def test_each_family_that_sglang_runs_on_a_cpu_trains_three_steps_with_it(name, drill):
    changes = {"head_dim": 32, "hidden_size": 128, "intermediate_size": 96, "vocab_size": 320}
    changes |= ON_A_CPU_SGLANG[name]
    drill.settings |= sglang.settings()
    check_three_steps(
        drill, tiny.save_model(drill.task / "model", **(tiny.MODELS | tiny.WITHOUT_FAMILY)[name] | changes)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_neox", "phi3"])
def test_a_model_without_a_family_is_killed_on_two_ranks_and_ends_with_an_unbroken_runs_bits(name, make_drill, models):
    unbroken, killed = make_drill(), make_drill()
    for each in (unbroken, killed):
        each.settings |= {"model": models(name), "trainer.dp": 2, "run.steps": 7}
    assert "It goes without tensor, pipeline" in unbroken.run()
    steps = steps_of(unbroken.dir)
    assert max(line["logprob_gap"] for line in steps) < 1e-4
    killed.arm("optimizer-7")  # So that the run can't end before it is killed.
    killed.start()
    killed.says("step 3/7")
    time.sleep(random.Random(name).uniform(0, steps[-2]["time"] - steps[2]["time"]))
    killed.send("rank")
    with killed.at("optimizer-7"):
        pass
    assert "Attempt 2" in killed.ends(0)
    assert killed.same_bits_as(unbroken.dir)


def with_pictures(drill, folder):
    for number, size in enumerate([(24, 16), (16, 40)]):
        pictures.picture(*size, number).save(drill.task / f"{number}.png")
    rows = [{"prompt": f"<image> or <image>? {n}", "images": ["0.png", "1.png"][:: 1 - n % 2 * 2]} for n in range(6)]
    file = write_lines(drill.task / "pictures.jsonl", [row | {"label": "This.", "split": "train"} for row in rows])
    drill.settings |= {"model": folder, "data.train": file, "data.eval": f"{file}@[:2]", "data.prompt_key": "prompt"}


@pytest.mark.parametrize(
    "name", [pytest.param("qwen3_5", marks=pytest.mark.services), pytest.param("qwen2_5_vl", marks=pytest.mark.slow)]
)
def test_images_of_rows_and_tools_are_stored_once_and_retrained_from_the_journal(name, drill, models):
    with_pictures(drill, models(name))
    (drill.task / "agent.py").write_text(SHOWS_ITS_OWN)
    drill.settings |= {"rollout.agent": f"{drill.task}/agent.py:solve", "rollout.max_tokens": 90, "run.steps": 4}
    drill.settings["rollout.temperature"] = 1
    drill.arm("optimizer-4")
    drill.start()
    with drill.at("optimizer-4"):
        drill.send("rank")
    assert "Attempt 2" in drill.ends(0)
    assert {line["logprob_gap"] < 1e-4 < line["grad_norm"] for line in steps_of(drill.dir)} == {True}

    reference, store = tiny.load(models(name)), drill.dir / "images"
    for each in read_batch(drill.dir / "rollouts", 1):
        assert pictures.logprobs(reference, each, store).tolist() == pytest.approx(each.logprobs[each.mask], abs=1e-4)
        assert ((each.prompt_tokens < -1).sum(), (each.response_tokens < -1).sum()) == (2, 1)
    assert len({each.read_bytes() for each in store.iterdir()}) == len(list(store.iterdir())) < 14
    assert (drill.dir / "report.html").read_text().count("data:image/jpeg") > 8
    before, after = (tiny.stored(each) for each in (models(name), drill.dir / "hf"))
    assert {"visual" in key for key in before if not np.array_equal(before[key], after[key])} == {False}
    assert (drill.dir / "hf/preprocessor_config.json").exists()


@pytest.mark.slow
def test_sft_on_images_trains_the_tower_if_asked_in_a_pipeline(drill, models):
    with_pictures(drill, folder := models("qwen3_5"))
    drill.settings |= {"algorithm.name": "sft", "trainer.train_vision": True, "trainer.pp": 2}
    drill.run()
    assert (losses := [line["loss"] for line in steps_of(drill.dir)])[-1] < losses[0] - 1
    succeeded(drill.user.tandem("export", drill.dir, exported := drill.task / "exported"))
    before, after = tiny.stored(folder), tiny.stored(exported)
    assert [key for key in before if before[key].equal(after[key])] == []


@pytest.mark.slow
def test_sglang_sees_the_images_that_the_trainer_sees(drill):
    """SGLang assumes the published size of a patch. It makes its own pixels, so the gap is larger than for text."""
    fields, patch = copy.deepcopy(tiny.WITHOUT_FAMILY["qwen2_5_vl"]), {"patch_size": 14}
    fields["outer"]["vision_config"] |= patch
    with_pictures(drill, folder := tiny.save_model(drill.task / "model", **fields))
    size = {"size": {"shortest_edge": 4 * 28 * 28, "longest_edge": 16 * 28 * 28}}
    (folder / "preprocessor_config.json").write_text(json.dumps(tiny.IMAGE_PROCESSOR | patch | size))
    (drill.task / "agent.py").write_text(SHOWS_ITS_OWN)
    drill.settings |= sglang.settings() | {"rollout.sglang.mm_attention_backend": "sdpa", "run.steps": 3}
    drill.settings |= {"rollout.agent": f"{drill.task}/agent.py:solve", "rollout.max_tokens": 90}
    drill.settings |= {"run.deterministic": False}
    drill.run()
    assert [line["logprob_gap"] < 5e-4 < line["grad_norm"] for line in steps_of(drill.dir)] == [True] * 3
