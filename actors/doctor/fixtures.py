"""Makes what the checks run on: a model with random weights, a trainer for it, and batches."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from actors.compute.device import Compute
from actors.trainer.trainer import StepSettings, Trainer
from actors.weights.files import read_tensor
from actors.weights.mapping import join
from tandem.algorithms.presets import Algorithm
from tandem.chat.tokenizer import write_byte_tokenizer
from tandem.config.schema import OptimizerConfig
from tandem.models.config import read_architecture
from tandem.models.weights import check_weights
from tandem.planner.parallelism import Parallelism
from tandem.sample import Sample, Tokens

QWEN_HALF_B = {"num_hidden_layers": 24, "hidden_size": 896, "intermediate_size": 4864, "vocab_size": 151936}
QWEN_HALF_B |= {"num_attention_heads": 14, "num_key_value_heads": 2}
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 320}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SPARSE = {
    "qwen3_moe": TINY | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 32},
    "deepseek_v3": TINY
    | {"n_routed_experts": 16, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 32, "kv_lora_rank": 32},
}
GROUP_SIZE = 8
ROUTER_LOGITS = 3
"""The standard deviation of a router's logits."""


def save_model(folder: Path, sizes: dict[str, Any], family: str = "qwen2") -> Path:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=True, eos_token_id=0, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):  # A default router weighs all experts alike, which would hide its faults.
            torch.nn.init.normal_(weight, std=ROUTER_LOGITS / weight.shape[1] ** 0.5)
    model.save_pretrained(folder)
    write_byte_tokenizer(folder, config.vocab_size)
    return folder


def make_trainer(folder: Path, compute: Compute, lr: float = 1e-4) -> Trainer:
    settings = StepSettings(Algorithm(), temperature=1, token_budget=4096, skip_zero_advantage=True, total_steps=1)
    optimizer = OptimizerConfig(lr=lr, clip_grad=1e9)
    trainer = Trainer(read_architecture(folder), compute, Parallelism(), optimizer, settings)
    load_model(trainer, folder)
    return trainer


def load_model(trainer: Trainer, folder: Path) -> None:
    """Loads the weights straight from the Hugging Face files, without a conversion."""
    stored = check_weights(folder, trainer.policy.architecture)
    models = [each.model for roles in (trainer.trained, trainer.frozen) for each in roles.values()]
    for rule, held in (each for model in models for each in model.held.items()):
        if rule.parts.keys() <= stored.keys():
            held.fill(join(rule, [read_tensor(stored[name]) for name in rule.parts]))
    for each in trainer.trained.values():
        each.optimizer.megatron.reload_model_params()


def random_tokens(length: int, seed: int) -> Tokens:
    return np.random.default_rng(seed).integers(1, TINY["vocab_size"], length, dtype=np.int32)


def make_batch(num_groups: int, length: int) -> list[Sample]:
    """Makes groups of samples with uneven lengths, whose rewards alternate between 0 and 1."""
    prompts = [random_tokens(length + group, group) for group in range(num_groups)]
    return [
        Sample.of_tokens(prompt, random_tokens(length - n, 1000 * (group + 1) + n), group, group, reward=n % 2)
        for group, prompt in enumerate(prompts)
        for n in range(GROUP_SIZE)
    ]
