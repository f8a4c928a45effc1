"""Encodes and decodes text, with either a `tokenizer.json` or a `tiktoken.model`."""

import ast
import base64
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders

from tandem.system.errors import InputError
from tandem.system.text import read_json, read_text

TOKENIZER_JSON, TIKTOKEN = "tokenizer.json", "tiktoken.model"
Decode = Callable[[Sequence[int] | NDArray[np.int32]], str]

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Our batches have one text, and its threads forbid a fork.


class Vocabulary(Protocol):
    added: Mapping[str, int]
    """The tokens that are matched whole, before any other text."""
    special: Set[int]

    def encode(self, text: str, *, add_special: bool) -> list[int]: ...

    def encode_ordinary(self, text: str) -> list[int]:
        """Encodes text as ordinary characters, with no added tokens, as if in the middle of a longer text."""

    def decoder(self, hidden: Set[int]) -> Decode:
        """Returns a decoder that skips the `hidden` tokens, and the ids that a model has beyond its tokenizer."""

    def id_of(self, word: str) -> int | None: ...

    def word_of(self, token: int) -> str | None: ...


def vocabulary_file(folder: Path) -> Path:
    only_tiktoken = (folder / TIKTOKEN).exists() and not (folder / TOKENIZER_JSON).exists()
    return folder / (TIKTOKEN if only_tiktoken else TOKENIZER_JSON)


def read_vocabulary(folder: Path, settings: Mapping[str, Any]) -> Vocabulary:
    path = vocabulary_file(folder)
    if not path.exists() and any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
        raise InputError(
            f"{folder} has no {TOKENIZER_JSON}, only an older form. To write it, run this in that folder: python -c "
            "\"from transformers import AutoTokenizer; AutoTokenizer.from_pretrained('.').save_pretrained('.')\""
        )
    text = read_text(path)
    try:
        if path.name == TIKTOKEN:
            return _TiktokenVocabulary(text, _pattern(folder), settings)
        return _TokenizersVocabulary(text, folder, settings)
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"{path} can't be read: {error}") from None


