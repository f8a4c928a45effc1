import base64
import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tandem.chat.tokenizer import Tokenizer
from tandem.models.config import architecture_of, family_architecture, read_architecture, with_overrides
from tandem.models.fields import NoFamily
from tandem.models.model_args import check_model_args
from tandem.models.scripts import all_scripts, find_script
from tandem.models.table import num_parameters, tensor_shapes
from tandem.models.weights import check_weights, fingerprint
from tandem.system.errors import InputError
from tandem.system.paths import shipped
from tests import tiny
from tests.shapes import shape_of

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


@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_tensors_are_those_that_transformers_saves(name, models):
    expected = {key: tuple(value.shape) for key, value in tiny.stored(models(name)).items()}
    model = read_architecture(models(name))
    assert not model.is_generic
    assert tensor_shapes(model) == {key: each for key, each in expected.items() if not key.startswith(model.copied)}


def test_the_rope_base_is_read_from_either_place(tmp_path):
    assert architecture(tmp_path).rope.base == 1e6
    nested = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5}}
    assert architecture(tmp_path, **nested).rope.base == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen22"}, "has no model_type 'qwen22'"),
        ({"model_type": "t5"}, "t5 is no causal language model"),
        ({"model_type": "phi3", "architectures": ["Phi3ForTokenClassification"]}, "Tandem trains Phi3ForCausalLM"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForCausalLM"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4, "low_freq_factor": 2}}, "high_freq_factor"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized to FP8.* tools/fp8_cast_bf16.py"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        architecture(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "phi3"}, "Tandem has no family for phi3"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "its RoPE scaling is 'dynamic'"),
        ({"use_sliding_window": True}, "its use_sliding_window is True"),
        ({"use_transformers": True}, "its config has use_transformers"),
    ],
)
def test_what_no_family_computes_goes_to_transformers_module(changes, reason, tmp_path):
    model = architecture(tmp_path, num_hidden_layers=2, **changes)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert (model.generic_because, num_parameters(model)) == (reason, theirs.num_parameters())


JUNK = st.sampled_from([None, True, 0, -1, 3, 10**9, 0.5, "x", [], [1], {}, {"type": 1}])


@given(name=st.sampled_from(list(tiny.MODELS)), data=st.data())
def test_any_config_is_read_or_gets_a_message(name, data, models):
    config = json.loads((models(name) / "config.json").read_text())
    assert num_parameters(architecture_of(config, "config.json")) > 0  # Refusing everything must not pass.
    config |= data.draw(st.dictionaries(st.sampled_from(sorted(config)), JUNK, min_size=1, max_size=3))
    try:
        assert num_parameters(family_architecture(config, "config.json")) > 0
    except InputError as error:
        assert isinstance(error, NoFamily) or str(error).startswith("config.json: ")


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("qwen", {"rope_theta": 7.0}, {"rope_theta": 7.0, "rope_type": "default"}),
        ("qwen3", {"rope_scaling.factor": 8.0}, tiny.YARN | {"factor": 8.0}),
        ("qwen3", {"rope_parameters": {"factor": 2.0}}, tiny.YARN | {"factor": 2.0}),
        ("qwen3", {"rope_scaling": None}, {"rope_theta": 1e4, "rope_type": "default"}),
        ("qwen", {"rope_scaling.type": "yarn", "rope_scaling.factor": 2.0}, {"rope_type": "yarn", "factor": 2.0}),
    ],
)
def test_transformers_reads_an_overridden_config_as_it_was_meant(name, overrides, expected, models, tmp_path):
    config = with_overrides(json.loads((models(name) / "config.json").read_text()), overrides, "config.json")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters.items() >= expected.items()
    rope = read_architecture(tmp_path).rope
    assert (rope.kind, rope.factor) == (expected["rope_type"], expected.get("factor", 1))


