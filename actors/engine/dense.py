"""A dense model's forward pass in a third of transformers' calls, whose overhead is half of a small batch's time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from actors.compute.cpu_matmul import linear
from actors.compute.functions import rotated
from actors.engine.caches.interface import Attend
from tandem.models.architecture import Architecture
from tandem.models.layers.attention import GroupedQueryAttention
from tandem.models.layers.kind import Norms
from tandem.models.layers.mlp import DenseMlp


@dataclass(frozen=True)
class _LayerWeights:
    first_norm: Tensor
    qkv: Tensor
    bias: Tensor | None
    head_norms: tuple[Tensor, ...]
    out: Tensor
    second_norm: Tensor
    gate_up: Tensor
    down: Tensor
    scale: float


class Dense:
    """Runs on the weights of transformers' model. Those that it fuses become views of one tensor."""

    def __init__(self, model: Any, shape: Architecture) -> None:
        self._model, self._shape, self._layers = model, shape, []
        for layer in model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            self._layers.append(
                _LayerWeights(
                    layer.input_layernorm.weight,
                    _joined([each.weight for each in projections]),
                    _joined([each.bias for each in projections]) if attention.q_proj.bias is not None else None,
                    (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else (),
                    attention.o_proj.weight,
                    layer.post_attention_layernorm.weight,
                    _joined([mlp.gate_proj.weight, mlp.up_proj.weight]),
                    mlp.down_proj.weight,
                    attention.scaling,
                )
            )

    @staticmethod
    def computes(shape: Architecture) -> bool:
        """Whether it can run this model. Any other runs through transformers' own forward pass."""
        plain = {GroupedQueryAttention(bias, norm) for bias in (False, True) for norm in (False, True)} | {DenseMlp()}
        return plain.issuperset(shape.kinds) and shape.norms == Norms() and shape.rope_size == shape.head_size

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Returns the final hidden states, [tokens, hidden]."""
        shape, hidden = self._shape, self._model.embed_tokens(tokens)
        cos, sin = (each[0, :, None] for each in self._model.rotary_emb(hidden, positions[None]))
        heads = [shape.num_heads, shape.num_kv_heads]
        for number, layer in enumerate(self._layers):
            qkv = linear(self._norm(hidden, layer.first_norm), layer.qkv).contiguous()
            qkv = (qkv if layer.bias is None else qkv.add_(layer.bias)).view(len(tokens), -1, shape.head_size)
            both, value = qkv.split([sum(heads), shape.num_kv_heads], dim=1)
            if layer.head_norms:
                both = torch.cat(list(map(self._norm, both.split(heads, dim=1), layer.head_norms)), dim=1)
            query, key = rotated(both, cos, sin).split(heads, dim=1)
            hidden += linear(attend(number, query, key, value, layer.scale).flatten(1), layer.out)
            gate, up = linear(self._norm(hidden, layer.second_norm), layer.gate_up).chunk(2, dim=1)
            hidden += linear(silu(gate, inplace=True).mul_(up), layer.down)
        return self._norm(hidden, self._model.norm.weight)

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, weight.shape, weight, self._shape.norm_epsilon)


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    whole = torch.cat(list(parameters))
    for parameter, part in zip(parameters, whole.split(list(map(len, parameters))), strict=True):
        parameter.data = part
    return whole
