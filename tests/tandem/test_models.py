import json
import shutil
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tandem.errors import InputError
from tandem.models.config import read_architecture
from tandem.models.model_args import check_model_args
from tandem.models.scripts import all_scripts, find_script
from tandem.models.table import tensor_shapes
from tandem.models.tokenizer import Tokenizer
from tandem.models.weights import check_weights, fingerprint
from tandem.paths import shipped
from tests import tiny

QWEN_HALF_B = {
    "model_type": "qwen2",
    "num_hidden_layers": 24,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "copy")


def architecture(folder, **changes):
    (folder / "config.json").write_text(json.dumps(QWEN_HALF_B | changes))
    return read_architecture(folder)


@pytest.mark.parametrize("name", ["qwen", "llama"])
def test_the_tensors_are_those_of_transformers(name, request):
    folder = request.getfixturevalue(name)
    expected = {key: tuple(value.shape) for key, value in tiny.load(folder).named_parameters()}
    assert tensor_shapes(read_architecture(folder)) == expected


def test_the_rope_base_is_read_from_either_place(tmp_path):
    assert architecture(tmp_path).rope_base == 1e6
    nested = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5}}
    assert architecture(tmp_path, **nested).rope_base == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported. Tandem trains llama and qwen2"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForCausalLM"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4, "low_freq_factor": 2}}, "only with"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        architecture(tmp_path, **changes)


@pytest.mark.parametrize("script", all_scripts(), ids=lambda script: script.name)
def test_a_script_is_read_as_bash_reads_it(script):
    command = ["bash", "-c", 'source "$0"; printf "%s\\n" "$HF_MODEL" "${MODEL_ARGS[@]}"']
    output = subprocess.check_output([*command, shipped(f"scripts/models/{script.name}.sh")], text=True)
    assert output.split() == [script.hub_id, *script.arguments]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 1e4}, "has --rotary-base 1000000, but .* 10000"),
        ({"num_hidden_layers": 2}, "--num-layers 24"),
        ({"tie_word_embeddings": False}, "leaves out --untie-embeddings"),
        ({"model_type": "llama"}, "has --add-qkv-bias"),
    ],
)
def test_a_script_that_contradicts_the_config_is_refused(changes, message, tmp_path):
    script = find_script("qwen")
    check_model_args(script.arguments, architecture(tmp_path), "script")
    with pytest.raises(InputError, match=message):
        check_model_args(script.arguments, architecture(tmp_path, **changes), "script")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.self_attn.k_proj.bias"), "lacks the tensor .*k_proj.bias"),
        (lambda tensors: tensors.update({"score.weight": torch.ones(1)}), "holds the tensor score.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"shape \(3,\)"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(320, 64)}), "holds the tensor lm_head"),
    ],
)
def test_weights_must_be_exactly_the_configs(edit, message, copy):
    tensors = {name: value.clone() for name, value in load_file(copy / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(InputError, match=message):
        check_weights(copy, read_architecture(copy))


@pytest.mark.parametrize(("size", "message"), [(-10, "cut short"), (50, "not a whole"), (0, "not a whole")])
def test_a_truncated_file_is_named(size, message, copy):
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:size])
    with pytest.raises(InputError, match=f"model.safetensors is {message}"):
        check_weights(copy, read_architecture(copy))


def test_a_fingerprint_follows_the_weights_and_not_the_place(qwen, other_qwen, copy):
    assert fingerprint(qwen) == fingerprint(copy) != fingerprint(other_qwen)


@pytest.mark.parametrize("prefill", [[], [{"role": "assistant", "content": "The answer is"}]])
def test_a_conversation_gives_the_tokens_of_transformers(prefill, qwen):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "é {{ 2 }}?"}, *prefill]
    expected = transformers.AutoTokenizer.from_pretrained(qwen).apply_chat_template(
        messages, add_generation_prompt=not prefill, continue_final_message=bool(prefill)
    )
    ours = Tokenizer(qwen)
    assert ours.encode(ours.render(messages), rendered=True) == expected["input_ids"]


def test_there_is_exactly_one_bos(tmp_path):
    tiny.save_tokenizer(tmp_path, adds_bos=True, template="{{ bos_token }}" + tiny.CHATML)
    ours = Tokenizer(tmp_path)
    templated = ours.encode(ours.render([{"role": "user", "content": "hi"}]), rendered=True)
    for tokens in (templated, ours.encode("hi", rendered=False), ours.encode("<|endoftext|>hi", rendered=False)):
        assert tokens[0] == 0
        assert tokens.count(0) == 1


def test_every_end_token_of_the_generation_config_stops(copy):
    tiny.edit_json(copy / "generation_config.json", eos_token_id=[7, 8])
    assert Tokenizer(copy).stop_tokens == {tiny.END, 7, 8}
