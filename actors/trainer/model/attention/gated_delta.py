"""The module for a layer of Gated DeltaNet. Tensor parallelism divides its heads."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import rms_norm, silu, softplus

from actors.trainer.model.attention.layers import PackParams
from tandem.models.layers.gated_delta import GatedDeltaNet


class PackedGatedDelta(torch.nn.Module):
    def __init__(self, config: Any, kind: GatedDeltaNet, **_: Any) -> None:
        super().__init__()
        tp, hidden, self._kind = config.tensor_model_parallel_size, config.hidden_size, kind
        self._sections, self._epsilon = [size // tp for size in kind.sections], config.layernorm_epsilon
        heads, channels = kind.num_value_heads // tp, sum(self._sections)
        self._outputs = [channels, self._sections[2], heads, heads]
        plain = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        self.in_proj = ColumnParallelLinear(hidden, tp * sum(self._outputs), **plain)
        new = self.in_proj.weight.new_empty
        self.conv1d = Parameter(new(channels, 1, kind.conv_size))
        self.A_log, self.dt_bias = Parameter(new(heads)), Parameter(new(heads))
        self.out_norm = Parameter(new(kind.value_size))
        self.out_proj = RowParallelLinear(kind.sections[2], hidden, input_is_parallel=True, **plain)

    def forward(self, hidden: Tensor, *, packed_seq_params: PackParams, **_: Any) -> tuple[Tensor, None]:
        kind, recurrence = self._kind, packed_seq_params.recurrence
        assert recurrence
        mixed, gate, beta, step = self.in_proj(hidden)[0].squeeze(1).split(self._outputs, dim=-1)
        query, key, value = silu(recurrence.convolve(mixed, self.conv1d)).split(self._sections, dim=-1)
        repeats = kind.num_value_heads // kind.num_key_heads
        query, key = (x.unflatten(1, (-1, 1, kind.key_size)).expand(-1, -1, repeats, -1) for x in (query, key))
        decay = -self.A_log.float().exp() * softplus(step.float() + self.dt_bias)
        heads = query.flatten(1, 2), key.flatten(1, 2), value.unflatten(1, (-1, kind.value_size))
        output = rms_norm(recurrence(*heads, decay, beta.sigmoid()), (kind.value_size,), self.out_norm, self._epsilon)
        return self.out_proj((output.flatten(1) * silu(gate)).unsqueeze(1))
