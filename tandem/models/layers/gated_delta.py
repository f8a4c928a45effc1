"""Gated DeltaNet, the linear attention of Qwen3.5."""

from collections.abc import Iterator
from dataclasses import dataclass

from tandem.models.layers.attention import Attention
from tandem.models.layers.kind import Dimensions
from tandem.models.rule import Rule, Shape

CHUNK = 64
"""The kernels keep the state once in so many tokens."""


@dataclass(frozen=True)
class GatedDeltaNet(Attention):
    """A short convolution, and then a recurrence whose state is a matrix for each value head. It has no RoPE."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @property
    def needs_sequence_parallel(self) -> str:
        return "Gated DeltaNet"

    @property
    def sections(self) -> tuple[int, int, int]:
        """The numbers of queries, keys and values."""
        keys = self.num_key_heads * self.key_size
        return keys, keys, self.num_value_heads * self.value_size

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        hidden, heads, sections = model.hidden_size, self.num_value_heads, self.sections
        rows = {"qkv": sum(sections), "z": sections[2], "b": heads, "a": heads}
        inputs: dict[str, Shape] = {f"linear_attn.in_proj_{x}.weight": (size, hidden) for x, size in rows.items()}
        convolution: dict[str, Shape] = {"linear_attn.conv1d.weight": (sum(sections), 1, self.conv_size)}
        output: dict[str, Shape] = {"linear_attn.out_proj.weight": (hidden, sections[2])}
        yield from model.norm_rules("input_layernorm.weight", model.norms.before_attention)
        yield Rule("self_attention.in_proj.weight", inputs, "gated", role="linear", first_sections=sections)
        yield Rule("self_attention.conv1d", convolution, "gated", first_sections=sections)
        yield from (Rule(f"self_attention.{x}", {f"linear_attn.{x}": (heads,)}, "rows") for x in ("A_log", "dt_bias"))
        yield Rule("self_attention.out_norm", {"linear_attn.norm.weight": (self.value_size,)})
        yield Rule("self_attention.out_proj.weight", output, "columns", role="linear")

    def flops_per_token(self, model: Dimensions) -> int:
        """The state is read twice and written once."""
        return super().flops_per_token(model) + 6 * self.sections[2] * self.key_size

    def flops_per_pair(self, model: Dimensions) -> int:
        return 0

    def cached_per_token(self, model: Dimensions, engine: str, tp: int) -> int:
        return 0

    def state_bytes(self, tp: int) -> int:
        return 4 * (self.sections[2] * self.key_size + sum(self.sections) * self.conv_size) // tp

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        by_head = self.num_value_heads * (2 * self.key_size + CHUNK)
        return 2 * model.hidden_size, 4 * sum(self.sections) + 7 * self.sections[2] + 2 * by_head

    def sglang_fusions(self) -> dict[str, str]:
        return {r"in_proj_(qkv|z)\.": "in_proj_qkvz.", r"in_proj_[ab]\.": "in_proj_ba."}

    def tp_sizes(self, model: Dimensions) -> dict[str, int]:
        return {f"{self.num_key_heads} key heads of Gated DeltaNet": self.num_key_heads}

    def model_args(self, model: Dimensions) -> dict[str, int]:
        return {
            "--linear-num-key-heads": self.num_key_heads,
            "--linear-num-value-heads": self.num_value_heads,
            "--linear-key-head-dim": self.key_size,
            "--linear-value-head-dim": self.value_size,
            "--linear-conv-kernel-dim": self.conv_size,
        }
