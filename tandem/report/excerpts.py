"""Reads the first few groups of a journalled batch, shortened for display."""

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

COLUMNS = [
    "group",
    "prompt",
    "label",
    "response",
    "messages",
    "reward",
    "finish_reason",
    "prompt_tokens",
    "response_tokens",
]
THUMBNAIL, IMAGES_SHOWN = (256, 256), 8


@dataclass(frozen=True)
class ExcerptLimits:
    groups: int = 8
    responses: int = 16
    characters: int = 3000


BRIEF, AMPLE = ExcerptLimits(), ExcerptLimits(groups=256, responses=64, characters=100_000)


@dataclass(frozen=True)
class Response:
    text: str
    reward: float | None
    ending: str
    images: list[str]
    """Thumbnails of the images that tools gave, as data URLs."""


@dataclass(frozen=True)
class GroupExcerpt:
    number: int
    prompt: str
    label: str
    responses: list[Response]
    images: list[str]


def of_step(folder: Path, step: int, limits: ExcerptLimits = BRIEF) -> list[GroupExcerpt]:
    """Returns a step's first groups with control characters escaped, or none if the journal no longer has it."""
    with suppress(OSError, pa.ArrowException):
        path = batch_files.path_of(folder, step)
        return _read(path, path.stat().st_mtime_ns, limits)
    return []


@lru_cache(maxsize=64)
def _read(path: Path, _mtime: int, limits: ExcerptLimits) -> list[GroupExcerpt]:
    def cut(text: str) -> str:
        half, over = limits.characters // 2, len(text) - limits.characters
        return printable(f"{text[:half]}\n[... {over:,} characters left out ...]\n{text[-half:]}" if over > 0 else text)

    def images(tokens: pa.LargeListScalar) -> list[str]:
        numbers = [number for _, number in images_in(tokens.values.to_numpy())[:IMAGES_SHOWN]]
        return list(filter(None, (_thumbnail(store.path(number)) for number in numbers)))

    run = next((each.parent for each in path.parents if each == RunFolder(each.parent).rollouts), path.parent)
    store = ImageStore(RunFolder(run).images)
    rows = (row for batch in pq.ParquetFile(path).iter_batches(64, columns=COLUMNS) for row in _rows(batch))
    groups = []
    for number, members in islice(groupby(rows, itemgetter("group")), limits.groups):
        shown = list(islice(members, limits.responses))
        responses = [
            Response(cut(_transcript(row)), row["reward"], row["finish_reason"], images(row["response_tokens"]))
            for row in shown
        ]
        prompt, label = shown[0]["prompt"], _text(json.loads(shown[0]["label"]))
        groups.append(GroupExcerpt(number, cut(prompt), cut(label), responses, images(shown[0]["prompt_tokens"])))
    return groups


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Leaves the tokens in Arrow's form, since making a Python list of each would take most of the time."""
    for at, row in enumerate(batch.select(COLUMNS[:-2]).to_pylist()):
        yield row | {name: batch[name][at] for name in COLUMNS[-2:]}


@lru_cache(maxsize=1024)
def _thumbnail(path: Path) -> str | None:
    with suppress(OSError):
        (image := decoded(path.read_bytes())).thumbnail(THUMBNAIL)
        image.save(file := io.BytesIO(), "JPEG", quality=80)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return None


def _transcript(row: dict[str, Any]) -> str:
    """Returns the response or, for an agent's sample, all turns that follow the prompt."""
    messages, rest = json.loads(row["messages"]), row["prompt"]
    while messages and (given := MARK.split(_text(messages[0].get("content")))[-1].strip()) in rest:
        messages, rest = messages[1:], rest[rest.index(given) + len(given) :]
    turns = [
        f"[{each.get('role')}] {' '.join(_text(each[key]) for key in ('content', 'tool_calls') if each.get(key))}"
        for each in messages
    ]
    return MARK.sub("<image>", "\n".join(turns)) if len(turns) > 1 else row["response"]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
