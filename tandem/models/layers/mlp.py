"""The kinds of MLP."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tandem.models.layers.kind import Dimensions, Kind
from tandem.models.rule import Rule, Shape

EXPERT_BIAS = "e_score_correction_bias"
ROUTE_NUMBERS = 32
"""The size of the indices and weights that take a token to one of its experts, counted in 2-byte numbers."""


@dataclass(frozen=True)
class DenseMlp(Kind):
    """Llama's gated MLP."""

    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    stored_fused: bool = False
    """Whether its files have one `gate_up_proj`."""

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        hidden, size = model.hidden_size, model.ffn_size
        first, second = _swiglu("mlp", "mlp", hidden, size)
        if self.stored_fused:
            first = replace(first, parts={"mlp.gate_up_proj.weight": (2 * size, hidden)}, first_sections=(size, size))
        yield from (*model.norm_rules("mlp.linear_fc1.layer_norm_weight", model.norms.before_mlp), first, second)

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        return 2 * model.hidden_size, (3 if self.activation == "silu" else 5) * model.ffn_size

    def sglang_fusions(self) -> dict[str, str]:
        return {r"\.(gate|up)_proj\.": ".gate_up_proj."}

    def tp_sizes(self, model: Dimensions) -> dict[str, int]:
        return {f"MLP of size {model.ffn_size}": model.ffn_size}

    def model_args(self, model: Dimensions) -> dict[str, Any]:
        return {"--swiglu": self.activation == "silu"}


@dataclass(frozen=True)
class Experts(Kind):
    """A mixture of SwiGLU experts."""

    number: int
    per_token: int
    ffn_size: int
    normalized: bool
    """The weights of a token's experts are scaled to add up to 1."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False
    """A stored bias is added to the scores to choose the experts, but not to weight them."""
    scale: float = 1.0
    num_groups: int = 1
    groups_per_token: int = 1
    shared_size: int = 0
    """The size of the shared expert, which every token also passes through."""
    shared_gate: bool = False
    """Whether a sigmoid gate scales the shared expert's output."""

    @property
    def needs_sequence_parallel(self) -> str:
        return "experts"

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        hidden = model.hidden_size
        yield from model.norm_rules("pre_mlp_layernorm.weight", model.norms.before_mlp)
        yield Rule("mlp.router.weight", {"mlp.gate.weight": (self.number, hidden)})
        experts = [(f"mlp.experts.{number}", hidden, self.ffn_size, number) for number in range(self.number)]
        for same_name in zip(*(_swiglu("mlp.experts.experts", *each) for each in experts), strict=True):
            yield from same_name
        if self.biased:
            yield Rule("mlp.router.expert_bias", {f"mlp.gate.{EXPERT_BIAS}": (self.number,)}, role="buffer")
        if self.shared_size:
            stored = "mlp.shared_expert" if self.shared_gate else "mlp.shared_experts"
            yield from _swiglu("mlp.shared_experts", stored, hidden, self.shared_size)
        if self.shared_gate:
            yield Rule("mlp.shared_experts.gate_weight", {"mlp.shared_expert_gate.weight": (1, hidden)})

    def flops_per_token(self, model: Dimensions) -> int:
        return 2 * model.hidden_size * (self.number + 3 * (self.per_token * self.ffn_size + self.shared_size))

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        """It assumes that the experts are evenly loaded."""
        routed = self.per_token * (model.hidden_size + 3 * self.ffn_size + ROUTE_NUMBERS)
        return (2 + self.shared_gate) * model.hidden_size + routed + 2 * self.number, 3 * self.shared_size

    def sglang_fusions(self) -> dict[str, str]:
        return {
            r"experts\.\d+\.(gate|up)_proj\.weight": "experts.w13_weight",
            r"experts\.\d+\.down_proj\.weight": "experts.w2_weight",
        } | DenseMlp().sglang_fusions()

    def tp_sizes(self, model: Dimensions) -> dict[str, int]:
        return {f"shared expert of size {self.shared_size}": self.shared_size}

    def megatron_config(self, model: Dimensions) -> dict[str, Any]:
        """Only enough for Megatron to treat these layers as MoE, since our own module computes them."""
        return {"num_moe_experts": self.number, "moe_ffn_hidden_size": self.ffn_size}

    def model_args(self, model: Dimensions) -> dict[str, Any]:
        return {
            "--num-experts": self.number,
            "--moe-shared-expert-gate": self.shared_gate,
            "--moe-ffn-hidden-size": self.ffn_size,
            "--moe-shared-expert-intermediate-size": self.shared_size or None,
            "--moe-router-topk": self.per_token,
            "--moe-router-score-function": self.score,
            "--moe-router-pre-softmax": self.score == "sigmoid" or not self.normalized,
            "--moe-router-enable-expert-bias": self.biased,
            "--moe-router-topk-scaling-factor": self.scale,
            "--moe-router-num-groups": self.num_groups,
            "--moe-router-group-topk": self.groups_per_token,
        }


@dataclass(frozen=True, kw_only=True)
class ClampedExperts(Experts):
    """gpt-oss's experts. They and their router have biases, and their gates and ups are interleaved and clamped.

    Its files stack the experts in one tensor, with a row for each input, and the trainer holds them in that form.
    """

    alpha: float
    limit: float

    def rules(self, model: Dimensions) -> Iterator[Rule]:
        hidden, number, size = model.hidden_size, self.number, self.ffn_size
        yield from model.norm_rules("pre_mlp_layernorm.weight", model.norms.before_mlp)
        yield Rule("mlp.router.weight", {"mlp.router.weight": (number, hidden)})
        yield Rule("mlp.router.bias", {"mlp.router.bias": (number,)})
        for ours, theirs, inputs, outputs in (("fc1", "gate_up", hidden, 2 * size), ("fc2", "down", size, hidden)):
            ours, theirs = f"mlp.linear_{ours}", f"mlp.experts.{theirs}_proj"
            yield Rule(f"{ours}.weight", {theirs: (number, inputs, outputs)}, "experts")
            yield Rule(f"{ours}.bias", {f"{theirs}_bias": (number, outputs)}, "experts")

    def saved_per_token(self, model: Dimensions, cp: int) -> tuple[int, int]:
        by_token, by_head = super().saved_per_token(model, cp)
        return by_token + 2 * self.per_token * self.number, by_head

    def model_args(self, model: Dimensions) -> dict[str, Any]:
        return super().model_args(model) | {"--swiglu": False, "--activation-func-clamp-value": self.limit}


def _swiglu(megatron: str, hugging_face: str, hidden: int, size: int, expert: int | None = None) -> tuple[Rule, Rule]:
    """An expert is never split, since Tandem's expert tensor-parallel size is 1."""
    gate_and_up: dict[str, Shape] = {f"{hugging_face}.{part}_proj.weight": (size, hidden) for part in ("gate", "up")}
    down: dict[str, Shape] = {f"{hugging_face}.down_proj.weight": (hidden, size)}
    return (
        Rule(
            f"{megatron}.linear_fc1.weight",
            gate_and_up,
            "gated" if expert is None else None,
            expert=expert,
            role="linear",
        ),
        Rule(
            f"{megatron}.linear_fc2.weight", down, "columns" if expert is None else None, expert=expert, role="linear"
        ),
    )
