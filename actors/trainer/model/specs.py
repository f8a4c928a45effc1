"""Describes an Architecture to Megatron: its TransformerConfig, and the modules of this rank's layers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec

from actors.compute.device import Compute
from actors.trainer.model.attention.layers import PackedAttention, PackedLatentAttention
from actors.trainer.model.experts import MixtureOfExperts
from actors.trainer.patches.workarounds import RMSNorm
from tandem.models.architecture import Architecture
from tandem.models.layers.attention import GroupedQueryAttention, LatentAttention
from tandem.models.layers.kind import Kind
from tandem.models.layers.mlp import DenseMlp, Experts
from tandem.planner.parallelism import Parallelism

NORMS = ("input_layernorm", "pre_mlp_layernorm", "q_layernorm", "k_layernorm", "kv_layernorm")


def transformer_config(model: Architecture, compute: Compute, parallel: Parallelism) -> TransformerConfig:
    of_kinds = {name: value for kind in model.kinds for name, value in KINDS[type(kind)][0](kind, model).items()}
    return (MLATransformerConfig if "multi_latent_attention" in of_kinds else TransformerConfig)(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.num_heads,
        num_query_groups=model.num_kv_heads,
        kv_channels=model.value_size,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=compute.dtype,
        pipeline_dtype=compute.dtype,
        bf16=compute.dtype == torch.bfloat16,
        bias_activation_fusion=True,
        gradient_accumulation_fusion=True,
        perform_initialization=False,
        calculate_per_token_loss=True,  # Megatron then sums gradients. Our loss weights already average them.
        **_parallel(model, parallel),
        **of_kinds,
    )


def block_spec(config: TransformerConfig, model: Architecture, compute: Compute, layers: range) -> Any:
    block = get_gpt_decoder_block_spec(config, compute.transformer_engine, normalization="RMSNorm")
    block.layer_specs = list(map(copy.deepcopy, block.layer_specs))  # Megatron lists one spec for many layers.
    for number, layer in zip(layers, block.layer_specs, strict=True):
        for kind in model.layers[number]:
            KINDS[type(kind)][1](layer.submodules, kind, compute)
        for owner in (
            () if compute.transformer_engine else (layer.submodules, layer.submodules.self_attention.submodules)
        ):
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
        "moe_token_dispatcher_type": "alltoall",  # Unused, but the default refuses variable lengths.
        **(recompute if parallel.recompute else {}),
    }


def _grouped_query_config(kind: GroupedQueryAttention, model: Architecture) -> dict[str, Any]:
    return {"qk_layernorm": kind.qk_norm, "add_qkv_bias": kind.qkv_bias}


def _grouped_query_modules(layer: Any, *_: Any) -> None:
    layer.self_attention.submodules.core_attention = PackedAttention


def _latent_config(kind: LatentAttention, model: Architecture) -> dict[str, Any]:
    return {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": kind.query_rank or None,
        "kv_lora_rank": kind.kv_rank,
        "qk_head_dim": model.head_size - model.rope_size,
        "qk_pos_emb_head_dim": model.rope_size,
        "v_head_dim": model.value_size,
        "rope_type": "rope",  # Megatron's angles are not used, and this type is the cheapest to set up.
    }


def _latent_modules(layer: Any, *_: Any) -> None:
    layer.self_attention.module, layer.self_attention.submodules.core_attention = PackedLatentAttention, PackedAttention


def _experts_config(kind: Experts, model: Architecture) -> dict[str, Any]:
    """Just enough for Megatron to know which layers have experts, since experts.py computes them."""
    pattern = 1 if all(model.moe_layer_freq) else model.moe_layer_freq
    return {"num_moe_experts": kind.number, "moe_layer_freq": pattern, "moe_ffn_hidden_size": kind.ffn_size}


def _experts_modules(layer: Any, kind: Experts, compute: Compute) -> None:
    layer.mlp = ModuleSpec(MixtureOfExperts, params={"experts": kind, "compute": compute})


KINDS: dict[type[Kind], tuple[Callable[..., dict[str, Any]], Callable[..., None]]] = {
    GroupedQueryAttention: (_grouped_query_config, _grouped_query_modules),
    LatentAttention: (_latent_config, _latent_modules),
    DenseMlp: (lambda *_: {}, lambda *_: None),
    Experts: (_experts_config, _experts_modules),
}
"""For each kind: what gives its fields of Megatron's config, and what puts its modules into a layer's spec."""
