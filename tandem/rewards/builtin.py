"""The built-in rewards, and the checks of their labels."""

import re
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from tandem.rewards import choices, code, judge, mathematics, slime
from tandem.rewards.answers import NUMBER, alternatives, as_number, final_answer, response_of, without_markup
from tandem.sample import Sample

DIGIT = re.compile(r"\d")
WORD = re.compile(rf"{NUMBER.pattern}(?!\w)|\w+")
ARTICLES = {"a", "an", "the"}


def first_number(sample: Sample) -> float:
    """Gives 1 if the first number in the response equals the label, else 0."""
    text = sample.response.replace("\N{MINUS SIGN}", "-")
    digit = DIGIT.search(text)  # A fast skip over words. Only a sign and a point can precede a number's first digit.
    found = digit and NUMBER.search(text, max(0, digit.start() - 2))
    label = _label_as_number(sample.label)
    return float(found is not None and as_number(found[0]) == label)


def exact_match(sample: Sample) -> float:
    """Gives 1 if the final answer equals the label, ignoring case, punctuation and articles."""
    return float(_words(final_answer(response_of(sample))) in map(_words, alternatives(sample.label)))


def f1(sample: Sample) -> float:
    """Gives the F1 score between the words of the final answer and those of the label."""
    given = Counter(_words(final_answer(response_of(sample))))
    wanted = (Counter(_words(label)) for label in alternatives(sample.label))
    return max(2 * (given & each).total() / (given.total() + each.total()) for each in wanted)


def multiple_choice(sample: Sample) -> float:
    """Gives 1 if the response chooses the label's letter."""
    return float(choices.chosen(response_of(sample)) == _label_as_letter(sample.label))


def from_agent(sample: Sample) -> float:
    """Stands in for an agent's return value. Only a sample without an agent gets here."""
    raise ValueError("from_agent is what an agent returns, and this sample had no agent.")


def none(_: Sample) -> float:
    """Gives 0, for distillation, where only the teacher counts."""
    return 0


def _words(text: str) -> list[str]:
    joined = re.sub(r"(?<=[^\W\d])[.'\u2019](?=[^\W\d])|(?<=\d),(?=\d{3})", "", without_markup(text).casefold())
    # pandas writes the label 4 as 4.0.
    words = [re.sub(r"(?<=\d)\.0$", "", word) for word in WORD.findall(joined)] or text.split()
    return [word for word in words if word not in ARTICLES] or words


def _label_as_number(label: Any) -> Decimal:
    if (number := as_number(label)) is None:
        raise ValueError(f"needs a number as the label, but got {label!r:.60}")
    return number


def _label_as_letter(label: Any) -> str:
    if not (letter := re.fullmatch(r"\(?([A-J])[).]?", str(label).strip().upper())):
        raise ValueError(f"needs a letter from A to J as the label, but got {label!r:.60}")
    return letter[1]


# To add a built-in reward, write its function and name it in the tuple below. One that needs no label goes last.
REWARDS: dict[str, Callable[[Sample], Any]] = dict(slime.REWARDS)
REWARDS |= {each.__name__: each for each in (mathematics.math, first_number, exact_match, f1, multiple_choice)}
LABEL_CHECKS: dict[str, Callable[..., object]] = dict.fromkeys(REWARDS, alternatives)
"""Each raises ValueError for a label that its reward could never score."""
LABEL_CHECKS |= {"first_number": _label_as_number, "multiple_choice": _label_as_letter}
LABEL_CHECKS["code"] = code.tests_of
REWARDS |= {"from_agent": from_agent, "judge": judge.score, "none": none}
BUILT_IN = (*REWARDS, "code")
"""`code` is not among the functions, because it is made from its settings."""
