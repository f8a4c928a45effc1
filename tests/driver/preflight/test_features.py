"""What a model's architecture can't do together with a run's other settings."""

import pytest

from tandem.models.config import architecture_of
from tandem.models.served import config_overrides
from tandem.system.text import read_json
from tests import pictures, tiny
from tests.commands import flags, write_lines

SGLANG = {"rollout.engine": "sglang", "cluster.hardware": "H100", "rollout.max_tokens": 8}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mistral", SGLANG, "SGLang ignores this model's sliding window of 7 tokens"),
        ("olmo3", SGLANG, "SGLang gives all layers one rope_theta"),
        ("gemma3_text", SGLANG | {"override.tie_word_embeddings": "false", "random_weights": True}, "is not tied"),
        ("gemma3", {"trainer.train_vision": True}, "takes images only with --override.use_transformers true"),
        ("qwen3_5", {"trainer.train_vision": True, "lora.rank": 2}, "can't go with LoRA"),
        ("qwen3_5", {"trainer.cp": 2}, "can't split Gated DeltaNet"),
        ("mixtral", {"algorithm.router_loss": 0.01}, "trains through transformers' module"),
        ("phi3", {"trainer.tp": 2}, "with data parallelism only"),
    ],
)
def test_it_is_refused_before_the_run(name, settings, message, models, tandem):
    code, _, errors = tandem("run", "--dry-run", *flags({"model": models(name), "rollout.max_tokens": 8} | settings))
    assert (code, message in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("olmo3", {"rope_scaling": tiny.YARN | {"rope_theta": 10000}}),
        ("qwen3_5", {"text_config": {"full_attention_interval": 2}}),
        ("gemma3", {}),
        ("gpt_oss", {}),
    ],
)
def test_sglang_is_told_what_it_would_not_find_in_a_config_that_transformers_saved(name, expected, models):
    config = read_json(models(name) / "config.json")
    assert config_overrides(architecture_of(config, name), config) == expected


@pytest.mark.parametrize(
    ("model", "row", "code", "message"),
    [
        ("mistral-7B", {"images": ["0.png"]}, 2, "line 1: the row has an image, but MistralForCausalLM takes no"),
        ("qwen3_5", {"file": "0.png"}, 0, "give --data.images_key file"),
        ("qwen3_5", {"prompt": "<image>?", "images": []}, 0, "the prompt has <image>, but the row has no image"),
    ],
)
def test_images_that_the_model_would_not_see_are_named(model, row, code, message, models, tandem, tmp_path):
    pictures.picture(24, 16).save(tmp_path / "0.png")
    settings = {"model": models(model) if model in tiny.MODELS else model, "cluster.hardware": "H100"}
    settings |= {"data.train": write_lines(tmp_path / "rows.jsonl", [{"prompt": "What?", "label": "1"} | row])}
    found, *printed = tandem("run", "--dry-run", *flags(settings | {"rollout.max_tokens": 8, "reward.name": "f1"}))
    assert (found, message in "".join(printed)) == (code, True), printed


def test_tandem_data_lists_each_row_with_a_bad_image(models, tandem, tmp_path):
    pictures.picture(24, 16).save(tmp_path / "1.png")
    rows = [{"prompt": "What?", "label": "1", "images": [f"{number}.png"]} for number in range(3)]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    code, _, errors = tandem("data", file, "--model", models("qwen3_5"), "--rollout.max_tokens", 8)
    assert (code, [f"line {number}:" in errors for number in (1, 2, 3)]) == (2, [True, False, True])
