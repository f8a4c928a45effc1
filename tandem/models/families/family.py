"""What a family's file says, and the blocks that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tandem.models.architecture import Architecture
from tandem.models.fields import Fields

Split = Literal["rows", "columns", "heads", "gated", "vocabulary"]
"""How tensor-parallel ranks share a tensor. With `heads`, each key-value head lies beside the query heads that use it.
With `gated`, a rank has its rows of each part. `vocabulary` is padded first."""


@dataclass(frozen=True)
class Entry:
    """One of Megatron's tensors, by its name in a checkpoint."""

    name: str
    parts: dict[str, str]
    """The Hugging Face tensors that it stacks, each with its `dimensions`. One with a size of 0 doesn't exist."""
    split: Split | None = None
    per_expert: bool = False
    """There is one for each expert, whose number fills the braces."""


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    class_name: str
    read: Callable[[Fields], dict[str, Any]]
    """The fields of Architecture that are not read as Llama's are."""
    attention: tuple[Entry, ...]
    mlp: tuple[Entry, ...]
    experts: tuple[Entry, ...] = ()


def dimensions(model: Architecture) -> dict[str, int]:
    sizes = {
        "hidden": model.hidden_size,
        "vocabulary": model.vocab_size,
        "own_vocabulary": 0 if model.tied_embeddings else model.vocab_size,
        "ffn": model.ffn_size,
        "head": model.head_size,
        "queries": model.num_heads * model.head_size,
        "keys": model.num_kv_heads * model.head_size,
        "attended": model.num_heads * model.value_size,
    }
    if experts := model.experts:
        sizes |= {"experts": experts.number, "expert_ffn": experts.ffn_size, "shared_ffn": experts.shared_size}
    if latent := model.latent:
        sizes |= {
            "query_rank": latent.query_rank,
            "plain_queries": 0 if latent.query_rank else sizes["queries"],
            "kv_rank": latent.kv_rank,
            "kv_rank_and_rope": latent.kv_rank + latent.rope_size,
            "keys_and_values": model.num_heads * (model.head_size - latent.rope_size + latent.value_size),
        }
    return sizes


def swiglu(megatron: str, theirs: str, width: str, *, per_expert: bool = False) -> tuple[Entry, Entry]:
    """An expert is never divided: Tandem's expert tensor-parallel size is 1."""
    gate_and_up = {f"{theirs}.{part}_proj.weight": f"{width} hidden" for part in ("gate", "up")}
    down = {f"{theirs}.down_proj.weight": f"hidden {width}"}
    return (
        Entry(f"{megatron}.linear_fc1.weight", gate_and_up, None if per_expert else "gated", per_expert),
        Entry(f"{megatron}.linear_fc2.weight", down, None if per_expert else "columns", per_expert),
    )


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BEFORE_LAYERS = (Entry("embedding.word_embeddings.weight", {EMBEDDING: "vocabulary hidden"}, "vocabulary"),)
AFTER_LAYERS = (
    Entry("decoder.final_layernorm.weight", {"model.norm.weight": "hidden"}),
    Entry("output_layer.weight", {HEAD: "own_vocabulary hidden"}, "vocabulary"),
)

ATTENTION_OUTPUT = Entry("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": "hidden attended"}, "columns")
ATTENTION = (
    Entry("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": "hidden"}),
    Entry(
        "self_attention.linear_qkv.weight",
        {
            "self_attn.q_proj.weight": "queries hidden",
            "self_attn.k_proj.weight": "keys hidden",
            "self_attn.v_proj.weight": "keys hidden",
        },
        "heads",
    ),
    ATTENTION_OUTPUT,
)
MLP = (
    Entry("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": "hidden"}),
    *swiglu("mlp", "mlp", "ffn"),
)
EXPERTS = (
    Entry("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": "hidden"}),
    Entry("mlp.router.weight", {"mlp.gate.weight": "experts hidden"}),
    *swiglu("mlp.experts.experts", "mlp.experts.{}", "expert_ffn", per_expert=True),
)
