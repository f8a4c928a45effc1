"""A vision model's processor from transformers, which says what tokens and pixels an image becomes.

Loading it imports torch and takes seconds, so that waits for the first image.
"""

import json
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tandem.images.store import ImageStore, decoded, read_image
from tandem.images.tokens import MARK, image_run, images_in, mark
from tandem.models.architecture import Architecture
from tandem.models.config import IMAGE_OPTIONS, no_images
from tandem.sample import Message
from tandem.system.errors import InputError, did_you_mean
from tandem.system.messages import count
from tandem.system.text import read_json

BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Expansion:
    """What the processor puts in place of an image of one size."""

    before: str
    tokens: NDArray[np.int64]
    """They run from its first special token to its last. `before` and `after` are the ordinary text around them."""
    after: str
    grid: tuple[int, int] | None
    """For Qwen's models, the rows and columns that the tokens form."""


class Images:
    def __init__(self, folder: Path, model: Architecture, store: ImageStore) -> None:
        self._folder, self._model, self.store = folder, model, store
        self.are_taken = model.image_token is not None
        self.of_size, self.expansion = lru_cache(4096)(self._expand), lru_cache(4096)(self._expansion)

    def add(self, given: Any, base: Path | None = None) -> str:
        """Stores an image, and returns its mark. It raises ValueError as `read_image` does."""
        if not self.are_taken:
            raise ValueError(f"has an image, but {no_images(self._model)}")
        return mark(self.store.add(read_image(given, base)))

    @property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image."""
        return str(self._processor.image_token)

    @cached_property
    def placeholder_id(self) -> int:
        return self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)

    def as_parts(self, message: Message) -> Message:
        """Gives a message's content the form in which a chat template takes images."""
        pieces = enumerate(MARK.split(message["content"]))
        parts = [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in pieces if text]
        return message | {"content": parts or [{"type": "text", "text": ""}]}

    def with_marks(self, rendered: str, marks: Sequence[str]) -> str:
        """Puts each image's mark in place of the placeholder that the template wrote for it."""
        first, *others = rendered.split(self.placeholder)
        if len(others) != len(marks):
            raise InputError(
                f"the conversation has {count(len(marks), 'image')}, and the chat template gives {len(others)} of "
                f"{self.placeholder}. Either it drops a role's images, or a message spells that token."
            )
        return first + "".join(map(operator.add, marks, others))

    def encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Encodes text that has marks in it, with the ordinary text that the processor puts around each image."""
        numbers, tokens = iter(map(int, MARK.findall(text))), list[int]()

        def written(found: re.Match[str]) -> str:
            return (own := self.expansion(int(found[1]))).before + self.placeholder + own.after

        for token in encode(MARK.sub(written, text)):
            number = next(numbers, None) if token == self.placeholder_id else None
            tokens += image_run(number, len(self.expansion(number).tokens)) if number else [token]
        return tokens

    def real_tokens(self, tokens: NDArray[np.integer]) -> NDArray[np.int64]:
        """Returns the tokens as the model has them, with no negative numbers."""
        real = tokens.astype(np.int64)
        for start, number in images_in(tokens):
            own = self.expansion(number).tokens
            real[start : start + len(own)] = own
        return real

    def pixels(self, numbers: Sequence[int]) -> dict[str, Any]:
        """Returns the model's arguments for these images, as tensors."""
        images = [decoded(self.store.content(number)) for number in numbers]
        return {name: each for name, each in self._process(images).items() if name not in BY_TOKEN}

    def write_settings(self, folder: Path) -> None:
        """Makes transformers' processor for an exported model apply the run's `image_options`."""
        if not self._model.image_options:
            return
        settings = json.loads(self._processor.image_processor.to_json_string())
        (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))
        if (whole := folder / "processor_config.json").exists() and "image_processor" in (found := read_json(whole)):
            whole.write_text(json.dumps(found | {"image_processor": settings}, indent=2))

    def _expansion(self, number: int) -> Expansion:
        return self.of_size(decoded(self.store.content(number)).size)

    def _expand(self, size: tuple[int, int]) -> Expansion:
        found, tokenizer = self._process([Image.new("RGB", size)]), self._processor.tokenizer
        tokens = found["input_ids"][0].numpy()
        is_special = [bool(each.strip()) for each in tokenizer.batch_decode(tokens[:, None].tolist())]
        first, last = np.flatnonzero(is_special)[[0, -1]]
        before, own, after = np.split(tokens, [first, last + 1])
        grid = None
        if "image_grid_thw" in found:
            _, rows, columns = (found["image_grid_thw"][0] // self._processor.image_processor.merge_size).tolist()
            grid = rows, columns
        return Expansion(tokenizer.decode(before.tolist()), own, tokenizer.decode(after.tolist()), grid)

    def _process(self, images: list[Image.Image]) -> Any:
        processor, text = self._processor, self.placeholder * len(images)
        try:
            return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the model's image processor refuses an image: {error}") from None

    @cached_property
    def _processor(self) -> Any:
        import transformers

        try:
            theirs = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[self._model.family]]
            # Its part for videos would need torchvision, which must match the build of torch.
            parts = [name for name in theirs.get_attributes() if "video" not in name]
            ours: Any = type(theirs.__name__, (theirs,), {"get_attributes": classmethod(lambda _: parts)})
            processor = ours.from_pretrained(self._folder)
        except Exception as error:  # It depends on the model what transformers raises.
            raise InputError(f"the image processor of {self._folder} can't be loaded: {error}") from None
        settings = processor.image_processor.to_dict()
        for name in self._model.image_options.keys() - settings.keys():
            hint = did_you_mean(name, settings)
            raise InputError(f"override.{IMAGE_OPTIONS}: the model's image processor has no {name}.{hint}")
        for name, value in self._model.image_options.items():
            settings[name] = {**settings[name], **value} if isinstance(value, dict) and settings[name] else value
        processor.image_processor = type(processor.image_processor).from_dict(settings)
        return processor
