import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from actors.weights.fp8 import cast_to_bfloat16, dequantize
from tandem.system.errors import InputError
from tests import tiny
from tests.commands import ROOT, succeeded

BLOCK = [24, 40]
"""No size of the tiny model is a multiple of both."""
NAME = "model.layers.0.mlp.down_proj.weight"


def by_hand(weight, scales, block):
    values, scales = weight.float().tolist(), scales.tolist()
    rows = [[x * scales[i // block[0]][j // block[1]] for j, x in enumerate(row)] for i, row in enumerate(values)]
    return torch.tensor(rows).bfloat16()


def random_fp8(shape, block):
    grid = [-(-size // each) for size, each in zip(shape, block, strict=True)]
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn), (torch.rand(grid) + 0.1) / 500


@given(shape=st.tuples(*[st.integers(1, 20)] * 2), block=st.lists(st.integers(1, 8), min_size=2, max_size=2))
def test_any_shape_and_block_match_a_hand_dequantisation(shape, block):
    weight, scales = random_fp8(shape, block)
    assert dequantize(weight, scales, block).equal(by_hand(weight, scales, block))


def save_fp8_model(folder, edit=lambda weights, scales: None):
    """Every scale lies in another shard than its weight. Returns what the cast should give."""
    expected = {name: each.clone() for name, each in tiny.stored(tiny.save_model(folder, dtype=torch.bfloat16)).items()}
    weights, scales = dict(expected), {}
    for name in (name for name in weights if name.endswith("proj.weight")):
        weights[name], scales[f"{name}_scale_inv"] = pair = random_fp8(weights[name].shape, BLOCK)
        expected[name] = by_hand(*pair, BLOCK)
    edit(weights, scales)
    (folder / "model.safetensors").unlink()
    for file, tensors in (shards := {"a.safetensors": scales, "b.safetensors": weights}).items():
        save_file(tensors, folder / file)
    index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
    return expected


def test_the_tool_makes_a_model_that_can_be_trained(user):
    expected = save_fp8_model(user.folder / "fp8")
    refusal = user.tandem("run", "--model", "./fp8")
    assert (refusal.returncode, "tools/fp8_cast_bf16.py --input-fp8-hf-path" in refusal.stderr) == (2, True)
    succeeded(
        user.run("python", ROOT / "tools/fp8_cast_bf16.py", "--input-fp8-hf-path=fp8", "--output-bf16-hf-path=out")
    )
    torch.testing.assert_close(tiny.stored(user.folder / "out"), expected, rtol=0, atol=0)
    assert tiny.load(user.folder / "out").get_parameter(NAME).equal(expected[NAME].float())
    user.dry_run("--model", "./out")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, scales: scales.pop(f"{NAME}_scale_inv"), "no shard has its _scale_inv"),
        (lambda _, scales: scales.update({f"{NAME}_scale_inv": torch.ones(2, 2)}), r"needs \(3, 3\) scales"),
        (lambda weights, _: weights.pop(NAME), "is a scale, but there is no FP8 tensor for it"),
    ],
)
def test_scales_that_do_not_fit_are_refused_before_anything_is_written(edit, message, tmp_path):
    save_fp8_model(tmp_path / "fp8", edit)
    with pytest.raises(InputError, match=message):
        cast_to_bfloat16(tmp_path / "fp8", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["fp8"]


def test_a_model_without_fp8_needs_no_cast(qwen, tmp_path):
    with pytest.raises(InputError, match="holds no FP8 tensor"):
        cast_to_bfloat16(qwen, tmp_path / "out")
