"""A model's tokenizer and chat template, without the torch that `AutoTokenizer` imports."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tandem.errors import InputError
from tandem.models.vocabulary import read_vocabulary
from tandem.sample import Messages
from tandem.text import read_json, read_text

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        settings = self._optional("special_tokens_map.json") | self._optional("tokenizer_config.json")
        self._vocabulary = read_vocabulary(folder, settings)
        self._special: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._template = self._find_template(settings.get("chat_template"))
        self._template_words = set(re.findall(r"\w+", self._template or ""))

    @cached_property
    def stop_tokens(self) -> set[int]:
        """Every id that the model's files say ends a response."""
        ids = [self._vocabulary.id_of(self._special.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            value = self._optional(name).get("eos_token_id")
            ids += value if isinstance(value, list) else [value]
        return {token for token in ids if token is not None}

    @property
    def end_token(self) -> int:
        named = self._vocabulary.id_of(self._special.get("eos_token", ""))
        if named is None and not self.stop_tokens:
            raise InputError(f"{self.folder} names no eos_token, so nothing could end a reply.")
        return min(self.stop_tokens) if named is None else named

    def template_uses(self, name: str) -> bool:
        return name in self._template_words

    def render(self, messages: Messages, **options: Any) -> str:
        """The options are those of transformers' `apply_chat_template`."""
        from transformers.utils.chat_template_utils import render_jinja_template  # a second that text prompts don't pay

        if self._template is None:
            raise InputError(
                f"{self.folder} has no chat template. Use an instruct model, or text prompts with "
                "--data.chat_template false."
            )
        texts, _ = render_jinja_template([messages], chat_template=self._template, **self._special | options)
        return texts[0]

    def encode(self, text: str, *, rendered: bool) -> list[int]:
        """A template writes the special tokens that its model needs. Other text gets them, but never twice."""
        has_bos = "bos_token" in self._special and text.startswith(self._special["bos_token"])
        return self._vocabulary.encode(text, add_special=not (rendered or has_bos))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(tokens)

    def word_of(self, token: int) -> str | None:
        """How a special token is written."""
        return self._vocabulary.word_of(token)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def _find_template(self, in_settings: str | list[dict[str, str]] | None) -> str | None:
        if (self.folder / "chat_template.jinja").exists():
            return read_text(self.folder / "chat_template.jinja")
        if isinstance(in_settings, list):
            return next((entry["template"] for entry in in_settings if entry["name"] == "default"), None)
        return in_settings


def write_byte_tokenizer(folder: Path, vocab_size: int) -> None:
    """For random weights without a model's own files: a token for each byte, and ChatML."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    if vocab_size < len(words):
        raise InputError(f"vocab_size is {vocab_size}, but a tokenizer of bytes needs {len(words)}.")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[2], "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": words.index(special[2])}))
