"""The fields of a model's `config.json`, each checked as it is read."""

import math
from collections.abc import Mapping
from typing import Any

from tandem.system.errors import InputError


class Fields:
    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self._values, self.source = values, source
        self.asked: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return self._values.get(name, default)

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
        """Refuses any other value, with which the trainer and the servers would compute different functions."""
        if self.get(name) not in (None, supported):
            raise self.error(f"{name} {self.get(name)!r} is not supported, only {supported!r}")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.source}: {problem}.")
