"""Models as other trainers save them. Each is read as transformers reads it, or refused with a way out that works."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tandem.models.config import read_architecture, with_overrides
from tandem.models.weights import check_weights, fingerprint, whole_digest
from tests import tiny
from tests.commands import ROOT
from tools import save_again

EMBEDDING = "model.embed_tokens.weight"


def as_bin(folder, tensors):
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")


def with_tensors(edit):
    return lambda folder, tensors: save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})


def last_row_changed(tensor):
    return torch.cat([tensor[:-1], tensor[-1:] + 1])


FORMS = {
    "bin": as_bin,
    "value head": with_tensors(lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 64)}),
    "no prefix": with_tensors(lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()}),
    "only the head": with_tensors(lambda tensors: {"lm_head.weight": tensors.pop(EMBEDDING)} | tensors),
    "FSDP's class": lambda folder, _: tiny.edit_json(folder / "config.json", architectures=["FSDPQwen2ForCausalLM"]),
}


@pytest.fixture
def saved(tmp_path, qwen):
    return shutil.copytree(qwen, tmp_path / "saved"), {name: each.clone() for name, each in tiny.stored(qwen).items()}


@pytest.mark.parametrize("form", FORMS)
def test_the_way_out_gives_the_same_model(form, saved, tandem, tmp_path, qwen, monkeypatch):
    FORMS[form](*saved)
    code, _, errors = tandem("run", "--model", saved[0], "--dry-run")
    assert (code, "python tools/save_again.py MODEL OUTPUT" in errors) == (2, True), errors
    monkeypatch.setattr(sys, "argv", [str(ROOT / "tools/save_again.py"), str(saved[0]), str(out := tmp_path / "out")])
    save_again.main()
    assert tandem("run", "--model", out, "--dry-run")[0] == 0
    torch.testing.assert_close(tiny.stored(out), tiny.stored(qwen), rtol=0, atol=0)


def test_a_head_is_tied_only_if_all_of_it_is_the_embedding(saved, tandem):
    folder, tensors = saved
    with_tensors(lambda _: tensors | {"lm_head.weight": tensors[EMBEDDING].clone()})(*saved)
    assert "lm_head.weight" not in check_weights(folder, read_architecture(folder))
    with_tensors(lambda _: tensors | {"lm_head.weight": last_row_changed(tensors[EMBEDDING])})(*saved)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert not torch.equal(theirs.lm_head.weight, theirs.model.embed_tokens.weight)
    assert "--override.tie_word_embeddings false" in tandem("run", "--model", folder, "--dry-run")[2]
    assert tandem("run", "--model", folder, "--dry-run", "--override.tie_word_embeddings", "false")[0] == 0


def test_models_that_differ_in_one_row_are_two(saved, qwen, tandem):
    folder, tensors = saved
    assert whole_digest(folder) == whole_digest(qwen)
    with_tensors(lambda _: tensors | {EMBEDDING: last_row_changed(tensors[EMBEDDING])})(*saved)
    assert (fingerprint(folder) == fingerprint(qwen), whole_digest(folder) == whole_digest(qwen)) == (True, False)


def test_an_adapter_is_not_taken_for_the_model_beside_it(saved, tandem):
    (saved[0] / "adapter_config.json").write_text("{}")
    assert "PEFT adapter" in tandem("run", "--model", saved[0], "--dry-run")[2]


@pytest.mark.parametrize("by_hand", [{}, {"rope_scaling": {"type": "yarn", "factor": 2.0}}])
@pytest.mark.parametrize("override", [{"rope_scaling": {"type": "yarn", "factor": 4}}, {"rope_scaling": None}])
def test_other_scaling_keeps_the_rope_base(by_hand, override):
    config = transformers.Qwen3Config(rope_parameters={"rope_type": "default", "rope_theta": 1e6}).to_dict() | by_hand
    assert transformers.Qwen3Config(**with_overrides(config, override, "")).rope_parameters["rope_theta"] == 1e6


def test_scaling_that_transformers_would_read_with_another_base_is_refused(saved, tandem):
    tiny.edit_json(saved[0] / "config.json", rope_scaling={"type": "yarn", "factor": 2.0})
    assert "would lose the RoPE base" in tandem("run", "--model", saved[0], "--dry-run")[2]


@pytest.mark.parametrize("flag", ["--ref-load", "--load"])
def test_slimes_flags_take_a_hugging_face_folder(flag, saved, qwen, tandem):
    words = ["--hf-checkpoint", qwen, flag, saved[0], "--save", "run", "--num-rollout", 2, "--rollout-batch-size", 2]
    words += ["--colocate", "--actor-num-gpus-per-node", 1]
    code, output, errors = tandem(
        "run", *words, "--rollout-max-response-len", 8, "--n-samples-per-prompt", 2, "--dry-run", "--json"
    )
    assert code == 0, errors
    config = json.loads(output)["config"]
    assert (config["model"], config["checkpoint"]["load"]) == (str(saved[0]), None)
