"""The rewards for mathematics. We find the final answers, and math-verify says whether they are equal."""

import logging
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

from tandem.rewards.answers import (
    NUMBER,
    after_thinking,
    alternatives,
    as_number,
    boxed,
    final_answer,
    marked_answer,
    response_of,
    without_markup,
)
from tandem.sample import Sample

LATEX_WORDS = re.compile(r"\\(?:text|mathrm|mbox|begin|end)\w*\{[^{}]*\}|\\[A-Za-z]+")
A_WORD = re.compile(r"\b[A-Za-z]{3,}\b|\bis\b|\n")
WITH_UNIT = re.compile(rf"({NUMBER.pattern})(?: (?!hundred|thousand|[a-z]+illion|squared|cubed)[a-z]{{4,}})+")
LAST_FORMULA = re.compile(r"(?<!\S)(\S{0,40}\\[A-Za-z]\S{0,40}?)\.?$")
TWO_WORDS = re.compile(r"\b[A-Za-z]{2,} [A-Za-z]{2,}\b")


def math(sample: Sample) -> float:
    """1 if the response's final answer equals the label's, else 0."""
    return float(any(_equal(label, response_of(sample)) for label in alternatives(sample.label)))


def in_box(sample: Sample) -> float:
    """1 if the last box holds the label's answer, wherever it stands."""
    answer = boxed(sample.response)
    return float(
        answer is not None and any(_equal(each, rf"\boxed{{{answer}}}") for each in alternatives(sample.label))
    )


def deepscaler(sample: Sample) -> float:
    """As `boxed`, but only after `</think>`."""
    _, thought, rest = sample.response.rpartition("</think>")
    return in_box(replace(sample, response=rest)) if thought else 0.0


def dapo(sample: Sample) -> float:
    """1 if a marked answer equals the label's, else -1."""
    return 1.0 if marked_answer(response_of(sample)) is not None and math(sample) else -1.0


REWARDS = {"math": math, "boxed": in_box, "deepscaler": deepscaler, "dapo": dapo}


def warm_up() -> None:
    """Its imports and its first parse take seconds, which should not count against a sample's deadline."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that it has no deadline of its own.
    _equal(r"\frac{1}{2}", "So it is 0.5.")


def _equal(label: str, response: str) -> bool:
    expected, given = (_bare(final_answer(text)) for text in (label, response))
    if not given:
        return False
    if None not in (numbers := [as_number(each) for each in (expected, given)]):
        return numbers[0] == numbers[1]
    if re.fullmatch(r"[A-Za-z]{4,}", word := without_markup(expected)):  # It would be a product of its letters.
        return word.casefold() == without_markup(given).casefold()
    from math_verify import verify

    gold, answer = _parse(label, TWO_WORDS), _parse(response, A_WORD)
    if not gold:
        raise ValueError(f"math-verify finds no answer in the label {label!r:.200}")
    # Its own deadline would score 0 in silence, and can't interrupt one long integer operation.
    return verify(gold, answer, timeout_seconds=None)


def _parse(text: str, prose: re.Pattern[str]) -> list[Any]:
    from math_verify import parse

    answer = final_answer(text)
    if isinstance(number := as_number(_bare(answer)), Decimal) and abs(number.adjusted()) < 100:
        return parse(rf"\boxed{{{number:f}}}", parsing_timeout=None)
    is_prose = boxed(after_thinking(text)) is None and prose.search(LATEX_WORDS.sub("", answer))
    in_prose = None
    if is_prose:
        sentence = answer if re.search(r"\$|\\[(\[]", answer) else LAST_FORMULA.sub(r"$\1$", answer)
        in_prose = parse("The answer is " * (marked_answer(text) is not None) + sentence, parsing_timeout=None)
    return in_prose or (parse(rf"\boxed{{{_bare(answer)}}}", parsing_timeout=None) if len(answer) < 1000 else [])


def _bare(answer: str) -> str:
    """Without what stands around a formula."""
    answer = re.sub(r"\\?\$|^\\[(\[]|\\[)\]]$", "", answer.strip("* ").removesuffix(".").strip("* ")).strip()
    answer = re.sub(r"(?<=\d)(?:\\,|\{,\}|,\\!)(?=\d{3})", ",", answer)
    return number[1] if (number := WITH_UNIT.fullmatch(answer)) else answer
