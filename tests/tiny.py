"""Tiny checkpoints saved by transformers, and what transformers computes with them."""

import copy
import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from actors.engine.decoder import by_stored_name
from tandem.chat.tokenizer import CHATML
from tandem.models.config import read_architecture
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
ODD = {"hidden_size": 72, "intermediate_size": 88, "head_dim": 24, "vocab_size": 323, "pad_token_id": None}
WINDOWS = ODD | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
GLM_EXPERTS = EXPERTS | {"n_routed_experts": 4, "routed_scaling_factor": 1.7}
DELTA = ODD | {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 12,
}
DELTA["rope_parameters"] = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
GEMMA = WINDOWS | {"query_pre_attn_scalar": 17, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
IMAGE_WORDS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
IMAGE_IDS = dict(zip(("vision_start", "image", "vision_end", "video"), range(259, 263), strict=True))
QWEN_VISION = {f"{name}_token_id": token for name, token in IMAGE_IDS.items()}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
SIGLIP = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 16, "patch_size": 4, "vision_use_head": False}
MODELS |= {
    "mistral": ODD | {"family": "mistral", "sliding_window": 7, "num_key_value_heads": 1},
    "glm4": ODD | {"family": "glm4", "tie_word_embeddings": False},
    "glm4_moe": ODD | GLM_EXPERTS | {"family": "glm4_moe", "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": DEEPSEEK | GLM_EXPERTS | {"family": "glm4_moe_lite", "q_lora_rank": 32, "num_hidden_layers": 2},
    "gemma3_text": GEMMA | {"family": "gemma3_text"},
    "gemma3": GEMMA | {"family": "gemma3", "outer": {"vision_config": SIGLIP, "mm_tokens_per_image": 4}},
    "olmo3": WINDOWS | {"family": "olmo3", "rope_scaling": YARN, "tie_word_embeddings": False},
    "gpt_oss": WINDOWS
    | {"family": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
    | {"rope_parameters": YARN | {"truncate": False}, "tie_word_embeddings": False},
    "qwen3_5": DELTA
    | {"family": "qwen3_5"}
    | {"outer": QWEN_VISION | {"vision_config": QWEN_TOWER | {"out_hidden_size": 72, "num_position_embeddings": 16}}},
    "qwen3_5_moe": DELTA
    | EXPERTS
    | {"family": "qwen3_5_moe_text", "num_experts": 4, "shared_expert_intermediate_size": 24},
}
NEWER = list(MODELS)[list(MODELS).index("mistral") :]
"""The families whose layers have windows, sinks, further norms, partial RoPE or a recurrence, and their kin."""
WITHOUT_FAMILY = {
    "gpt_neox": {"family": "gpt_neox", "tie_word_embeddings": False},
    "phi3": {"family": "phi3", "pad_token_id": None, "sliding_window": 7},
    "gemma2": ODD | {"family": "gemma2", "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "mixtral": {"family": "mixtral", "num_local_experts": 3},
    "gpt2": {"family": "gpt2"},
    "qwen3_next": DELTA
    | EXPERTS
    | {"family": "qwen3_next", "rope_parameters": None, "num_experts": 4, "shared_expert_intermediate_size": 24},
    "qwen2_5_vl": {"family": "qwen2_5_vl", "rope_parameters": {"rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    | {"outer": QWEN_VISION | {"vision_config": QWEN_TOWER | {"out_hidden_size": 64, "fullatt_block_indexes": [0]}}},
}
WITH_IMAGES = CHATML.replace(
    "{{ m['content'] }}",
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}",
)
IMAGE_PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
IMAGE_PROCESSOR["size"] = {"shortest_edge": 64, "longest_edge": 4096}


def save_tokenizer(folder, *, adds_bos=False, template=CHATML, more=()):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(special + alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*special, *more])
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    padding = {"pad_token": special[0]} if more else {}  # SGLang's processor of images pads.
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[0], eos_token=special[END], chat_template=template, **padding
    ).save_pretrained(folder)


def save_model(folder, family="qwen2", seed=0, dtype=torch.float32, shard_size="1GB", outer=None, **overrides):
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
    settings = copy.deepcopy(settings | overrides)
    if outer:
        settings = {"text_config": settings, "tie_word_embeddings": settings["tie_word_embeddings"], **outer}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = auto_class(config).from_config(config)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:  # Norms of 1 and biases of 0 would hide a mix-up.
            tensor += 0.2 * torch.randn_like(tensor)
    for parameter in model.parameters():  # The experts' bias is a buffer, and stays float32.
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    takes_images = outer and "vision_start_token_id" in outer
    save_tokenizer(folder, **{"template": WITH_IMAGES, "more": IMAGE_WORDS} if takes_images else {})
    if takes_images:
        (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))
    return folder


def save_mxfp4(folder):
    """Saves a gpt-oss whose experts are random numbers of 4 bits."""
    save_model(folder, dtype=torch.bfloat16, **MODELS["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96})
    tensors = {name: each.clone() for name, each in stored(folder).items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def auto_class(config):
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


def by_stored(reference, tensors):
    """Gives tensors that are named like the parameters of transformers' model the names in its files."""
    return by_stored_name(tensors, read_architecture(Path(reference.name_or_path)))


def gradients(reference):
    """Parameters that took no part are left out."""
    return by_stored(
        reference, {name: each.grad for name, each in reference.named_parameters() if each.grad is not None}
    )


def tolerance(name, usual=1e-4):
    """The gradient of Gated DeltaNet's decay rounds badly: transformers' own moves by 6e-5 with its chunk size."""
    return 1e-3 if name.endswith(("A_log", "dt_bias", "in_proj_a.weight")) else usual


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
