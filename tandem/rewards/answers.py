"""Finds the final answer in a response, or in a label that is a whole solution."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

# A minus counts unless it is a hyphen, as in "GPT-4". Commas count only between groups of three digits.
NUMBER = re.compile(r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
BRACE = re.compile(r"\\.|[{}]")
MARKS = (
    re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL),
    re.compile(r"(?<!#)#### *([^#\n]+)\s*\Z"),  # Before the last line it is a heading.
    re.compile(r"\banswer\**:\**\s*(\S.*)", re.IGNORECASE),
)


def after_thinking(text: str) -> str:
    """Thoughts that never end are followed by nothing."""
    return text.rpartition("</think>")[2].partition("<think>")[0].replace("\N{MINUS SIGN}", "-").strip()


def boxed(text: str) -> str | None:
    """What the last box holds, if it is closed."""
    if not (boxes := list(BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 1
    for brace in BRACE.finditer(text, start):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return text[start : brace.start()].strip()
    return None


def final_answer(text: str) -> str:
    """In a box, in <answer> tags, after #### or after "Answer:". Without any of those, all of the text."""
    text = after_thinking(text)
    if (in_box := boxed(text)) is not None:
        return in_box
    return next((found[-1].strip() for mark in MARKS if (found := mark.findall(text))), text)


def as_number(value: Any) -> Decimal | None:
    """Exact, since floats can't tell large integers apart."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    try:
        number = Decimal(text.replace(",", "") if "," in text and NUMBER.fullmatch(text) else text)
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def alternatives(label: Any) -> list[str]:
    """A list is several right answers. Raises ValueError if there is none."""
    given = label if isinstance(label, list) else [label]
    if not given or not all(
        isinstance(each, str | int | float) and str(each).strip() and each == each for each in given
    ):
        raise ValueError(f"needs text, a number or a list of them as the label, but got {label!r:.60}")
    return list(map(str, given))
