"""Megatron's GPTModel, built from a Hugging Face config and run on packs."""

import re
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from actors.device import Compute
from actors.trainer import workarounds
from actors.trainer.attention import PackedAttention, pack_params
from actors.trainer.packing import Pack
from actors.weights.mapping import shard_axis
from tandem.models.architecture import Architecture

LOGITS_PER_CHUNK = 1 << 27


def start_megatron(compute: Compute, pipeline_stages: int = 1, tp: int = 1) -> None:
    """Call it once torch.distributed is initialized."""
    if not compute.on_gpu:
        from actors.trainer import cpu_adapter

        cpu_adapter.install()
    workarounds.write_checkpoints_in_threads()
    workarounds.clip_in_place()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tp, pipeline_model_parallel_size=pipeline_stages
    )


class Policy(GPTModel):
    """Its parameters are not initialized: load a checkpoint or import tensors."""

    def __init__(self, model: Architecture, compute: Compute) -> None:
        config = _transformer_config(model, compute)
        super().__init__(
            config,
            _block_spec(config),
            vocab_size=model.vocab_size,
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="rope",
            rotary_base=model.rope_base,
            rope_scaling=model.rope_scale is not None,
            rope_scaling_factor=model.rope_scale,
        )
        self._compute = compute
        self.to(compute.device)
        # Megatron marks a parameter as sharded only as it initializes it. Unmarked, its norm would be one shard's.
        for name, parameter in self.named_parameters():
            if (axis := shard_axis(name)) is not None:
                vars(parameter).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)

    def forward(self, pack: Pack, temperature: float) -> Tensor:
        """The log-prob of each response token, in float32."""
        tokens, positions, predictors, targets = (
            torch.from_numpy(array).to(self._compute.device)
            for array in (pack.tokens, pack.positions, pack.predictors, pack.targets)
        )
        # GPTModel.forward would ignore the positions, and compute logits for every token.
        hidden = self.decoder(
            hidden_states=self.embedding(input_ids=tokens[None], position_ids=None),
            attention_mask=None,
            rotary_pos_emb=self.rotary_pos_emb.get_emb(int(pack.positions.max()) + 1)[positions],
            packed_seq_params=pack_params(pack.lengths, self._compute),
        ).index_select(0, predictors)  # [trained, 1, hidden]

        # Only the last chunk keeps its logits. The backward pass needs those first, and computes the others again.
        size = max(1, LOGITS_PER_CHUNK // self.vocab_size)
        *earlier, last = zip(hidden.split(size), targets.split(size), strict=True)
        chunks = [checkpoint(self._logprobs, *chunk, temperature, use_reentrant=False) for chunk in earlier]
        return torch.cat([*chunks, self._logprobs(*last, temperature)])

    def parameters_by_global_name(self) -> dict[str, Tensor]:
        """A pipeline stage numbers its layers from 0. These names count from the model's first layer."""

        def renumber(match: re.Match[str]) -> str:
            return str(self.decoder.layers[int(match[0])].layer_number - 1)

        return {re.sub(r"(?<=layers\.)\d+", renumber, name): value for name, value in self.named_parameters()}

    def _logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        weight = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        logits = self.output_layer(hidden, weight=weight)[0].squeeze(1).float()
        scaled = logits if temperature == 1 else logits / temperature
        if self.config.tensor_model_parallel_size > 1:
            return -tensor_parallel.vocab_parallel_cross_entropy(scaled, targets)
        return -torch.nn.functional.cross_entropy(scaled, targets, reduction="none")


def _transformer_config(model: Architecture, compute: Compute) -> TransformerConfig:
    return TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.num_heads,
        num_query_groups=model.num_kv_heads,
        kv_channels=model.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=compute.dtype,
        pipeline_dtype=compute.dtype,
        bf16=compute.dtype == torch.bfloat16,
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        perform_initialization=False,
        calculate_per_token_loss=True,  # Sum gradients over micro-batches and ranks: our weights hold the mean.
    )


def _block_spec(config: TransformerConfig) -> Any:
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = workarounds.RMSNorm
    layer.submodules.self_attention.submodules.core_attention = PackedAttention
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), layer_norm=workarounds.RMSNorm)
