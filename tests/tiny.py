"""Tiny checkpoints saved by transformers, and what transformers computes with them."""

import copy
import json

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from tandem.chat.tokenizer import CHATML
from tandem.models.families.deepseek_v3 import AS_PUBLISHED
from tandem.sample import Sample

VOCABULARY = 320
END = 2

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "tie_word_embeddings": False}
DEEPSEEK = EXPERTS | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 8}
DEEPSEEK |= {
    **AS_PUBLISHED,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
MODELS = {
    "qwen": {"family": "qwen2"},
    # It differs from `qwen` in all that it can: untied, sharded, with its own head size and Llama 3's RoPE.
    "llama": {"family": "llama", "shard_size": "100KB", "tie_word_embeddings": False, "head_dim": 32}
    | {"num_key_value_heads": 1, "max_position_embeddings": 16384}
    | {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 128}},
    "qwen3": {"family": "qwen3", "head_dim": 32, "num_hidden_layers": 3, "vocab_size": 100, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"family": "qwen3_moe", "head_dim": 16, "num_experts": 4, "norm_topk_prob": True},
    "patchy_moe": EXPERTS | {"family": "qwen3_moe", "num_experts": 4, "decoder_sparse_step": 2},
    "deepseek": DEEPSEEK
    | {"family": "deepseek_v3", "q_lora_rank": 32, "n_group": 4, "topk_group": 2}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "moonlight": DEEPSEEK
    | {"family": "deepseek_v3", "q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}
    | {"rms_norm_eps": 1e-2, "norm_topk_prob": False},
}


def save_tokenizer(folder, *, adds_bos=False, template=CHATML):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(special + alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[0], eos_token=special[END], chat_template=template
    ).save_pretrained(folder)


def save_model(folder, family="qwen2", seed=0, dtype=torch.float32, shard_size="1GB", **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": END,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **copy.deepcopy(settings | overrides))
    )
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:  # Norms of 1 and biases of 0 would hide a mix-up.
            tensor += 0.2 * torch.randn_like(tensor)
    for parameter in model.parameters():  # The experts' bias is a buffer, and stays float32.
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def stored(folder):
    """Every tensor of its files, as safetensors reads them."""
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def logprobs(model, prompt, response, temperature=1.0):
    """Of one sequence on its own, with no packing and no cache."""
    tokens = torch.tensor([[*map(int, prompt), *map(int, response)]])
    logits = model(tokens).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0]


def grpo_loss(model, samples, temperature=1.0, average="sample", tis=None):
    """GRPO as its paper writes it, for one update. `tis` caps the weight for a token that older weights sampled."""
    scored = [each for each in samples if each.reward is not None]
    terms = []
    for each in scored:
        rewards = np.array([other.reward for other in scored if other.group == each.group])
        advantage = (each.reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-6) if len(rewards) > 1 else 0.0
        new = logprobs(model, each.prompt_tokens, each.response_tokens, temperature)
        weight = (new.detach() - torch.tensor(each.logprobs)).exp().clamp(max=tis) if tis else 1
        terms.append(-advantage * weight * (new - new.detach()).exp())
    return torch.cat(terms).mean() if average == "token" else torch.stack([term.mean() for term in terms]).mean()


def sample(group=0, prompt=(5, 6), response=(7,), reward=None, **fields):
    defaults = {"row": group, "prompt": "", "response": "", "finish_reason": "stop", "weight_version": "1.0"}
    defaults["logprobs"] = np.zeros(len(response), np.float32)
    defaults["response"] = fields.pop("text", "")
    return Sample(
        group=group,
        prompt_tokens=np.array(prompt, np.int32),
        response_tokens=np.array(response, np.int32),
        reward=reward,
        **defaults | fields,
    )
