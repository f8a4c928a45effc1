"""The architectures that Tandem trains. Each is one file, which serves import, export and weight sync."""

from tandem.models.families import deepseek_v3, llama, qwen2, qwen3, qwen3_moe

FAMILIES = {
    model_type: module.FAMILY
    for module in (llama, qwen2, qwen3, qwen3_moe, deepseek_v3)
    for model_type in module.FAMILY.model_types
}
