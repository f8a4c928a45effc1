"""Finds the final answer in a response, or in a label that is a whole solution."""

import re
import unicodedata
from decimal import Decimal, InvalidOperation
from typing import Any

from tandem.chat import harmony
from tandem.data.cells import from_text
from tandem.sample import Sample

# A minus counts unless it is a hyphen, as in "GPT-4". Commas count only between groups of three digits.
NUMBER = re.compile(r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")  # An empty box only quotes the instructions.
BETWEEN_BOXES = re.compile(r"[\s,;]*(?:(?:and|or)\b[\s,]*)?(?:[A-Za-z](?:_\S+?)?\s*=\s*)?")
AROUND_BOXES = re.compile(r"\\q?quad|\\[()\[\] ,;]|[$*]")
SCIENTIFIC = re.compile(
    r"(?:(\d+(?:\.\d*)?|\.\d+)(?:\\?\s|\\[,;!])*(?:\\times|\\cdot|[x*\u00d7\u00b7\u22c5])(?:\\?\s|\\[,;!])*|(?<![\d.]))"
    r"10\s*(?:(?:\^|\*\*)\s*(?:[{(]\s*([-+]?\s*\d+)\s*[})]|([-+]?\d+))|(\u207b?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+))"
)
BRACE = re.compile(r"\\.|[{}]")
TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)
HASHED = re.compile(rf"(?<!#)#### *(\$?{NUMBER.pattern}(?= *$)|[^#\n]+(?=\s*\Z))", re.MULTILINE)
"""Matches GSM8K's `#### answer`: a number, or any text on the last line. Anything else is a Markdown heading."""
ANNOUNCED = re.compile(r"""\b(?:answer[*"]*:|(?:answer|option|choice) is\b:?)[*\s]*""", re.IGNORECASE)
DISPLAYED = re.compile(r"\\\[(.*?)\\\]|\$\$(.*?)\$\$", re.DOTALL)
AS_TEXT = re.compile(r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]*)\}")


def response_of(sample: Sample) -> str:
    """Returns the response with any reasoning in `<think>` tags, even if the chat template opened them in the prompt.

    Of gpt-oss's response it returns only the final channel.
    """
    if harmony.is_harmony(sample.response):
        return harmony.final_channel(sample.response)
    if sample.response.lstrip().startswith("[THINK]"):
        return sample.response.replace("[THINK]", "<think>").replace("[/THINK]", "</think>")
    return "<think>" * sample.prompt[-20:].rstrip().endswith("<think>") + sample.response


def after_thinking(text: str) -> str:
    """Returns the text after `</think>`. If a `<think>` is never closed, what follows it is left out."""
    return text.rpartition("</think>")[2].partition("<think>")[0].replace("\N{MINUS SIGN}", "-").strip()


def boxed(text: str) -> str | None:
    """Returns what the last box holds, with any boxes listed just before it. An unclosed last box gives None."""
    answers, following = list[str](), None
    for box in reversed([*BOX.finditer(text)]):
        if not (found := box_at(text, box.end())):
            break
        content, end = found
        gap = AROUND_BOXES.sub("", without_markup(text[end:following]))
        if following is not None and (end > following or not BETWEEN_BOXES.fullmatch(gap)):
            break
        answers, following = [content.strip(), *answers], box.start()
    return ", ".join(dict.fromkeys(answers)) if answers else None


def box_at(text: str, start: int) -> tuple[str, int] | None:
    """Returns the text from `start` to the matching closing brace, and the position after that brace."""
    depth = 1
    for brace in BRACE.finditer(text, start):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return text[start : brace.start()], brace.end()
    return None


def marked_answer(text: str) -> str | None:
    """Finds an answer in a box, in <answer> tags, after ####, or after "Answer:" or "answer is"."""
    text = after_thinking(text)
    if (in_box := boxed(text)) is not None:
        return in_box
    if found := TAGGED.findall(text) or HASHED.findall(text):
        return found[-1].strip()
    *before, rest = ANNOUNCED.split(text)
    if not before:
        return None
    if displayed := DISPLAYED.match(rest):
        return (displayed[1] or displayed[2] or "").strip()
    line = rest.partition("\n")[0].strip()
    return line if len(line.split()) < 3 or re.search(r"\d", line) else rest  # Prose may only lead up to it.


def final_answer(text: str) -> str:
    marked = marked_answer(text)
    return after_thinking(text) if marked is None else marked


def without_markup(answer: str) -> str:
    return AS_TEXT.sub(r"\1", answer)


def as_number(value: Any) -> Decimal | None:
    """Parses a number as a Decimal, since floats can't tell large integers apart."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if found := SCIENTIFIC.fullmatch(text.removeprefix("-")):
        text = "-" * text.startswith("-") + _with_exponent(found)
    try:
        number = Decimal(text.replace(",", "") if "," in text and NUMBER.fullmatch(text) else text)
    except InvalidOperation:
        return None
    return number if number.is_finite() and "_" not in text else None


def _with_exponent(scientific: re.Match[str]) -> str:
    """Rewrites a number in scientific notation in the form 8.7e8."""
    power = unicodedata.normalize("NFKC", "".join(filter(None, scientific.groups()[1:])))
    return f"{scientific[1] or 1}e{power}".replace(" ", "").replace("\N{MINUS SIGN}", "-")


def alternatives(label: Any) -> list[str]:
    """Returns a label's right answers, of which a list holds several. Raises ValueError if there is none."""
    if isinstance(label, str) and label.startswith(("['", '["')):  # A list in a cell.
        label = from_text(label)
    given = label if isinstance(label, list) else [label]
    usable = (isinstance(each, str | int | float) and str(each).strip() and each == each for each in given)
    if not given or not all(usable):
        raise ValueError(f"needs text, a number or a list of them as the label, but got {label!r:.60}")
    return list(map(str, given))
