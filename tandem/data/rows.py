"""Reads a prompt file and checks its rows. No tokenizer is needed yet, so mistakes show at once."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.config.schema import BUILTIN_EVAL, BUILTIN_TRAIN, DataConfig
from tandem.data.lookup import lookup_rows
from tandem.errors import InputError
from tandem.models.tokenizer import Messages
from tandem.text import read_text

MAX_FILE_BYTES = 2 << 30
OTHER_FORMATS = (".parquet", ".arrow", ".csv", ".tsv", ".xlsx", ".gz", ".zip")


@dataclass(frozen=True)
class Row:
    index: int
    where: str
    """File and line, for messages."""
    prompt: str | Messages
    label: Any
    metadata: dict[str, Any]


def read_rows(source: str, data: DataConfig) -> list[Row]:
    if source in (BUILTIN_TRAIN, BUILTIN_EVAL):
        records = lookup_rows(held_out=source == BUILTIN_EVAL)
        return [Row(index, source, record["prompt"], record["label"], {}) for index, record in enumerate(records)]
    rows = [_row(index, where, record, data) for index, (where, record) in enumerate(_json_lines(Path(source)))]
    if not rows:
        raise InputError(f"{source} has no rows.")
    return rows


def _json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    form = 'Prompt files are JSON Lines: one object a line, such as {"prompt": "2+2?", "label": "4"}.'
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(f"{path} can't be read. {form}")
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB for a prompt file.")
    # Not splitlines(): JSON strings may hold U+2028 and other characters that it would split at.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.lstrip("\ufeff")  # Files joined with cat keep their byte-order marks.
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
            if "\\u" in line:
                json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InputError(f"{where}: a \\u escape is half of a character.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: not JSON ({getattr(error, 'msg', error)}). {form}") from None
        if not isinstance(record, dict):
            raise InputError(f"{where}: not a JSON object. {form}")
        yield where, record


def _row(index: int, where: str, record: dict[str, Any], data: DataConfig) -> Row:
    for setting, column in (("data.prompt_key", data.prompt_key), ("data.label_key", data.label_key)):
        if column is not None and column not in record:
            raise InputError(f"{where}: no column {column!r}. The row has {list(record)}; set --{setting}.")
    prompt = record[data.prompt_key]
    if not (prompt.strip() if isinstance(prompt, str) else _is_conversation(prompt)):
        raise InputError(
            f"{where}: {data.prompt_key!r} should be some text, or a list of messages with `role` and `content`."
        )
    others = {name: value for name, value in record.items() if name not in (data.prompt_key, data.label_key)}
    nested = others.pop("metadata") if isinstance(others.get("metadata"), dict) else {}
    return Row(index, where, prompt, record[data.label_key] if data.label_key else None, others | nested)


def _is_conversation(prompt: Any) -> bool:
    return (
        isinstance(prompt, list)
        and len(prompt) > 0
        and all(isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str) for turn in prompt)
    )