class _ByteDecoder:
    """Joins the bytes of a byte-level vocabulary's tokens, which is 10 times as fast as the library's decode."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: Set[int]) -> None:
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]  # GPT-2 moved the others past 255.
        moved = enumerate(sorted(set(range(256)).difference(printable)), start=256)
        self._byte_of = {chr(byte): byte for byte in printable} | {chr(letter): byte for letter, byte in moved}
        size = 2 + max(backend.get_vocab().values())  # The last entry stands for all ids beyond the tokenizer.
        self._backend, self._bytes, self._is_known = backend, np.full(size, b"", object), np.zeros(size, bool)
        self._is_known[[*hidden]] = True

    def __call__(self, tokens: Sequence[int] | NDArray[np.int32]) -> str:
        ids = np.minimum(np.asarray(tokens, np.intp), len(self._bytes) - 1)
        for token in ids[~self._is_known[ids]].tolist():
            word = self._backend.id_to_token(token) or ""
            is_mapped = self._byte_of.keys() >= {*word}
            self._bytes[token] = bytes(map(self._byte_of.__getitem__, word)) if is_mapped else word.encode()
            self._is_known[token] = True
        return b"".join(self._bytes[ids].tolist()).decode(errors="replace")


class _TokenizersVocabulary:
    def __init__(self, text: str, folder: Path, settings: Mapping[str, Any]) -> None:
        self._backend = backend = tokenizers.Tokenizer.from_str(text)
        backend.no_truncation()
        backend.no_padding()
        backend.add_tokens([*_listed_tokens(folder, settings)])
        known = {each.content for each in backend.get_added_tokens_decoder().values()}
        named = dict.fromkeys(_named_tokens(settings))
        backend.add_special_tokens([word for word in named if word not in known])
        added = backend.get_added_tokens_decoder()
        self.added: Mapping[str, int] = {each.content: number for number, each in added.items()}
        self.special: Set[int] = {number for number, each in added.items() if each.special or each.content in named}

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        # Unlike `encode`, this tracks no offsets, and lets other threads run.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids

    def encode_ordinary(self, text: str) -> list[int]:
        return self._bare.encode("\ufdd3" + text.replace("\ufdd3", "\ufffd")).ids[1:]

    def decoder(self, hidden: Set[int]) -> Decode:
        if not isinstance(self._backend.decoder, decoders.ByteLevel):
            return lambda ids: self._backend.decode([int(n) for n in ids if n not in hidden], skip_special_tokens=False)
        return _ByteDecoder(self._backend, hidden)

    @cached_property
    def _bare(self) -> tokenizers.Tokenizer:
        """The tokenizer without its added tokens, except for one that stands for the preceding text."""
        bare = tokenizers.Tokenizer(self._backend.model)
        bare.normalizer, bare.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        bare.add_special_tokens(["\ufdd3"])
        return bare

    def id_of(self, word: str) -> int | None:
        return self._backend.token_to_id(word)

    def word_of(self, token: int) -> str | None:
        return self._backend.id_to_token(token)


class _TiktokenVocabulary:
    """The vocabulary of Moonlight and Kimi, which never adds a special token by itself."""

    def __init__(self, text: str, pattern: str, settings: Mapping[str, Any]) -> None:
        import tiktoken

        ranks = {base64.b64decode(word): int(rank) for word, rank in map(str.split, filter(None, text.splitlines()))}
        added = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
        self._added = {token["content"]: number for number, token in added.items()}
        self.added: Mapping[str, int] = self._added
        self.special: Set[int] = {number for number, token in added.items() if token.get("special")}
        self._known = {*ranks.values(), *added}
        self._backend = tiktoken.Encoding(TIKTOKEN, pat_str=pattern, mergeable_ranks=ranks, special_tokens=self._added)

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return self._backend.encode(text, allowed_special="all")

    def encode_ordinary(self, text: str) -> list[int]:
        return self._backend.encode_ordinary(text)

    def decoder(self, hidden: Set[int]) -> Decode:
        shown = self._known - hidden
        return lambda tokens: self._backend.decode([int(token) for token in tokens if token in shown])

    def id_of(self, word: str) -> int | None:
        return self._added.get(word)

    def word_of(self, token: int) -> str | None:
        return next((word for word, number in self._added.items() if number == token), None)


def _listed_tokens(folder: Path, settings: Mapping[str, Any]) -> Iterator[tokenizers.AddedToken]:
    """The added tokens in the tokenizer's settings, by id. They extend or override those of tokenizer.json."""
    listed = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in settings and (older := folder / "added_tokens.json").exists():
        named = {*_named_tokens(settings)}
        listed = {number: {"content": word, "special": word in named} for word, number in read_json(older).items()}
    for _, token in sorted(listed.items()):
        yield tokenizers.AddedToken(**{name: value for name, value in token.items() if name != "__type"})


def _named_tokens(settings: Mapping[str, Any]) -> Iterator[str]:
    """The special tokens that the settings name, in the order in which transformers adds the new ones."""
    tokens = [settings.get(f"{name}_token") for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    further = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    tokens += further.values() if isinstance(further, dict) else further
    return (token["content"] if isinstance(token, dict) else token for token in tokens if token)


def _pattern(folder: Path) -> str:
    """Finds the pre-tokenizer's regex, which exists only in the model's own code. That code is parsed, never run."""
    for node in (node for path in folder.glob("tokenization_*.py") for node in ast.walk(ast.parse(read_text(path)))):
        match node:
            case ast.Assign([ast.Name("pat_str")], ast.Constant(str(pattern))):
                return pattern
            case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
                return "|".join(ast.literal_eval(parts))
    raise ValueError("no tokenization_*.py beside it has its pat_str")
