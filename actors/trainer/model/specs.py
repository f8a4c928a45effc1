"""Megatron's description of a model: its config, and the modules of this rank's layers."""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec

from actors.compute.device import Compute
from actors.trainer.model.attention.layers import LatentAttention, PackedAttention
from actors.trainer.model.experts import MixtureOfExperts
from actors.trainer.patches.workarounds import RMSNorm
from tandem.models.architecture import Architecture
from tandem.planner.parallelism import Parallelism

NORMS = ("input_layernorm", "pre_mlp_layernorm", "q_layernorm", "k_layernorm", "kv_layernorm")


def transformer_config(model: Architecture, compute: Compute, parallel: Parallelism) -> TransformerConfig:
    return (MLATransformerConfig if model.latent else TransformerConfig)(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.num_heads,
        num_query_groups=model.num_kv_heads,
        kv_channels=model.value_size,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        qk_layernorm=model.qk_norm or model.latent is not None,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=compute.dtype,
        pipeline_dtype=compute.dtype,
        bf16=compute.dtype == torch.bfloat16,
        bias_activation_fusion=True,
        gradient_accumulation_fusion=True,
        perform_initialization=False,
        calculate_per_token_loss=True,  # Sum gradients over micro-batches and ranks: our weights hold the mean.
        **_parallel(model, parallel),
        **_experts(model),
        **_latent(model),
    )


def block_spec(config: TransformerConfig, model: Architecture, compute: Compute, layers: range) -> Any:
    block = get_gpt_decoder_block_spec(config, compute.transformer_engine, normalization="RMSNorm")
    for number, layer in zip(layers, block.layer_specs, strict=True):
        if model.has_experts(number):
            layer.submodules.mlp = ModuleSpec(MixtureOfExperts, params={"experts": model.experts, "compute": compute})
        attention = layer.submodules.self_attention
        attention.submodules.core_attention = PackedAttention
        if model.latent:
            attention.module = LatentAttention
        for owner in () if compute.transformer_engine else (layer.submodules, attention.submodules):
            vars(owner).update(
                {name: RMSNorm for name in NORMS if getattr(owner, name, None) not in (None, IdentityOp)}
            )
    if not compute.transformer_engine:
        block.layer_norm = RMSNorm
    return block


def _parallel(model: Architecture, parallel: Parallelism) -> dict[str, Any]:
    stages = [["decoder"] * len(layers) for layers in parallel.stages(model.num_layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": 1,
        "sequence_parallel": parallel.sequence_parallel,
        "pipeline_model_parallel_layout": stages if parallel.pp > 1 else None,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # It is not used, but the default refuses packs of any length.
        **(recompute if parallel.recompute else {}),
    }


def _experts(model: Architecture) -> dict[str, Any]:
    """Enough for Megatron to know which layers have experts. experts.py computes them."""
    if not (experts := model.experts):
        return {}
    pattern = [int(model.has_experts(layer)) for layer in range(model.num_layers)]
    return {
        "num_moe_experts": experts.number,
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_ffn_hidden_size": experts.ffn_size,
    }


def _latent(model: Architecture) -> dict[str, Any]:
    if not (latent := model.latent):
        return {}
    return {
        "q_lora_rank": latent.query_rank or None,
        "kv_lora_rank": latent.kv_rank,
        "qk_head_dim": model.head_size - latent.rope_size,
        "qk_pos_emb_head_dim": latent.rope_size,
        "v_head_dim": latent.value_size,
        "rope_type": "rope",  # Its angles are not used, and these cost the least to make.
    }
