"""Finds prompt, label, tools and metadata in a record. No tokenizer is needed yet, so mistakes show at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tandem.config.task import DataConfig
from tandem.data.conversation import as_prompt, as_tools, from_text, is_taught
from tandem.data.source import Source
from tandem.data.spool import Spool
from tandem.data.tables import plain
from tandem.errors import InputError
from tandem.sample import Messages

Files = Mapping[str, Sequence[Path]]
"""Those of each source."""


@dataclass(slots=True)
class Row:
    index: int
    prompt: str | Messages
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] = field(default_factory=list)


class Rows:
    """A row is checked when it is asked for."""

    def __init__(self, source: str, files: Sequence[Path], data: DataConfig, *, supervised: bool = False) -> None:
        parsed = Source.parse(source)
        self._keys, self._supervised = DataConfig() if parsed.kind == "builtin" else data, supervised
        self.spool = Spool(parsed, files, [key for key in (data.prompt_key, data.label_key) if key])

    def __len__(self) -> int:
        return len(self.spool.indices)

    def __getitem__(self, number: int) -> Row:
        index = self.spool.indices[number]
        return self._row(index, self.spool.record(index))

    def __iter__(self) -> Iterator[Row]:
        return (self._row(*each) for each in self.spool)

    def where(self, row: Row) -> str:
        return self.spool.where(row.index)

    def _row(self, index: int, record: dict[str, Any]) -> Row:
        keys, others = self._keys, dict(record)
        column = keys.prompt_key
        try:
            prompt = as_prompt(take(others, column))
            label = None
            if column := keys.label_key or "":
                label = take(others, column, None) if self._supervised else take(others, column)
            if self._supervised:
                label = self._reply(index, prompt, label)
            if not others:
                return Row(index, prompt, label, others)
            tools = as_tools(take(others, column, None)) if (column := keys.tools_key or "") else []
        except KeyError:
            setting = "prompt_key" if column == keys.prompt_key else "label_key, which may be null"
            raise missing_column(self.spool.where(index), column, record, f"--data.{setting}") from None
        except ValueError as error:
            raise InputError(f"{self.spool.where(index)}: {column!r} {error}.") from None
        if value := take(others, keys.metadata_key, None):
            others |= _as_object(value) or {keys.metadata_key: value}
        return Row(index, prompt, label, others, tools)

    def _reply(self, index: int, prompt: str | Messages, label: Any) -> str | None:
        """In SFT, the label of a row that doesn't end with the assistant."""
        messages = [] if isinstance(prompt, str) else prompt
        if label not in (None, "") and not (messages and messages[-1]["role"] == "assistant"):
            if isinstance(label, dict | list):
                raise ValueError(f"should be the reply's text in SFT, but is {label!r:.60}")
            return str(label)
        if not any(map(is_taught, messages[1:])):
            raise InputError(
                f"{self.spool.where(index)}: there is no reply for SFT to learn. Give it as a message of the "
                f"assistant's, or in the column {self._keys.label_key!r} (data.label_key)."
            )
        return None


def take(record: dict[str, Any], key: str, *default: Any) -> Any:
    """Removes a column, whose name may be in another case. What a dotted key names inside one stays where it is."""
    if key in record:
        return record.pop(key)
    if name := _spelling(key, tuple(record)):
        return record.pop(name)
    if "." in key:
        outer, _, inner = key.partition(".")
        if nested := _as_object(take(dict(record), outer, None)):
            return take(dict(nested), inner, *default)
    if default:
        return default[0]
    raise KeyError(key)


def missing_column(where: str, column: str, record: dict[str, Any], flag: str) -> InputError:
    names = [*record, *(f"{name}.{key}" for name, value in record.items() if isinstance(value, dict) for key in value)]
    return InputError(f"{where}: no column {column!r}. The row has {names!s:.600}; set {flag}.")


@lru_cache(maxsize=256)
def _spelling(key: str, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if plain(name) == plain(key)), None)


def _as_object(value: Any) -> dict[str, Any] | None:
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = from_text(value)
    return value if isinstance(value, dict) else None
