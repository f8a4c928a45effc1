"""Extracts prompt, label, tools and metadata from records. It needs no tokenizer, so mistakes are reported at once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from tandem.chat.messages import is_trained
from tandem.config.data_source import Source
from tandem.config.task import DataConfig
from tandem.data import columns
from tandem.data.cells import as_object, from_text, is_blank, is_printed
from tandem.data.columns import UnsupportedColumn
from tandem.data.conversation import as_prompt, is_completion
from tandem.data.pairs import Replies, read_reply, split_pair
from tandem.data.records import is_csv
from tandem.data.row_images import RowImages
from tandem.data.schemas import Tools, as_tools
from tandem.data.spool import Spool
from tandem.data.tables import plain
from tandem.sample import Messages
from tandem.system.errors import InputError

OWN_KEY = " (or the key of that name, if the source or the evaluation set has its own)"
PAIRS_NEED_DPO = "this is a pair of `chosen` and `rejected`, which needs --algorithm.name dpo."
Files = Mapping[str, Sequence[Path]]
"""This maps each data source to its local files."""
RowKind = Literal["prompt", "unlabelled", "conversation", "pair"]
"""RL's rows have a label, and distillation's may. SFT's have a reply, and DPO's two."""


@dataclass(slots=True)
class Row:
    index: int
    prompt: str | Messages
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    tools: Tools = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """The row's variables for the chat template."""
    replies: Replies | None = None
    images: list[Any] = field(default_factory=list)
    """The paths or bytes of the images that its prompt has slots for, until it is rendered."""


