"""An image has a number, and stands in a message's text as a mark, and among tokens as a run of negative numbers.

The run begins with minus the image's number, and goes on with CONTINUED. So two sequences that show different images
have different tokens, and all that compares tokens, to share a prefix or to find a journalled turn, holds for images.
"""

import re

import numpy as np
from numpy.typing import NDArray

CONTINUED = -1
MARK = re.compile("\ufdd4([0-9]{1,10})\ufdd4")
"""A number between two noncharacters, which Unicode reserves for a program's internal use."""


def mark(number: int) -> str:
    return f"\ufdd4{number}\ufdd4"


def image_run(number: int, length: int) -> list[int]:
    return [-number, *[CONTINUED] * (length - 1)]


def images_in(tokens: NDArray[np.integer]) -> list[tuple[int, int]]:
    """Returns where each image begins, and its number."""
    return [(at, -int(tokens[at])) for at in np.flatnonzero(tokens < CONTINUED).tolist()]
