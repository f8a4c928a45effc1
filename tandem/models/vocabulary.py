"""Between text and token ids, from either kind of file that models come with."""

import ast
import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import tokenizers
from tokenizers import decoders

from tandem.errors import InputError
from tandem.text import read_text

USUAL, TIKTOKEN = "tokenizer.json", "tiktoken.model"


class Vocabulary(Protocol):
    def encode(self, text: str, *, add_special: bool) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens, and without those of the padding that a model has beyond its tokenizer."""

    def id_of(self, word: str) -> int | None: ...

    def word_of(self, token: int) -> str | None: ...


def vocabulary_file(folder: Path) -> Path:
    return folder / (TIKTOKEN if (folder / TIKTOKEN).exists() and not (folder / USUAL).exists() else USUAL)


def read_vocabulary(folder: Path, settings: Mapping[str, Any]) -> Vocabulary:
    path = vocabulary_file(folder)
    text = read_text(path)
    try:
        return _Usual(text) if path.name == USUAL else _Tiktoken(text, _pattern(folder), settings)
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"{path} can't be read: {error}") from None


class _Bytes(dict[int, bytes]):
    """Of each token of a byte-level vocabulary. Joining them is three times as fast as the library's decoding."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__({number: b"" for number, each in backend.get_added_tokens_decoder().items() if each.special})
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]  # GPT-2 moved the others past 255.
        moved = enumerate(sorted(set(range(256)).difference(printable)), start=256)
        self._byte_of = {chr(byte): byte for byte in printable} | {chr(letter): byte for letter, byte in moved}
        self._backend = backend

    def __missing__(self, token: int) -> bytes:
        word = self._backend.id_to_token(token) or ""
        self[token] = bytes(map(self._byte_of.__getitem__, word)) if self._byte_of.keys() >= {*word} else word.encode()
        return self[token]


class _Usual:
    def __init__(self, text: str) -> None:
        self._backend = tokenizers.Tokenizer.from_str(text)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._bytes = _Bytes(self._backend) if isinstance(self._backend.decoder, decoders.ByteLevel) else None

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return self._backend.encode(text, add_special_tokens=add_special).ids

    def decode(self, tokens: Sequence[int]) -> str:
        if self._bytes is None:
            return self._backend.decode(tokens, skip_special_tokens=True)
        return b"".join(map(self._bytes.__getitem__, tokens)).decode(errors="replace")

    def id_of(self, word: str) -> int | None:
        return self._backend.token_to_id(word)

    def word_of(self, token: int) -> str | None:
        return self._backend.id_to_token(token)


class _Tiktoken:
    """Moonlight's and Kimi's, which adds no token of its own accord."""

    def __init__(self, text: str, pattern: str, settings: Mapping[str, Any]) -> None:
        import tiktoken

        ranks = {base64.b64decode(word): int(rank) for word, rank in map(str.split, filter(None, text.splitlines()))}
        added = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
        self._added = {token["content"]: number for number, token in added.items()}
        self._shown = {*ranks.values(), *(number for number, token in added.items() if not token.get("special"))}
        self._backend = tiktoken.Encoding(TIKTOKEN, pat_str=pattern, mergeable_ranks=ranks, special_tokens=self._added)

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return self._backend.encode(text, allowed_special="all")

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in tokens if token in self._shown])

    def id_of(self, word: str) -> int | None:
        return self._added.get(word)

    def word_of(self, token: int) -> str | None:
        return next((word for word, number in self._added.items() if number == token), None)


def _pattern(folder: Path) -> str:
    """How text is cut into words stands only in the model's own code, which is read here and never run."""
    for node in (node for path in folder.glob("tokenization_*.py") for node in ast.walk(ast.parse(read_text(path)))):
        match node:
            case ast.Assign([ast.Name("pat_str")], ast.Constant(str(pattern))):
                return pattern
            case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
                return "|".join(ast.literal_eval(parts))
    raise ValueError("no tokenization_*.py beside it has its pat_str")
