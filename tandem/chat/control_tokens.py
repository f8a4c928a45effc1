"""Prevents token injection: outside text, such as a tool's result, never becomes a token like `<|im_end|>`.

Before the template is rendered, each control token in such text is replaced by an escape. The escape is then encoded
as the token's ordinary characters.
"""

import re
from collections.abc import Mapping

from tandem.chat.vocabulary import Vocabulary

ESCAPE = re.compile("\ufdd0([0-9]+)\ufdd0")
"""An escape is a token's id between two noncharacters, which Unicode reserves for a program's internal use."""
TAG = re.compile(r"</?\w+>")


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        """Finds the special tokens, and the added ones that the template writes, such as Qwen's `<tool_response>`."""
        self._vocabulary = vocabulary
        self._ids: Mapping[str, int] = {
            word: token
            for word, token in vocabulary.added.items()
            if token in vocabulary.special or (word.startswith(("<", "[")) and word in template)
        }
        self._words = {str(token): word for word, token in self._ids.items()}
        self._spelling = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or '(?!)'})")

    def spelled_in(self, text: str) -> list[str]:
        """Lists the control tokens in a text, except tags such as `<think>`, which are often there on purpose."""
        return [word for word in self._spelling.findall(text) if not TAG.fullmatch(word) or word in ("<s>", "</s>")]

    def escape(self, text: str, *, keep_tags: bool = False) -> str:
        def escaped(found: re.Match[str]) -> str:
            token = self._ids[found[0]]
            kept = keep_tags and TAG.fullmatch(found[0]) and token not in self._vocabulary.special
            return found[0] if kept else f"\ufdd0{token}\ufdd0"

        return self._spelling.sub(escaped, text)

    def unescape(self, text: str) -> str:
        return ESCAPE.sub(lambda found: self._words.get(found[1], found[0]), text)

    def encode(self, text: str) -> list[int]:
        """Encodes a rendered template, which may contain escapes."""
        if not ESCAPE.search(text):
            return self._vocabulary.encode(text, add_special=False)
        tokens, ordinary = [], ""
        for piece in self._spelling.split(text):
            if ESCAPE.search(piece):
                tokens += self._vocabulary.encode(ordinary, add_special=False)
                tokens += self._vocabulary.encode_ordinary(self.unescape(piece))
                ordinary = ""
            else:
                ordinary += piece
        return tokens + self._vocabulary.encode(ordinary, add_special=False)
