"""Qwen3.5: Gated DeltaNet in three layers of four, and gated attention in the fourth, published with a vision tower."""

from collections.abc import Iterator
from typing import Any

from tandem.models.architecture import Layer, Modules
from tandem.models.family import Family, Wrapper
from tandem.models.fields import Fields
from tandem.models.layers.attention import Attention, GroupedQueryAttention
from tandem.models.layers.gated_delta import GatedDeltaNet
from tandem.models.layers.kind import Norms
from tandem.models.layers.mlp import DenseMlp
from tandem.models.rope import rope_settings
from tandem.models.rule import Rule, Shape

DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 3584, "in_channels": 3}
TOWER |= {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304}


def attention(config: Fields, number: int) -> Attention:
    kinds = linear, full = "linear_attention", "full_attention"
    usual = linear if (number + 1) % config.size("full_attention_interval", 4) else full
    if config.choice("layer_types", number, kinds, usual) == full:
        return GroupedQueryAttention(qk_norm=True, gated=True)
    keys, values = config.size("linear_num_key_heads", 16), config.size("linear_num_value_heads", 32)
    if values % keys:
        raise config.error(f"{values} value heads can't share {keys} key heads")
    sizes = (config.size(f"linear_{each}_head_dim", 128) for each in ("key", "value"))
    return GatedDeltaNet(keys, values, next(sizes), next(sizes), config.size("linear_conv_kernel_dim", 4))


def sizes(config: Fields) -> dict[str, Any]:
    sections = rope_settings(config.values).get("mrope_section", [11, 11, 10])
    if not (isinstance(sections, list) and list(map(type, sections)) == [int] * 3):
        raise config.error(f"mrope_section should be three numbers, but is {sections!r}")
    own = {"norms": Norms(zero_centered=True), "mrope_sections": tuple(sections), "has_known_names": False}
    return own | {"copied": ("mtp.",)}


def with_vision(config: Fields) -> dict[str, Any]:
    tower = config.section("vision_config", TOWER)
    rules = (Rule(f"visual.{name}", {f"model.visual.{name}": shape}, role="vision") for name, shape in _shapes(tower))
    modules, token = Modules(config.values, tuple(rules)), config.size("image_token_id", 248056)
    return {"prefix": "model.language_model.", "modules": modules, "image_token": token}


def _shapes(tower: Fields) -> Iterator[tuple[str, Shape]]:
    size, inner, patch = (tower.size(name) for name in ("hidden_size", "intermediate_size", "patch_size"))
    merged = size * tower.size("spatial_merge_size") ** 2
    block: dict[str, Shape] = {"norm1": (size,), "attn.qkv": (3 * size, size), "attn.proj": (size, size)}
    block |= {"norm2": (size,), "mlp.linear_fc1": (inner, size), "mlp.linear_fc2": (size, inner)}
    weights: dict[str, Shape] = {
        "patch_embed.proj": (size, tower.size("in_channels"), tower.size("temporal_patch_size"), patch, patch),
        **{f"blocks.{n}.{name}": each for n in range(min(tower.size("depth"), 256)) for name, each in block.items()},
        "merger.norm": (size,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (tower.size("out_hidden_size"), merged),
    }
    yield "pos_embed.weight", (tower.size("num_position_embeddings"), size)
    for name, shape in weights.items():
        yield from ((f"{name}.weight", shape), (f"{name}.bias", shape[:1]))


FAMILY = Family(
    name="Qwen3.5",
    model_types=("qwen3_5_text",),
    class_name="Qwen3_5ForCausalLM",
    layer=lambda config, number: Layer(attention(config, number), DenseMlp()),
    sizes=sizes,
    defaults=DEFAULTS,
    wrapper=Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", with_vision),
)
