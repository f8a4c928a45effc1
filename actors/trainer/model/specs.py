"""Describes an Architecture to Megatron: its TransformerConfig, and the modules of this rank's layers."""

import copy
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from torch.nn.functional import gelu, silu

from actors.compute.device import Compute
from actors.trainer.model.attention.gated_delta import PackedGatedDelta
from actors.trainer.model.attention.layers import PackedAttention, PackedLatentAttention
from actors.trainer.model.experts import MixtureOfExperts
from actors.trainer.patches.workarounds import RMSNorm
from tandem.models.architecture import Architecture
from tandem.models.layers.attention import GroupedQueryAttention, LatentAttention
from tandem.models.layers.gated_delta import GatedDeltaNet
from tandem.models.layers.kind import Kind, Norms
from tandem.models.layers.mlp import ClampedExperts, DenseMlp, Experts
from tandem.planner.parallelism import Parallelism

MODULES: dict[type[Kind], type | None] = {
    GroupedQueryAttention: PackedAttention,
    GatedDeltaNet: PackedGatedDelta,
    LatentAttention: PackedLatentAttention,
    DenseMlp: None,
    Experts: MixtureOfExperts,
    ClampedExperts: MixtureOfExperts,
}
"""The module that computes each kind of attention and MLP. None keeps the one in Megatron's spec."""
NORMS = ("input_layernorm", "pre_mlp_layernorm", "q_layernorm", "k_layernorm", "kv_layernorm")


def transformer_config(model: Architecture, compute: Compute, parallel: Parallelism) -> TransformerConfig:
    of_kinds = {name: value for kind in model.kinds for name, value in kind.megatron_config(model).items()}
    # Megatron's angles are not used, and those of plain RoPE are the cheapest to set up.
    make = partial(MLATransformerConfig, rope_type="rope") if "kv_lora_rank" in of_kinds else TransformerConfig
    is_gelu = any(isinstance(kind, DenseMlp) and kind.activation != "silu" for kind in model.kinds)
    return make(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.num_heads,
        num_query_groups=model.num_kv_heads,
        kv_channels=model.value_size,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.norms.zero_centered,
        moe_layer_freq=model.moe_layer_freq if len(set(model.moe_layer_freq)) > 1 else 1,
        gated_linear_unit=True,
        activation_func=partial(gelu, approximate="tanh") if is_gelu else silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=compute.dtype,
        pipeline_dtype=compute.dtype,
        bf16=compute.dtype == torch.bfloat16,
        bias_activation_fusion=not is_gelu,
        gradient_accumulation_fusion=True,
        perform_initialization=False,
        calculate_per_token_loss=True,  # Megatron then sums gradients. Our loss weights already average them.
        **_parallel(model, parallel),
        **of_kinds,
    )


def block_spec(config: TransformerConfig, model: Architecture, compute: Compute, layers: range) -> Any:
    block = get_gpt_decoder_block_spec(config, compute.transformer_engine, normalization="RMSNorm")
    block.layer_specs = list(map(copy.deepcopy, block.layer_specs))  # Megatron lists one spec for many layers.
    for number, spec in zip(layers, block.layer_specs, strict=True):
        (attention, mlp), modules = model.layers[number], spec.submodules
        modules.self_attention.module = MODULES[type(attention)]
        modules.self_attention.params["kind"] = attention
        modules.self_attention.submodules.core_attention = IdentityOp
        if module := MODULES[type(mlp)]:
            modules.mlp = ModuleSpec(module, params={"kind": mlp, "compute": compute})
        for owner in () if compute.transformer_engine else (modules, modules.self_attention.submodules):
            norms = [name for name in NORMS if getattr(owner, name, None) not in (None, IdentityOp)]
            vars(owner).update(dict.fromkeys(norms, RMSNorm))
        if not model.norms.before_attention:
            modules.input_layernorm = modules.pre_mlp_layernorm = IdentityOp
    if not compute.transformer_engine:
        block.layer_norm = RMSNorm
    return block


def add_post_norms(layer: Any, model: Architecture) -> None:
    """Gives a layer the norms that come after its attention and its MLP, which Megatron's layer lacks."""
    for module, name in ((layer.self_attention, model.norms.after_attention), (layer.mlp, model.norms.after_mlp)):
        if name:
            module.post_layernorm = RMSNorm(layer.config, model.hidden_size, model.norm_epsilon)
            module.register_forward_hook(lambda own, _, outputs: (own.post_layernorm(outputs[0]), None))


def suits_transformer_engine(model: Architecture) -> bool:
    """TransformerEngine fuses a norm into the linear layer after it, which fits only Llama's order of norms."""
    return not model.is_generic and not model.is_recurrent and model.norms == Norms()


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
