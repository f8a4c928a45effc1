"""Files in the forms in which models are published, where those differ from what transformers saves."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from actors.weights.convert import to_bfloat16, to_hugging_face, to_torch_dist
from tandem.models.config import read_architecture
from tandem.models.weights import check_weights
from tandem.system.errors import InputError
from tests import tiny


def rewritten(folder, target, tensors):
    save_file(tensors, shutil.copytree(folder, target) / "model.safetensors", metadata={"format": "pt"})
    return target


def round_trip(source, scratch):
    to_torch_dist(source, scratch / "dist", [])
    to_hugging_face(scratch / "dist", scratch / "back", source)
    return scratch / "back"


def test_stacked_experts_are_read_and_speculative_layers_are_copied(models, tmp_path):
    reference, draft = tiny.load(folder := models("qwen3_5_moe")), {"mtp.fc.weight": torch.randn(3, 4)}
    source = rewritten(folder, tmp_path / "stacked", reference.state_dict() | draft)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tiny.stored(source)
    torch.testing.assert_close(tiny.stored(round_trip(source, tmp_path)), tiny.stored(folder) | draft, rtol=0, atol=0)


def test_gpt2s_names_without_their_prefix_are_read(models, tmp_path):
    stored = tiny.stored(folder := models("gpt2"))
    source = rewritten(folder, tmp_path / "old", {name.removeprefix("transformer."): x for name, x in stored.items()})
    torch.testing.assert_close(tiny.stored(round_trip(source, tmp_path)), stored, rtol=0, atol=0)


def test_mxfp4_gives_the_numbers_that_transformers_reads(tmp_path):
    source, expected = tiny.save_mxfp4(tmp_path / "source"), {}
    for name, tensor in (stored := tiny.stored(source)).items():
        if name.endswith("_blocks"):
            whole = name.removesuffix("_blocks")
            expected[whole] = convert_moe_packed_tensors(tensor, stored[f"{whole}_scales"])
        elif not name.endswith("_scales"):
            expected[name] = tensor
    to_bfloat16(source, tmp_path / "cast")
    for folder in (tmp_path / "cast", round_trip(source, tmp_path)):
        torch.testing.assert_close(tiny.stored(folder), expected, rtol=0, atol=0)
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())

    del stored["model.layers.1.mlp.experts.down_proj_scales"]
    with pytest.raises(InputError, match=r"lacks the tensor model\.layers\.1\.mlp\.experts\.down_proj"):
        check_weights(broken := rewritten(source, tmp_path / "broken", stored), read_architecture(broken))
