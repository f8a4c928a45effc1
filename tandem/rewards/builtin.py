"""The rewards that Tandem ships."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

from tandem.sample import Sample

# A minus counts unless it is a hyphen, as in "GPT-4". Commas count only between groups of three digits.
NUMBER = re.compile(r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def first_number(sample: Sample) -> float:
    """1 if the first number in the response equals the label, else 0."""
    found = NUMBER.search(sample.response.replace("\N{MINUS SIGN}", "-"))
    label = label_as_number(sample.label)
    return float(found is not None and Decimal(found[0].replace(",", "")) == label)


def label_as_number(label: Any) -> Decimal:
    """Exact, since floats can't tell large integers apart."""
    text = str(label).strip().replace("\N{MINUS SIGN}", "-")
    try:
        number = Decimal(text.replace(",", "") if NUMBER.fullmatch(text) else text)
        if number.is_finite():
            return number
    except InvalidOperation:
        pass
    raise ValueError(f"the reward first_number needs a number as the label, but got {text[:60]!r}")


REWARDS = {"first_number": first_number}
LABEL_CHECKS = {"first_number": label_as_number}
"""Each raises ValueError for a label that its reward could never score."""
