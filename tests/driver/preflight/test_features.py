"""What a model's architecture can't do together with a run's other settings."""

import pytest

from tandem.models.config import architecture_of
from tandem.models.served import config_overrides
from tandem.system.text import read_json
from tests import tiny
from tests.commands import flags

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
