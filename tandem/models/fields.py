"""The fields of a model's `config.json`, each checked as it is read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tandem.system.errors import InputError


class NoFamily(InputError):
    """No family's layers compute this model, so it has to train through transformers' own module."""


class Fields:
    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values, self.source = values, source
        self.asked: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return self.values.get(name, default)

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.get(name) is None else self.get(name)
        if value is None or type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{name} should be a positive number, but is {value!r}")
        return value

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.get(name) is None else self.get(name)
        if type(value) is not int or value < least:
            raise self.error(f"{name} should be a whole number from {least} up, but is {value!r}")
        return value

    def switch(self, name: str, default: bool = False) -> bool:
        if type(value := self.get(name, default)) not in (bool, type(None)):
            raise self.error(f"{name} should be true or false, but is {value!r}")
        return bool(value)

    def require(self, name: str, supported: object) -> None:
        """With any other value, the family's layers would compute another function than transformers does."""
        if self.get(name) not in (None, supported):
            raise NoFamily(f"its {name} is {self.get(name)!r}")

    def choice(self, name: str, number: int, choices: Sequence[str], default: str) -> str:
        """Reads one layer's entry in a list such as `layer_types`."""
        if (entries := self.get(name)) is None:
            return default
        if not isinstance(entries, list) or len(entries) <= number or entries[number] not in choices:
            raise self.error(f"{name} should list {' or '.join(choices)} for each layer")
        return entries[number]

    def window(self, number: int, full_every: int) -> int | None:
        """The sliding window of a layer. Without `layer_types`, one layer in `full_every` has none."""
        usual = "sliding_attention" if (number + 1) % full_every else "full_attention"
        kind = self.choice("layer_types", number, ("sliding_attention", "full_attention"), usual)
        return self.size("sliding_window") if kind == "sliding_attention" else None

    def section(self, name: str, defaults: Mapping[str, Any]) -> "Fields":
        if not isinstance(values := self.get(name) or {}, dict):
            raise self.error(f"{name} should be an object, but is {values!r}")
        return Fields({**defaults, **values}, self.source)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.source}: {problem}.")
