"""Renders rows into the exact tokens that a server will get, or that SFT trains on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tandem.chat.template import ChatTemplate
from tandem.chat.tokenizer import Tokenizer
from tandem.chat.turns import render_conversation
from tandem.chat.vocabulary import Decode
from tandem.config.schema import Config
from tandem.config.task import NO_REWARD, DataConfig, Task
from tandem.data.pairs import Replies
from tandem.data.row_images import with_marks
from tandem.data.rows import Files, Row, RowKind, Rows
from tandem.images.tokens import MARK
from tandem.models.architecture import Architecture
from tandem.sample import Messages, Reply, Sample, Tokens
from tandem.system.errors import InputError
from tandem.system.messages import say

T = TypeVar("T")
TRAIN = "<train>"
"""A training source's key is this and its name, in a dict whose other keys name evaluation sets."""


@dataclass(frozen=True, eq=False)
class Prompt:
    row: Row
    text: str
    tokens: Tokens
    messages: Messages
    """It is empty if the chat template is not used."""
    mask: NDArray[np.bool_] | None = None
    """In SFT, this marks the tokens that are trained."""
    notes: Sequence[str] = ()
    """Warnings about how the row was rendered, each as the end of a sentence."""
    rejected: "Prompt | None" = None
    """In DPO, this is the conversation with the rejected reply."""

    @property
    def sides(self) -> list["Prompt"]:
        return [self, self.rejected] if self.rejected else [self]

    def as_sample(self, group: int, reply: Reply, response: str, source: str = "") -> Sample:
        """Makes the unscored sample for a reply to this prompt. `response` is the reply's text."""
        return Sample(
            group=group,
            row=self.row.index,
            prompt=self.text,
            prompt_tokens=self.tokens,
            response=response,
            response_tokens=reply.tokens,
            logprobs=reply.logprobs,
            columns=reply.columns,
            finish_reason=reply.finish_reason,
            weight_version=reply.weight_version,
            later_versions=reply.later_versions,
            label=self.row.label,
            metadata=self.row.metadata,
            source=source,
        )


@dataclass(frozen=True)
class Dataset:
    """A data set that a run reads: its source, its columns, and how long its responses may be."""

    source: str
    data: DataConfig
    response_tokens: int
    """It is 0 in SFT and DPO, where the rows hold the replies."""
    reward: str = ""
    pairs: bool = False

    @property
    def kind(self) -> RowKind:
        if not self.response_tokens:
            return "pair" if self.pairs else "conversation"
        return "unlabelled" if self.reward == NO_REWARD else "prompt"

    def read(self, files: Files, copies: Path | None = None) -> Rows:
        return Rows(self.source, files[self.source], self.data, self.kind, copies)


def datasets_of(config: Config) -> dict[str, Dataset]:
    def dataset(task: Task) -> Dataset:
        columns = config.data.model_copy(update={"prompt_key": task.prompt_key, "label_key": task.label_key})
        return Dataset(
            task.data, columns, task.max_tokens * config.generates, task.reward, config.algorithm.name == "dpo"
        )

    tasks = {TRAIN + name: each for name, each in config.sources.items()} | config.eval_sets
    return {key: dataset(task) for key, task in tasks.items()}


def training_only(by_key: Mapping[str, T]) -> dict[str, T]:
    """Picks the entries of the training sources, and gives them under their names."""
    return {key.removeprefix(TRAIN): each for key, each in by_key.items() if key.startswith(TRAIN)}


