"""The kinds of attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tandem.models.layers.kind import Dimensions, Kind
from tandem.models.rope import Rope
from tandem.models.rule import Role, Rule, Shape, Split


@dataclass(frozen=True, kw_only=True)
class Attention(Kind):
    """Causal attention. Unless a subclass says otherwise, it is softmax attention with RoPE."""

    window: int | None = None
    """With a sliding window, a token attends to so many tokens, counting itself."""
    rope: Rope | None = None
    """Its RoPE, if that is not the model's."""
    sinks: bool = False
    """Whether each head has a learned logit that takes part in the softmax, and has no value."""
    scale: float | None = None
    """The factor of the logits, if that is not 1 over the root of the head size."""

    def rope_in(self, model: Dimensions) -> Rope:
        return self.rope or model.rope

    def scale_in(self, model: Dimensions) -> float:
        return (self.scale or model.head_size**-0.5) * self.yarn_factors(model)[1] ** 2

    def flops_per_pair(self, model: Dimensions) -> int:
        """The forward cost of one query attending to one key, over all heads."""
        return 2 * model.num_heads * (model.head_size + model.value_size)

    def cached_per_token(self, model: Dimensions, engine: str, tp: int) -> int:
        """The numbers in the KV cache of each of a server's `tp` GPUs. A window is not counted as a saving."""
        return 2 * max(1, model.num_kv_heads // tp) * max(model.head_size, model.value_size)

    def state_bytes(self, tp: int) -> int:
        """What each of a server's `tp` GPUs keeps for a sequence, however long that is."""
        return 0

    def yarn_factors(self, model: Dimensions) -> tuple[float, float]:
        """What YaRN multiplies the rotated numbers by, and what it multiplies whole queries and keys by."""
        magnitude = self.rope_in(model).magnitude
        return (1, magnitude) if model.rope_size == model.head_size else (magnitude, 1)

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        heads = ((1 + self.sinks) * model.num_heads + cp * model.num_kv_heads) * (model.head_size + model.value_size)
        return 2 * model.hidden_size, heads + 6 * model.num_heads  # The last term is the float32 statistics.


@dataclass(frozen=True)
class GroupedQueryAttention(Attention):
    """Llama's attention, with what other families add to it."""

    qkv_bias: bool = False
    qk_norm: bool = False
    """Whether queries and keys have a norm."""
    norm_spans_heads: bool = False
    """Whether that is one norm over all heads, in place of one within each."""
    output_bias: bool = False
    gated: bool = False
    """Whether each query head is followed by a gate, whose sigmoid scales the head's output."""
    interleaved: bool = False
    """Whether RoPE pairs neighbouring numbers, in place of one from each half."""

    @property
    def needs_sequence_parallel(self) -> str | None:
        return "a norm over all heads" if self.norm_spans_heads else None

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        heads = {"q": model.num_heads * (1 + self.gated), "k": model.num_kv_heads, "v": model.num_kv_heads}

        def qkv(tensor: str, *columns: int) -> Rule:
            parts = {f"self_attn.{x}_proj.{tensor}": (heads[x] * model.head_size, *columns) for x in "qkv"}
            role: Role = "linear" if columns else "weight"
            return Rule(f"self_attention.linear_qkv.{tensor}", parts, "heads", model.num_kv_heads, role=role)

        yield from model.norm_rules("self_attention.linear_qkv.layer_norm_weight", model.norms.before_attention)
        yield qkv("weight", model.hidden_size)
        yield _output(model)
        if self.qkv_bias:
            yield qkv("bias")
        for x in "qk" * self.qk_norm:
            size = model.head_size * (heads[x] if self.norm_spans_heads else 1)
            yield _rule(f"{x}_layernorm.weight", f"{x}_norm", (size,))
        if self.output_bias:
            yield Rule("self_attention.linear_proj.bias", {"self_attn.o_proj.bias": (model.hidden_size,)})
        if self.sinks:
            yield Rule("self_attention.sinks", {"self_attn.sinks": (model.num_heads,)}, "rows")

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        by_token, by_head = super().saved_per_token(model, cp)
        copies = 3 if self.norm_spans_heads else self.qk_norm * (1 + model.norms.zero_centered)
        heads = copies * (model.num_heads + model.num_kv_heads) + 2 * self.gated * model.num_heads
        return by_token, by_head + heads * model.head_size

    def sglang_fusions(self) -> dict[str, str]:
        return {r"\.[qkv]_proj\.": ".qkv_proj."}

    def megatron_config(self, model: Dimensions) -> dict[str, Any]:
        return {"add_qkv_bias": self.qkv_bias, "qk_layernorm": self.qk_norm, "attention_output_gate": self.gated}

    def model_args(self, model: Dimensions) -> dict[str, Any]:
        rotary = {"--rotary-percent": model.rope_size / model.head_size, "--rotary-interleaved": self.interleaved}
        return super().model_args(model) | rotary | {"--softmax-type": "learnable" if self.sinks else "vanilla"}


@dataclass(frozen=True)
class LatentAttention(Attention):
    """DeepSeek's multi-head latent attention (MLA). `query_rank` is 0 if queries are not compressed."""

    query_rank: int
    kv_rank: int

    @property
    def needs_sequence_parallel(self) -> str:
        return "latent attention"

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        hidden, queries, rank = model.hidden_size, model.num_heads * model.head_size, self.query_rank
        keys_and_values = model.num_heads * (model.head_size - model.rope_size + model.value_size)
        yield from model.norm_rules("input_layernorm.weight", model.norms.before_attention)
        if rank:
            yield _rule("linear_q_down_proj.weight", "q_a_proj", (rank, hidden))
        else:
            yield _rule("linear_q_proj.weight", "q_proj", (queries, hidden), "rows")
        yield _rule("linear_kv_down_proj.weight", "kv_a_proj_with_mqa", (self.kv_rank + model.rope_size, hidden))
        if rank:
            yield _rule("linear_q_up_proj.layer_norm_weight", "q_a_layernorm", (rank,))
            yield _rule("linear_q_up_proj.weight", "q_b_proj", (queries, rank), "rows")
        yield _rule("linear_kv_up_proj.layer_norm_weight", "kv_a_layernorm", (self.kv_rank,))
        yield _rule("linear_kv_up_proj.weight", "kv_b_proj", (keys_and_values, self.kv_rank), "rows")
        yield _output(model)

    def cached_per_token(self, model: Dimensions, engine: str, tp: int) -> int:
        """Each of SGLang's ranks keeps the whole latent. The embedded engine keeps the heads that are made from it."""
        return self.kv_rank + model.rope_size if engine == "sglang" else super().cached_per_token(model, engine, tp)

    def yarn_factors(self, model: Dimensions) -> tuple[float, float]:
        return model.rope.magnitude, model.rope.all_dim_magnitude

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        by_token, by_head = super().saved_per_token(model, cp)
        return by_token + 2 * (self.query_rank + self.kv_rank), by_head

    def sglang_fusions(self) -> dict[str, str]:
        return {r"\.(q_a_proj|kv_a_proj_with_mqa)\.": ".fused_qkv_a_proj_with_mqa."} if self.query_rank else {}

    def tp_sizes(self, model: Dimensions) -> dict[str, int]:
        return {f"latent size {size}": size for size in (self.query_rank, self.kv_rank + model.rope_size)}

    def megatron_config(self, model: Dimensions) -> dict[str, Any]:
        return {
            "multi_latent_attention": True,
            "qk_layernorm": True,
            "q_lora_rank": self.query_rank or None,
            "kv_lora_rank": self.kv_rank,
            "qk_head_dim": model.head_size - model.rope_size,
            "qk_pos_emb_head_dim": model.rope_size,
            "v_head_dim": model.value_size,
        }

    def model_args(self, model: Dimensions) -> dict[str, Any]:
        mscales = {"--mscale": model.rope.mscales[0] or 1, "--mscale-all-dim": model.rope.mscales[1] or 1}
        return super().model_args(model) | mscales | {"--position-embedding-type": "rope"}


def _rule(megatron: str, hugging_face: str, shape: Shape, split: Split | None = None) -> Rule:
    parts = {f"self_attn.{hugging_face}.weight": shape}
    return Rule(f"self_attention.{megatron}", parts, split, role="linear" if len(shape) == 2 else "weight")


def _output(model: Dimensions) -> Rule:
    return _rule("linear_proj.weight", "o_proj", (model.hidden_size, model.num_heads * model.value_size), "columns")
