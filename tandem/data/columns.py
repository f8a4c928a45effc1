"""Handles the extra columns that other trainers give a meaning, such as `system`. Each is applied or refused."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tandem.data.cells import as_object, from_text, is_blank
from tandem.sample import Messages

SYSTEM, OPTIONS = ("system", "system_prompt"), ("chat_template_kwargs", "enable_thinking")
MEDIA, ONE_FILE = ("images", "videos", "audios"), ("image", "video", "audio")
MEDIA_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|mp4|avi|mov|wav|mp3|flac)$|^data:", re.IGNORECASE)
MASKS = ("loss_scale", "loss_mask", "completion_mask", "assistant_masks")
KNOWN = frozenset((*SYSTEM, *OPTIONS, *MEDIA, *ONE_FILE, *MASKS, "input", "history", "kto_tag", "completion"))

Columns = Mapping[str, Any]


class UnsupportedColumn(Exception):
    """Its arguments are the column's name and the rest of a sentence about it."""


def filled(record: Columns, ignored: tuple[str, ...]) -> Columns:
    """Returns the row's known columns that are neither empty nor ignored."""
    found = ((name, record[column]) for name, column in _known_among(tuple(record), ignored))
    return {name: value for name, value in found if not is_blank(value) and value != "[]"}


@lru_cache(maxsize=256)
def _known_among(columns: tuple[str, ...], ignored: tuple[str, ...]) -> list[tuple[str, str]]:
    known = KNOWN.difference(map(str.lower, ignored))
    return [(name, column) for column in columns if (name := column.strip().lower()) in known]


def is_media(value: Any) -> bool:
    return value is not None and bool(as_object(value) or MEDIA_FILE.search(str(value)))


def refuse_media(columns: Columns) -> None:
    """The column of `data.images_key` has been taken from these."""
    for name in (*MEDIA, *ONE_FILE):
        if name in columns and (name in MEDIA or is_media(columns[name])):
            is_image = name.startswith("image")
            reason = "images, and is not data.images_key" if is_image else "video or sound, which Tandem can't train on"
            raise UnsupportedColumn(name, f"holds {reason}")


def refuse_for_sft(columns: Columns, label: Any, has_reply: bool) -> None:
    """Refuses rows that SFT would misread: those with token weights, and KTO's, which may mark a reply as bad."""
    if name := next((name for name in MASKS if name in columns), None):
        raise UnsupportedColumn(name, 'weighs tokens, but SFT trains whole turns. Give a turn "weight": 0 to skip it')
    if str(columns.get("kto_tag")).lower() == "false":
        raise UnsupportedColumn("kto_tag", "marks the reply as a bad one, and SFT would learn it. Remove such rows")
    if str(label).lower() == "false" and has_reply:
        raise ValueError("marks the reply as a bad one, as for KTO. Remove such rows, or give --data.label_key null")
    if str(label).lower() in ("true", "false") and "completion" in columns:
        raise ValueError("rates the `completion`, as for KTO. Keep the good rows, and give --data.label_key completion")


def whole_prompt(prompt: str | Messages, prompt_key: str, columns: Columns, *, templated: bool) -> str | Messages:
    """Adds Alpaca's `input`, the `history` and the `system` message to the prompt."""
    if isinstance(prompt, str) and prompt_key.lower() == "instruction" and "input" in columns:
        prompt = f"{prompt}\n{columns['input']}"
    before = _history(columns["history"]) if isinstance(prompt, str) and "history" in columns else []
    name = next((name for name in SYSTEM if name in columns), None)
    if name and (isinstance(prompt, str) or prompt[0]["role"] != "system"):
        if not isinstance(columns[name], str):
            raise UnsupportedColumn(name, "should be the text of a system message")
        before.insert(0, {"role": "system", "content": columns[name]})
    if not before:
        return prompt
    if isinstance(prompt, str) and not templated:
        raise UnsupportedColumn(name or "history", "needs the chat template, and data.chat_template is false")
    return before + ([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)


def template_options(columns: Columns) -> dict[str, Any]:
    options = {}
    if (thinking := columns.get("enable_thinking")) is not None:
        options["enable_thinking"] = str(thinking).lower() in ("true", "1", "1.0")
    if (given := as_object(columns.get("chat_template_kwargs", {}))) is None:
        raise UnsupportedColumn("chat_template_kwargs", "should be an object")
    return options | {name: value for name, value in given.items() if value is not None}


def _history(value: Any) -> Messages:
    try:
        pairs = from_text(value) if isinstance(value, str) else value
    except ValueError:
        pairs = None
    if not isinstance(pairs, list) or not all(_is_pair(each) for each in pairs):
        raise UnsupportedColumn("history", "should be pairs of a question and its answer")
    return [{"role": ("user", "assistant")[turn], "content": text} for pair in pairs for turn, text in enumerate(pair)]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]
