"""Rows become the exact tokens that a server will get."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem.data.rows import Row
from tandem.errors import InputError
from tandem.models.architecture import Architecture
from tandem.models.tokenizer import Tokenizer
from tandem.sample import Tokens


@dataclass(frozen=True, eq=False)
class Prompt:
    row: Row
    text: str
    tokens: Tokens


@dataclass(frozen=True)
class Renderer:
    tokenizer: Tokenizer
    model: Architecture
    chat_template: bool
    max_response_tokens: int

    def render(self, row: Row) -> Prompt:
        if isinstance(row.prompt, str) and not self.chat_template:
            text, rendered = row.prompt, False
        else:
            messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
            try:
                text, rendered = self.tokenizer.render(messages), True
            except InputError:
                raise
            except Exception as error:  # A template is the model's own code, and may raise anything.
                raise InputError(f"{row.where}: the model's chat template refuses this prompt: {error}") from None
        tokens = np.array(self.tokenizer.encode(text, rendered=rendered), dtype=np.int32)
        if not len(tokens):
            raise InputError(f"{row.where}: the prompt has no tokens.")
        if tokens.max() >= self.model.vocab_size:
            raise InputError(
                f"{row.where}: the tokenizer gives id {tokens.max()}, but the model's vocabulary ends at "
                f"{self.model.vocab_size}. They don't belong together."
            )
        return Prompt(row, text, tokens)

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.tokens) + self.max_response_tokens <= self.model.context_length

    def render_all(self, rows: Sequence[Row]) -> list[Prompt]:
        """Those that leave room for a whole response. None is ever cut."""
        prompts = [prompt for prompt in map(self.render, rows) if self.fits(prompt)]
        if not prompts:
            raise InputError(
                f"No prompt fits ({rows[0].where} and on): with rollout.max_tokens {self.max_response_tokens}, "
                f"each is over the model's context of {self.model.context_length} tokens."
            )
        return prompts