class Prompts:
    """A data set's prompts. Each is rendered on demand, so a large data set doesn't delay the first batch."""

    def __init__(self, rows: Rows, dataset: Dataset, tokenizer: Tokenizer, model: Architecture) -> None:
        self.rows, self._data, self._tokenizer, self.model = rows, dataset.data, tokenizer, model
        self._supervised = not dataset.response_tokens
        self.template = ChatTemplate(tokenizer, self._data.template_options)
        self._unrenderable: dict[int, str] = {}
        available = model.context_length - dataset.response_tokens
        self.limit = min(available, self._data.max_tokens or available)
        self.rule = f"over data.max_tokens, which is {self.limit}"
        if self.limit == available:
            response = f" with a response of {dataset.response_tokens}" * bool(dataset.response_tokens)
            self.rule = f"over the model's context of {model.context_length} tokens{response}"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Prompt:
        row = self.rows[number]
        try:
            prompt = self._render(self._with_images(row) if row.images else row)
        except InputError as error:
            raise InputError(f"{self.rows.where(row)}: {error}") from None
        if not len(prompt.tokens):
            raise InputError(f"{self.rows.where(row)}: the prompt has no tokens.")
        if (largest := max(side.tokens.max() for side in prompt.sides)) >= self.model.vocab_size:
            raise InputError(
                f"{self.rows.where(row)}: the tokenizer gives id {largest}, but the model's vocabulary "
                f"ends at {self.model.vocab_size}. Use the model's own tokenizer."
            )
        return prompt

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The template's end-of-turn token, if the model's files don't list it, as a base model's may not."""
        if not self._tokenizer.template_uses("messages"):
            return ()
        if not self._data.chat_template and isinstance(self.rows[0].prompt, str):
            return ()
        return tuple(self.template.ends.keys() - self._tokenizer.stop_tokens)

    @cached_property
    def text_of(self) -> Decode:
        """The function that decodes a reply's tokens for rewards and agents."""
        return self._tokenizer.reply_decoder(self.stop_tokens)

    def usable(self, number: int) -> Prompt | None:
        """Returns the prompt, or None if it is too long or can't be rendered. The latter is logged once."""
        try:
            prompt = self[number]
        except InputError as error:
            if number not in self._unrenderable:
                self._unrenderable[number] = str(error)
                say(f"Dropped {error}")
            return None
        return prompt if self.fits(prompt) else None

    @property
    def why_dropped(self) -> str:
        if not self._unrenderable:
            return f"they are {self.rule}"
        first = next(iter(self._unrenderable.values())).rstrip(".")
        return f"they are {self.rule}, or can't be rendered. The first of those is {first}"

    def fits(self, prompt: Prompt) -> bool:
        """Says whether the prompt is short enough. A longer one is dropped, never truncated."""
        return all(len(side.tokens) <= self.limit for side in prompt.sides)

    def all_that_fit(self) -> list[Prompt]:
        if not (prompts := list(filter(None, map(self.usable, range(len(self)))))):
            raise self.none_fits(len(self))
        return prompts

    def none_fits(self, num_tried: int) -> InputError:
        which = "Each" if num_tried >= len(self) else f"Each of {num_tried:,} in a row"
        return InputError(f"No prompt fits. {which} of {self.rows.spool.source} is {self.rule}.")

    def _with_images(self, row: Row) -> Row:
        if isinstance(row.prompt, str) and not self._data.chat_template:
            raise InputError("an image needs the chat template, and data.chat_template is false.")
        try:
            marks = [self._tokenizer.add_image(each, self.rows.folder_of(row)) for each in row.images]
        except ValueError as error:
            remedy = " To ignore a column, add --data.ignore NAME." * (self.model.image_token is None)
            raise InputError(f"the row {error}.{remedy}") from None
        return replace(row, prompt=with_marks(row.prompt, marks), images=[])

    def _render(self, row: Row) -> Prompt:
        data = self._data
        if row.replies:
            return self._render_pair(row, row.replies)
        if isinstance(row.prompt, str) and not data.chat_template:
            return self._without_template(row, row.prompt)
        if isinstance(row.prompt, str) and self._tokenizer.template is None:
            raise InputError(
                f"{self._tokenizer.folder} has no chat template. Give one with --data.template, or send text prompts "
                "as they are with --data.chat_template false."
            )
        row.tools, template = row.tools or list(data.tools), self.template.with_options(row.options)
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if data.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": data.system}, *messages]
        if messages[-1]["role"] != "assistant" and (reply := row.label if self._supervised else data.prefill):
            messages = [*messages, {"role": "assistant", "content": reply}]
        if not self._supervised:
            text, tokens = template.prompt(messages, row.tools)
            return Prompt(row, text, np.array(tokens, np.int32), messages)
        found = render_conversation(template, messages, row.tools)
        return Prompt(row, found.text, found.tokens, messages, found.mask, found.notes)

    def _render_pair(self, row: Row, replies: Replies) -> Prompt:
        given, texts = row.prompt, [each for each in replies[:2] if isinstance(each, str)]
        if (
            isinstance(given, str)
            and not MARK.search(given)
            and texts
            and (replies.continues_text or not self._data.chat_template)
        ):
            chosen, rejected = self._continued(row, given, texts)
        else:
            messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
            context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
            sides = (
                [{"role": "assistant", "content": each}] if isinstance(each, str) else each for each in replies[:2]
            )
            chosen, rejected = (self._render(replace(row, prompt=context + each, replies=None)) for each in sides)
        return replace(chosen, rejected=rejected, notes=[*chosen.notes, *rejected.notes])

    def _continued(self, row: Row, text: str, replies: list[str]) -> list[Prompt]:
        """Encodes each whole text, as TRL does. The replies begin at the first token that the prompt lacks."""
        encode, end = partial(self._tokenizer.encode, rendered=False), self._tokenizer.end_token
        wholes = [tokens + [end] * (tokens[-1] != end) for tokens in (encode(text + each) for each in replies)]
        if not (size := len(os.path.commonprefix([encode(text), *wholes]))):  # noqa: RUF071 (no paths)
            raise InputError("the replies have no token before them.")
        pairs = zip(replies, wholes, strict=True)
        return [
            Prompt(row, text + each, np.array(ids, np.int32), [], np.arange(len(ids)) >= size) for each, ids in pairs
        ]

    def _without_template(self, row: Row, text: str) -> Prompt:
        if not self._supervised:
            text += self._data.prefill or ""
            return Prompt(row, text, np.array(self._tokenizer.encode(text, rendered=False), np.int32), [])
        given, reply = self._tokenizer.encode(text, rendered=False), row.label
        tokens = np.array([*given, *self._tokenizer.encode(reply, rendered=True), self._tokenizer.end_token], np.int32)
        return Prompt(row, text + reply, tokens, [], np.arange(len(tokens)) >= len(given))


def open_prompts(
    config: Config, files: Files, tokenizer: Tokenizer, model: Architecture, copies: Path | None = None
) -> dict[str, Prompts]:
    return {
        name: Prompts(each.read(files, copies), each, tokenizer, model) for name, each in datasets_of(config).items()
    }
