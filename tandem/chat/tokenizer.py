"""A model's tokenizer and chat template, without the torch that `AutoTokenizer` imports."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from tandem.chat.control_tokens import ControlTokens
from tandem.chat.messages import refuse_image
from tandem.chat.vocabulary import Decode, read_vocabulary
from tandem.images.processor import Images
from tandem.images.tokens import MARK
from tandem.sample import Messages
from tandem.system.errors import InputError
from tandem.system.text import read_json, read_text

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Tokenizer:
    def __init__(self, folder: Path, template: str | None = None, images: Images | None = None) -> None:
        """If `template` is given, it replaces the model's own. Without `images`, it takes only text."""
        self.folder, self.images = folder, images
        settings = self._optional("special_tokens_map.json") | self._optional("tokenizer_config.json")
        self._vocabulary = read_vocabulary(folder, settings)
        self._special: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.template = template or template_of(folder)
        self.response_template: dict[str, Any] | None = None if template else settings.get("response_template")
        """The model's own description of its replies, for transformers' parser."""
        self._template_words = set(re.findall(r"\w+", self.template or ""))
        self.uses_harmony = "<|channel|>final<|message|>" in (self.template or "")
        """Whether the template writes gpt-oss's channels."""
        self.calls_in_metadata = "<|observation|>" in (self.template or "") and self.template_uses("metadata")
        """Whether a call is a turn whose first line, its `metadata`, names the tool, as in GLM-4."""
        self.special, self.word_of = self._vocabulary.special, self._vocabulary.word_of
        self.decode = self._vocabulary.decoder(self.special)
        """Decodes tokens to text without any special token, as a server does."""

    @cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self._vocabulary, self.template or "")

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
        """Renders the chat template. The options are those of transformers' `apply_chat_template`."""
        from transformers.utils.chat_template_utils import render_jinja_template  # The import takes a second.

        if self.template is None:
            raise InputError(
                f"{self.folder} has no chat template. Give one with --data.template: a Jinja file, or a model that has "
                "one, such as this one's instruct version."
            )
        render = partial(render_jinja_template, chat_template=self.template, **self._special | options)
        if not (self.images and self.images.are_taken):
            return render([messages])[0][0]
        marks, given = list[str](), list(messages)
        for at, message in enumerate(messages):
            if isinstance(text := message.get("content"), str) and (MARK.search(text) or self._takes_only_parts):
                marks, given[at] = marks + [found[0] for found in MARK.finditer(text)], self.images.as_parts(message)
        return self.images.with_marks(render([given])[0][0], marks) if marks else render([given])[0][0]

    def add_image(self, given: Any, base: Path | None = None) -> str:
        """See `Images.add`."""
        return self.images.add(given, base) if self.images else refuse_image(given)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some vision models' templates drop a message's content unless it is a list."""
        from transformers.utils.chat_template_utils import render_jinja_template

        question = {"role": "user", "content": "\ufdd2"}
        with suppress(Exception):  # A template is the model's own code, and may raise anything.
            return (
                "\ufdd2" not in render_jinja_template([[question]], chat_template=self.template, **self._special)[0][0]
            )
        return True

    def encode(self, text: str, *, rendered: bool) -> list[int]:
        """Encodes text. It adds the model's special tokens, unless a template rendered the text or it has a BOS."""
        has_bos = "bos_token" in self._special and text.startswith(self._special["bos_token"])
        return self._vocabulary.encode(text, add_special=not (rendered or has_bos))

    def reply_decoder(self, ends: Collection[int]) -> Decode:
        """Returns a decoder that drops only BOS, end and padding tokens. Tags like `<think>` stay, even if special."""
        named = (self._vocabulary.id_of(self._special.get(f"{name}_token", "")) for name in ("bos", "eos", "pad"))
        return self._vocabulary.decoder(self.special & {*named, *self.stop_tokens, *ends})

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}


def template_of(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    files = (folder / name for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, (read_json(path).get("chat_template") for path in files if path.exists())), None)
    if isinstance(found, list):
        return next((entry["template"] for entry in found if entry["name"] == "default"), None)
    return found


def write_byte_tokenizer(folder: Path, vocab_size: int) -> None:
    """Writes a byte-level tokenizer with a ChatML template, for random weights that have no tokenizer files."""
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
