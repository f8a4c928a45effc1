"""Tiny checkpoints saved by transformers, and what transformers computes with them."""

import json

import numpy as np
import tokenizers
import torch
import transformers

from tandem.sample import Sample

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 320
END = 2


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
        transformers.AutoConfig.for_model(family, **settings | overrides)
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms of 1 and biases of 0 would hide a mix-up.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logprobs(model, prompt, response, temperature=1.0):
    """Of one sequence on its own, with no packing and no cache."""
    tokens = torch.tensor([[*map(int, prompt), *map(int, response)]])
    logits = model(tokens).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0]


def grpo_loss(model, samples, temperature=1.0, average="sample"):
    """GRPO as its paper writes it, for one on-policy step."""
    scored = [each for each in samples if each.reward is not None]
    terms = []
    for each in scored:
        rewards = np.array([other.reward for other in scored if other.group == each.group])
        advantage = (each.reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-6) if len(rewards) > 1 else 0.0
        new = logprobs(model, each.prompt_tokens, each.response_tokens, temperature)
        terms.append(-advantage * (new - new.detach()).exp())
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
