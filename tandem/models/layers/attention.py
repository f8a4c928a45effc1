"""The kinds of attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tandem.models.layers.kind import Dimensions, Kind
from tandem.models.rope import Rope
from tandem.models.rule import Rule, Shape, Split


class Attention(Kind):
    """Causal softmax attention with RoPE. The subclasses differ in how they make queries, keys and values."""

    def flops_per_pair(self, model: Dimensions) -> int:
        """The forward cost of one query attending to one key, over all heads."""
        return 2 * model.num_heads * (model.head_size + model.value_size)

    def cached_per_token(self, model: Dimensions, engine: str, tp: int) -> int:
        """The numbers in the KV cache of each of a server's `tp` GPUs."""
        return 2 * max(1, model.num_kv_heads // tp) * max(model.head_size, model.value_size)

    def yarn_factors(self, rope: Rope) -> tuple[float, float]:
        """What YaRN multiplies the rotated numbers by, and what it multiplies whole queries and keys by."""
        return 1, rope.magnitude

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        heads = (model.num_heads + cp * model.num_kv_heads) * (model.head_size + model.value_size)
        return 2 * model.hidden_size, heads + 6 * model.num_heads  # The last term is the float32 statistics.


@dataclass(frozen=True)
class GroupedQueryAttention(Attention):
    """Llama's attention. Qwen2 adds a bias to queries, keys and values, and Qwen3 a norm to each query and key head."""

    qkv_bias: bool = False
    qk_norm: bool = False

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        heads = {"q": model.num_heads, "k": model.num_kv_heads, "v": model.num_kv_heads}

        def qkv(tensor: str, *columns: int) -> Rule:
            parts = {f"self_attn.{x}_proj.{tensor}": (heads[x] * model.head_size, *columns) for x in "qkv"}
            return Rule(f"self_attention.linear_qkv.{tensor}", parts, "heads", model.num_kv_heads)

        yield Rule("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": (model.hidden_size,)})
        yield qkv("weight", model.hidden_size)
        yield _output(model)
        if self.qkv_bias:
            yield qkv("bias")
        if self.qk_norm:
            yield from (_rule(f"{x}_layernorm.weight", f"{x}_norm", (model.head_size,)) for x in "qk")

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        by_token, by_head = super().saved_per_token(model, cp)
        return by_token, by_head + self.qk_norm * (model.num_heads + model.num_kv_heads) * model.head_size

    def sglang_fusions(self) -> dict[str, str]:
        return {r"\.[qkv]_proj\.": ".qkv_proj."}

    def megatron_config(self, model: Dimensions) -> dict[str, Any]:
        return {"add_qkv_bias": self.qkv_bias, "qk_layernorm": self.qk_norm}


@dataclass(frozen=True)
class LatentAttention(Attention):
    """DeepSeek's multi-head latent attention (MLA). `query_rank` is 0 if queries are not compressed."""

    query_rank: int
    kv_rank: int
    needs_sequence_parallel = True

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        hidden, queries, rank = model.hidden_size, model.num_heads * model.head_size, self.query_rank
        keys_and_values = model.num_heads * (model.head_size - model.rope_size + model.value_size)
        yield Rule("input_layernorm.weight", {"input_layernorm.weight": (hidden,)})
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

    def yarn_factors(self, rope: Rope) -> tuple[float, float]:
        return rope.magnitude, rope.all_dim_magnitude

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
    return Rule(f"self_attention.{megatron}", {f"self_attn.{hugging_face}.weight": shape}, split)


def _output(model: Dimensions) -> Rule:
    return _rule("linear_proj.weight", "o_proj", (model.hidden_size, model.num_heads * model.value_size), "columns")