@pytest.mark.parametrize("name", ["gemma3", "olmo3", "qwen3_5", "gpt_oss"])
def test_an_override_keeps_the_windows_and_the_rest_of_rope(name, models, tmp_path):
    overrides = {"num_hidden_layers": 4, "rope_theta": 7.0}
    config = with_overrides(json.loads((models(name) / "config.json").read_text()), overrides, "config.json")
    (tmp_path / "config.json").write_text(json.dumps(config))
    before, after = (transformers.AutoConfig.from_pretrained(x).get_text_config() for x in (models(name), tmp_path))
    before.rope_parameters.get("full_attention", before.rope_parameters)["rope_theta"] = 7.0
    assert (after.layer_types, after.rope_parameters) == (before.layer_types * 2, before.rope_parameters)
    model, changed = read_architecture(models(name)), read_architecture(tmp_path)
    assert changed == replace(model, layers=model.layers * 2, rope=replace(model.rope, base=7.0))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hiden_layers": 2}, "Did you mean num_hidden_layers"),
        ({"rope_scaling.facter": 2}, "Did you mean factor"),
        ({"rope_scaling.factor": 2}, "has no effect without"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        with_overrides(QWEN_HALF_B, overrides, "config.json")


@pytest.mark.parametrize("script", all_scripts(), ids=lambda script: script.name)
def test_transformers_builds_a_model_of_a_scripts_size(script):
    config, ours = script.config(), shape_of(script.name)
    check_model_args(script.arguments, ours, "script")
    config = with_overrides(config, {"num_hidden_layers": 4}, "")  # It takes seconds for each hundred layers.
    with torch.device("meta"):
        theirs = tiny.auto_class(made := transformers.AutoConfig.for_model(**config)).from_config(made)
    sizes = [each.numel() for name, each in theirs.named_parameters() if not re.search("tower|projector", name)]
    assert num_parameters(architecture_of(config, "")) == pytest.approx(sum(sizes), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        **{"qwen": 0.494, "qwen2.5-1.5B": 1.54, "qwen2.5-3B": 3.09, "qwen2.5-7B": 7.62, "qwen2.5-14B": 14.8},
        **{"qwen2.5-32B": 32.8, "qwen2.5-72B": 72.7, "qwen3-0.6B": 0.596, "qwen3-1.7B": 1.72, "qwen3-4B": 4.02},
        **{"qwen3-8B": 8.19, "qwen3-14B": 14.8, "qwen3-32B": 32.8, "qwen3-30B-A3B": 30.5, "qwen3-235B-A22B": 235},
        **{"llama3.1-8B-Instruct": 8.03, "llama3.1-70B-Instruct": 70.6, "llama3.2-1B-Instruct": 1.24},
        **{"llama3.2-3B-Instruct": 3.21, "smollm2": 0.1345, "moonlight": 16, "deepseek-v3": 671, "kimi-k2": 1026},
    }.items(),
)
def test_a_script_has_its_models_published_size(name, billions):
    assert num_parameters(shape_of(name)) / 1e9 == pytest.approx(billions, rel=0.004)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("llama3.2-1B-Instruct", {"rope_scaling.factor": 8}, "has --rotary-scaling-factor 32, but .* 8"),
        ("llama3.2-1B-Instruct", {"rope_scaling": None}, "has --use-rope-scaling"),
        ("deepseek-v3", {"rope_scaling.factor": 4}, "has --rotary-scaling-factor 40, but .* 4"),
        ("qwen3-8B", {"rope_scaling.type": "yarn", "rope_scaling.factor": 4}, "--position-embedding-type rope.* yarn"),
        ("deepseek-v3", {"first_k_dense_replace": 1}, "has --moe-layer-freq"),
        ("qwen3-30B-A3B", {"num_experts_per_tok": 4}, "has --moe-router-topk 8"),
    ],
)
def test_a_script_with_another_scaling_or_other_experts_is_refused(name, overrides, message):
    script = find_script(name)
    model = architecture_of(with_overrides(script.config(), overrides, ""), "")
    with pytest.raises(InputError, match=message):
        check_model_args(script.arguments, model, "script")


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
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(320, 64)}), "the two differ"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(64).to(torch.float8_e4m3fn)}), "fp8_cast"),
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


def test_a_missing_shard_is_named(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    (shard := sorted(folder.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing. model.safetensors.index.json lists it"):
        check_weights(folder, read_architecture(folder))


def test_a_fingerprint_follows_the_weights_and_not_the_place(qwen, other_qwen, copy):
    assert fingerprint(qwen) == fingerprint(copy) != fingerprint(other_qwen)


def test_a_tiktoken_model_is_read_without_running_its_code(tmp_path):
    words = [*(bytes([n]) for n in range(256)), b"12", b"34", b"1234"]
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(w), n) for n, w in enumerate(words))
    )
    added = {"260": {"content": "[EOS]", "special": True}, "261": {"content": "<think>", "special": False}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, "eos_token": "[EOS]"}))
    with pytest.raises(InputError, match="has its pat_str"):
        Tokenizer(tmp_path)
    code = 'raise SystemExit\nclass Theirs:\n    pat_str = "|".join([r"\\p{N}{1,3}", r"[^\\p{N}]+"])'
    (tmp_path / "tokenization_kimi.py").write_text(code)
    ours = Tokenizer(tmp_path)
    assert ours.encode("<think>1234é[EOS]", rendered=True) == [261, 256, ord("3"), ord("4"), *"é".encode(), 260]
    assert (ours.decode([261, 258, *"é".encode(), 259, 260]), ours.stop_tokens) == ("<think>1234é", {260})


def test_every_end_token_of_the_generation_config_stops(copy):
    tiny.edit_json(copy / "generation_config.json", eos_token_id=[7, 8])
    assert Tokenizer(copy).stop_tokens == {tiny.END, 7, 8}
