"""Refuses what a model's architecture can't do together with the run's other settings."""

from tandem.config.schema import Config
from tandem.models.architecture import Architecture
from tandem.models.config import no_images
from tandem.models.rope import Rope
from tandem.planner.layout import Layout
from tandem.system.errors import InputError

EMBEDDED = "Add --rollout.engine embedded"


def check_settings(config: Config, model: Architecture) -> None:
    if config.algorithm.router_loss and not model.experts:
        reason = "trains through transformers' module" if model.is_generic else "has no experts"
        raise InputError(f"algorithm.router_loss is set, but the model {reason}.")
    if config.trainer.train_vision and model.image_token is None:
        raise InputError(f"trainer.train_vision is set, but {no_images(model)}.")
    if config.trainer.train_vision and config.lora.adapter:
        raise InputError("trainer.train_vision can't go with LoRA, which trains only the language model's adapter.")


def check_sglang(config: Config, model: Architecture, layout: Layout) -> None:
    """Refuses what SGLang would compute otherwise than the trainer."""
    if layout.engine != "sglang":
        return
    if model.family == "mistral" and (window := model.layers[0].attention.window):
        response = max(each.max_tokens for each in config.sources.values())
        if min(model.context_length, (config.data.max_tokens or model.context_length) + response) > window:
            raise InputError(
                f"SGLang ignores this model's sliding window of {window} tokens. Keep data.max_tokens plus "
                "rollout.max_tokens within it, or train without it, by --override.sliding_window null."
            )
    if model.family == "olmo3" and {each.attention.rope for each in model.layers} - {None, Rope(model.rope.base)}:
        raise InputError(f"SGLang gives all layers one rope_theta, and this model's windows have another. {EMBEDDED}.")
    if model.family.startswith("gemma3") and not model.tied_embeddings:
        raise InputError(f"SGLang doesn't load a Gemma's output head, and this one is not tied. {EMBEDDED}.")


def check_images(model: Architecture, layout: Layout, row: str | None) -> None:
    """`row` names a row that has an image, if any has."""
    if row and model.image_token is None:
        raise InputError(f"{row}: the row has an image, but {no_images(model)}.")
    if row and layout.engine == "sglang" and not model.family.startswith("qwen"):
        raise InputError(f"SGLang gets images only for Qwen's models, and this is {model.family}. {EMBEDDED}.")