class Rows:
    """A data set's rows. Each is parsed and checked on demand."""

    def __init__(
        self, source: str, files: Sequence[Path], data: DataConfig, kind: RowKind = "prompt", copies: Path | None = None
    ) -> None:
        parsed = Source.parse(source)
        self._keys, self.kind = DataConfig() if parsed.kind in ("builtin", "environment") else data, kind
        self._supervised = kind == "conversation"
        wanted = (data.chosen_key, data.rejected_key) if kind == "pair" else (data.prompt_key, data.label_key)
        self.spool = Spool(parsed, files, [key for key in wanted if key], copies)
        self._is_csv = any(map(is_csv, files))

    def __len__(self) -> int:
        return len(self.spool.indices)

    def __getitem__(self, number: int) -> Row:
        index = self.spool.indices[number]
        return self._row(index, self.spool.record(index))

    def __iter__(self) -> Iterator[Row]:
        return (self._row(*each) for each in self.spool)

    def where(self, row: Row) -> str:
        return self.spool.where(row.index)

    def folder_of(self, row: Row) -> Path:
        """The folder of the row's file, where a relative path to an image begins."""
        return Path(self.where(row).rpartition(", ")[0]).parent

    def _row(self, index: int, record: dict[str, Any]) -> Row:
        keys, others = self._keys, dict(record)
        column = keys.prompt_key
        try:
            given, label, tools = take(others, column, *[None] * (self.kind == "pair")), None, []
            if column := keys.label_key or "":
                label = take(others, column) if self.kind == "prompt" else take(others, column, None)
            images = RowImages(self._take_images(others, column := keys.images_key or ""))
            known = columns.filled(others, keys.ignore) if others else {}
            if others and (column := keys.tools_key or ""):
                tools = as_tools(take(others, column, None))
            if others and not is_blank(value := take(others, keys.metadata_key, None)):
                others |= as_object(value) or {keys.metadata_key: value}
                if self._supervised and column and not tools:  # slime's SFT data has its tools in the metadata.
                    tools = as_tools(others.get("tools"))
            replies = None
            if self.kind == "pair":
                chosen = read_reply(take(others, column := keys.chosen_key), tools)
                given, replies = split_pair(given, chosen, read_reply(take(others, column := keys.rejected_key), tools))
                if is_blank(given) or given == []:
                    raise KeyError(column := keys.prompt_key)
            column = keys.prompt_key
            prompt = images.placed(as_prompt(given, tools, images.add_part))
            row = Row(index, prompt, label, others, tools, replies=replies, images=images.sources)
            if known:
                columns.refuse_media(known)
                row.prompt = columns.whole_prompt(row.prompt, column, known, templated=keys.chat_template)
                row.options = columns.template_options(known)
            if self._supervised:
                has_reply = any([is_trained(each) for each in row.prompt[1:] if isinstance(each, dict)])  # noqa: C419
                column = keys.label_key or ""
                self._add_reply(row, known, has_reply)
            elif self._is_csv and self._labels_are_printed and is_printed(label):
                row.label = from_text(str(label))
        except KeyError:
            if self.kind != "pair" and {keys.chosen_key, keys.rejected_key} <= record.keys():
                raise InputError(f"{self.spool.where(index)}: {PAIRS_NEED_DPO}") from None
            names = {getattr(keys, name): name for name in ("chosen_key", "rejected_key", "prompt_key")}
            setting = names.get(column, "label_key, which may be null")
            raise missing_column(self.spool.where(index), column, record, f"--data.{setting}{OWN_KEY}") from None
        except ValueError as error:
            raise InputError(f"{self.spool.where(index)}: {column!r} {error}.") from None
        except UnsupportedColumn as error:
            name, reason = error.args
            remedy = f"To ignore the column, add --data.ignore {name}."
            raise InputError(f"{self.spool.where(index)}: {name!r} {reason}. {remedy}") from None
        return row

    def _take_images(self, others: dict[str, Any], key: str) -> Any:
        """Pops the column of images. Without one, a column `image` that holds a picture serves."""
        if not (others and key) or key.lower() in map(str.lower, self._keys.ignore):
            return None
        if is_blank(found := take(others, key, None)) and key == "images":
            is_picture = columns.is_media(columns.filled(others, self._keys.ignore).get("image"))
            return take(others, "image") if is_picture else None
        return found

    def _add_reply(self, row: Row, known: columns.Columns, has_reply: bool) -> None:
        """Finds an SFT row's reply. The row keeps its label only if that is the text of its last turn."""
        label, row.label = row.label, None
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        is_whole = messages[-1]["role"] == "assistant"
        columns.refuse_for_sft(known, label, is_whole)
        if is_completion(label):  # TRL's prompt-completion format, where only the completion is trained.
            completion = as_prompt(label, row.tools)
            assert isinstance(completion, list)
            context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
            row.prompt = context + completion
            has_reply = any([*map(is_trained, completion)])
        elif not is_blank(label) and not is_whole:
            if isinstance(label, dict | list):
                raise ValueError(f"should be the reply's text or messages in SFT, but is {label!r:.60}")
            row.label = str(label)
        elif "completion" in known:
            raise UnsupportedColumn("completion", "is the reply for TRL. Name it with --data.label_key completion")
        if not has_reply and row.label is None:
            raise InputError(
                f"{self.spool.where(row.index)}: there is no reply for SFT to learn. Give it as a message of the "
                f"assistant's, or in the column {self._keys.label_key!r} (data.label_key). Plain text is not "
                "trained on, nor is a message with nothing before it. Pairs need --algorithm.name dpo."
            )

    @cached_property
    def _labels_are_printed(self) -> bool:
        """Whether the CSV's labels are all lists or dicts, and not text in which some cells look like those."""
        key = self._keys.label_key or ""
        labels = [take(self.spool.record(index), key, None) for index in self.spool.indices[:100]]
        return all(is_printed(each) for each in labels if not is_blank(each))


def take(record: dict[str, Any], key: str, *default: Any) -> Any:
    """Pops a column, even if its name is in another case. A dotted key reads a nested value without removing it."""
    if key in record:
        return record.pop(key)
    if name := _matching_column(key, tuple(record)):
        return record.pop(name)
    if "." in key:
        outer, _, inner = key.partition(".")
        if nested := as_object(take(dict(record), outer, None)):
            return take(dict(nested), inner, *default)
    if default:
        return default[0]
    raise KeyError(key)


def missing_column(where: str, column: str, record: dict[str, Any], flag: str) -> InputError:
    names = [*record, *(f"{name}.{key}" for name, value in record.items() if isinstance(value, dict) for key in value)]
    return InputError(f"{where}: no column {column!r}. The row has {names!s:.600}; set {flag}.")


@lru_cache(maxsize=256)
def _matching_column(key: str, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if plain(name) == plain(key)), None)
