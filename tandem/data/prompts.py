"""Rows become the exact tokens that a server will get, or that SFT trains on."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tandem.config.schema import Config
from tandem.config.task import DataConfig
from tandem.data.rows import Files, Row, Rows
from tandem.errors import InputError
from tandem.models.architecture import Architecture
from tandem.models.template import ChatTemplate
from tandem.models.tokenizer import Tokenizer
from tandem.sample import Messages, Tokens

TRAIN = "<train>"
"""Among the names of evaluation sets, the training data's."""


@dataclass(frozen=True, eq=False)
class Prompt:
    row: Row
    text: str
    tokens: Tokens
    messages: Messages
    """Empty without the chat template."""
    mask: NDArray[np.bool_] | None = None
    """In SFT, which tokens are trained."""


@dataclass(frozen=True)
class Dataset:
    """One that a run reads: which, with what columns, and how long its responses may be."""

    source: str
    data: DataConfig
    response_tokens: int
    """0 in SFT, where the rows have the replies."""

    def read(self, files: Files) -> Rows:
        return Rows(self.source, files[self.source], self.data, supervised=not self.response_tokens)


def datasets_of(config: Config) -> dict[str, Dataset]:
    data, found = config.data, {}
    if not config.eval.only:
        found[TRAIN] = Dataset(data.train, data, config.rollout.max_tokens * config.generates)
    for name, each in config.eval_sets.items():
        columns = data.model_copy(update={"prompt_key": each.prompt_key, "label_key": each.label_key})
        found[name] = Dataset(each.data, columns, each.max_tokens * config.generates)
    return found


class Prompts:
    """Each is rendered when it is asked for, so a million cost no more time than the first batch's."""

    def __init__(self, rows: Rows, dataset: Dataset, tokenizer: Tokenizer, model: Architecture) -> None:
        self.rows, self._data, self._tokenizer, self.model = rows, dataset.data, tokenizer, model
        self._supervised = not dataset.response_tokens
        self.template = ChatTemplate(tokenizer, self._data.template_options)
        room = model.context_length - dataset.response_tokens
        self.limit = min(room, self._data.max_tokens or room)
        self.rule = f"over data.max_tokens, which is {self.limit}"
        if self.limit == room:
            response = f" with a response of {dataset.response_tokens}" * bool(dataset.response_tokens)
            self.rule = f"over the model's context of {model.context_length} tokens{response}"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Prompt:
        row = self.rows[number]
        try:
            prompt = self._render(row)
        except InputError as error:
            raise InputError(f"{self.rows.where(row)}: {error}") from None
        if not len(prompt.tokens):
            raise InputError(f"{self.rows.where(row)}: the prompt has no tokens.")
        if prompt.tokens.max() >= self.model.vocab_size:
            raise InputError(
                f"{self.rows.where(row)}: the tokenizer gives id {prompt.tokens.max()}, but the model's vocabulary "
                f"ends at {self.model.vocab_size}. They don't belong together."
            )
        return prompt

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """A base model's files may not name the token with which its template ends a turn."""
        if not (self._data.chat_template and self._tokenizer.template_uses("messages")):
            return ()
        return tuple({self.template.end_of_turn} - self._tokenizer.stop_tokens)

    def fits(self, prompt: Prompt) -> bool:
        """One that doesn't is dropped. None is ever cut."""
        return len(prompt.tokens) <= self.limit

    def all_that_fit(self) -> list[Prompt]:
        if not (prompts := list(filter(self.fits, self))):
            raise self.none_fits(len(self))
        return prompts

    def none_fits(self, num_tried: int) -> InputError:
        which = "Each" if num_tried >= len(self) else f"Each of {num_tried:,} in a row"
        return InputError(f"No prompt fits. {which} of {self.rows.spool.source} is {self.rule}.")

    def _render(self, row: Row) -> Prompt:
        data = self._data
        if isinstance(row.prompt, str) and not data.chat_template:
            return self._as_it_is(row, row.prompt)
        row.tools = row.tools or list(data.tools)
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if data.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": data.system}, *messages]
        if messages[-1]["role"] != "assistant" and (reply := row.label if self._supervised else data.prefill):
            messages = [*messages, {"role": "assistant", "content": reply}]
        if not self._supervised:
            text = self.template.prompt(messages, row.tools)
            return Prompt(row, text, np.array(self._tokenizer.encode(text, rendered=True), np.int32), messages)
        text, tokens, mask = self.template.conversation(messages, row.tools)
        return Prompt(row, text, tokens, messages, mask)

    def _as_it_is(self, row: Row, text: str) -> Prompt:
        if not self._supervised:
            text += self._data.prefill or ""
            return Prompt(row, text, np.array(self._tokenizer.encode(text, rendered=False), np.int32), [])
        given, reply = self._tokenizer.encode(text, rendered=False), row.label
        tokens = np.array([*given, *self._tokenizer.encode(reply, rendered=True), self._tokenizer.end_token], np.int32)
        return Prompt(row, text + reply, tokens, [], np.arange(len(tokens)) >= len(given))


def open_prompts(config: Config, files: Files, model_folder: Path, model: Architecture) -> dict[str, Prompts]:
    tokenizer = Tokenizer(model_folder)
    return {name: Prompts(each.read(files), each, tokenizer, model) for name, each in datasets_of(config).items()}
