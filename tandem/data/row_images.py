"""Finds a row's images, in its messages' parts and in a column, and says where in its prompt each belongs."""

import re
from collections.abc import Callable
from typing import Any

from tandem.data.cells import from_text, is_blank
from tandem.sample import Messages
from tandem.system.messages import count

SLOT = re.compile("\ufdd5([0-9]+)\ufdd5")
"""It stands for one of the row's images, which is read only when the row is rendered."""
PLACEHOLDER = re.compile("<image>")
MAX_IMAGES = 256


class RowImages:
    def __init__(self, column: Any) -> None:
        column = from_text(column) if isinstance(column, str) and column.lstrip().startswith("[") else column
        self._unplaced = [each for each in (column if isinstance(column, list) else [column]) if not is_blank(each)]
        self._num_in_column, self.sources = len(self._unplaced), list[Any]()

    def add_part(self, part: dict[str, Any]) -> str:
        """A part that has only a type takes the column's next image, as in TRL."""
        return self._slot(part if any(value for key, value in part.items() if key != "type") else self._next())

    def placed(self, prompt: str | Messages) -> str | Messages:
        """Puts the column's other images in place of each `<image>`, or else before the first text of the user's."""
        if not self._unplaced:
            return prompt
        if len(self._unplaced) == self._num_in_column and not PLACEHOLDER.search(str(prompt)):
            prompt = _with_first("<image>" * len(self._unplaced), prompt)
        prompt = _changed(prompt, lambda text: PLACEHOLDER.sub(lambda _: self._slot(self._next()), text))
        if self._unplaced:
            raise ValueError(
                f"has no <image> tag for {len(self._unplaced)} of the row's {count(self._num_in_column, 'image')}"
            )
        return prompt

    def _next(self) -> Any:
        if not self._unplaced:
            has = count(self._num_in_column, "image")
            raise ValueError(f"has more <image> tags or image parts than the row's {has} in data.images_key")
        return self._unplaced.pop(0)

    def _slot(self, source: Any) -> str:
        if len(self.sources) == MAX_IMAGES:
            raise ValueError(f"has over {MAX_IMAGES} images, which is the limit")
        self.sources.append(source)
        return f"\ufdd5{len(self.sources) - 1}\ufdd5"


def with_marks(prompt: str | Messages, marks: list[str]) -> str | Messages:
    return _changed(prompt, lambda text: SLOT.sub(lambda found: "".join(marks[int(found[1]) :][:1]), text))


def _changed(prompt: str | Messages, change: Callable[[str], str]) -> str | Messages:
    if isinstance(prompt, str):
        return change(prompt)
    return [each if each["role"] == "assistant" else each | {"content": change(each["content"])} for each in prompt]


def _with_first(text: str, prompt: str | Messages) -> str | Messages:
    if isinstance(prompt, str):
        return text + prompt
    first = next((each for each in prompt if each["role"] == "user"), None)
    return [each | {"content": text + each["content"]} if each is first else each for each in prompt]
