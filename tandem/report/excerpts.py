"""Reads some groups of a journalled batch, shortened for display."""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tandem.images.store import ImageStore, decoded
from tandem.images.tokens import MARK, images_in
from tandem.run import batch_files
from tandem.run.folder import RunFolder
from tandem.system.messages import printable

PLAIN = ["step", "group", "row", "source", "prompt", "label", "metadata", "response", "messages", "reward", "parts"]
PLAIN += ["finish_reason"]
BY_TOKEN = ["prompt_tokens", "response_tokens", "mask"]
MIN_TURN_CHARS = 150
THUMBNAIL, IMAGES_SHOWN = (256, 256), 8


@dataclass(frozen=True)
class ExcerptLimits:
    groups: int = 8
    responses: int = 16
    characters: int = 3000


BRIEF, AMPLE = ExcerptLimits(), ExcerptLimits(groups=256, responses=64, characters=100_000)


@dataclass(frozen=True)
class TurnExcerpt:
    role: str
    text: str
    calls: list[str]
    """Each tool call, as `name(arguments)`."""


@dataclass(frozen=True)
class Response:
    text: str
    """It is empty if there are `turns`."""
    turns: list[TurnExcerpt]
    reward: float | None
    parts: dict[str, float]
    metadata: str
    ending: str
    tokens: int
    images: list[str]
    """Thumbnails of the images that tools gave, as data URLs."""

    @property
    def transcript(self) -> str:
        turns = [" ".join(filter(None, [f"[{each.role}]", each.text, *each.calls])) for each in self.turns]
        return "\n".join(turns) or self.text


@dataclass(frozen=True)
class GroupExcerpt:
    step: int
    number: int
    source: str
    row: int
    prompt: str
    label: str
    responses: list[Response]
    images: list[str]


def of_step(
    folder: Path, step: int, limits: ExcerptLimits = BRIEF, only: frozenset[int] | None = None
) -> list[GroupExcerpt]:
    """Returns a step's first groups, or `only` these, with control characters escaped. A lost step has none."""
    with suppress(OSError, pa.ArrowException):
        path = batch_files.path_of(folder, step)
        return _read(path, path.stat().st_mtime_ns, limits, only)
    return []


@lru_cache(maxsize=64)
def _read(path: Path, _mtime: int, limits: ExcerptLimits, only: frozenset[int] | None) -> list[GroupExcerpt]:
    def images(tokens: pa.LargeListScalar) -> list[str]:
        numbers = [number for _, number in images_in(tokens.values.to_numpy())[:IMAGES_SHOWN]]
        return list(filter(None, (_thumbnail(store.path(number)) for number in numbers)))

    def response(row: dict[str, Any]) -> Response:
        turns, tokens, mask = _turns(row, size), row["response_tokens"], row["mask"]
        text, metadata = "" if turns else _cut(row["response"], size), _text(json.loads(row["metadata"]) or None)
        trained = mask.values.true_count if mask.is_valid else len(tokens)
        parts = {printable(name): value for name, value in json.loads(row["parts"]).items()}
        facts = _cut(metadata, size // 3), row["finish_reason"], trained, images(tokens)
        return Response(text, turns, row["reward"], parts, *facts)

    run = next((each.parent for each in path.parents if each == RunFolder(each.parent).rollouts), path.parent)
    store, size, groups = ImageStore(RunFolder(run).images), limits.characters, []
    for number, members in islice(groupby(_rows(path, only), itemgetter("group")), len(only or ()) or limits.groups):
        first = (shown := list(islice(members, limits.responses)))[0]
        place = first["step"], number, first.get("source", ""), first["row"]
        prompt, label = _cut(first["prompt"], size), _cut(_text(json.loads(first["label"])), size)
        groups.append(GroupExcerpt(*place, prompt, label, list(map(response, shown)), images(first["prompt_tokens"])))
    return groups


def _rows(path: Path, only: frozenset[int] | None) -> Iterator[dict[str, Any]]:
    """Leaves the tokens in Arrow's form, since making a Python list of each would take most of the time."""
    file = pq.ParquetFile(path)
    for part in range(file.num_row_groups):
        numbers = file.read_row_group(part, ["group"], use_threads=False)["group"].to_pylist()
        if places := [at for at, number in enumerate(numbers) if only is None or number in only]:
            table = file.read_row_group(part, PLAIN + BY_TOKEN, use_threads=False)
            plain = table.drop_columns(BY_TOKEN)
            for at in places:
                yield plain.slice(at, 1).to_pylist()[0] | {name: table[name][at] for name in BY_TOKEN}


def _cut(text: str, size: int) -> str:
    half, over = size // 2, len(text) - size
    return printable(f"{text[:half]}\n[... {over:,} characters left out ...]\n{text[-half:]}" if over > 0 else text)


@lru_cache(maxsize=1024)
def _thumbnail(path: Path) -> str | None:
    with suppress(OSError):
        (image := decoded(path.read_bytes())).thumbnail(THUMBNAIL)
        image.save(file := io.BytesIO(), "JPEG", quality=80)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return None


def _turns(row: dict[str, Any], size: int) -> list[TurnExcerpt]:
    """Returns an agent's turns after the prompt, which share `size` characters. One plain reply gives none."""
    messages, rest = json.loads(row["messages"]), row["prompt"]
    while messages and not messages[0].get("tool_calls"):
        if (given := MARK.split(_text(messages[0].get("content")))[-1].strip()) not in rest:
            break
        messages, rest = messages[1:], rest[rest.index(given) + len(given) :]
    if len(messages) < 2 and not any(each.get("tool_calls") for each in messages):
        return []
    if (over := len(messages) - 2 * (half := max(1, size // MIN_TURN_CHARS // 2))) > 1:
        messages = [*messages[:half], {"role": "...", "content": f"{over:,} turns left out"}, *messages[-half:]]
    size = max(MIN_TURN_CHARS, size // len(messages))
    return [
        TurnExcerpt(
            _cut(_text(each.get("role")), size),
            _cut(MARK.sub("<image>", _text(each.get("content"))), size),
            [_cut(_call(call), size) for call in each.get("tool_calls") or ()],
        )
        for each in messages
    ]


def _call(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({_text(arguments)})"
    return _text(call)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
