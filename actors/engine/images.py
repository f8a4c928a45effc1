"""Reads a request's `image_data`, and puts each image's tokens in place of its placeholder."""

import hashlib
import itertools
from functools import lru_cache
from pathlib import Path

from actors.engine.protocol import Refusal
from tandem.images.processor import Images
from tandem.images.store import NUMBERS, decoded, read_image
from tandem.images.tokens import image_run
from tandem.system.errors import InputError


class RequestImages:
    """It is not thread-safe, so call it from the thread that steps the scheduler."""

    def __init__(self, images: Images) -> None:
        numbers, self._images = itertools.count(), images
        # Equal images get one number, so that the requests of a group have equal prompts.
        self._number_of = lru_cache(1 << 16)(lambda _digest: NUMBERS[next(numbers) % len(NUMBERS)])

    def expand(
        self, prompt: list[int], given: list[str], places: list[int] | None
    ) -> tuple[list[int], dict[int, bytes]]:
        """Returns the prompt with its images, and their files. `places` has the index of each one's placeholder."""
        if not self._images.are_taken:
            raise Refusal("This model takes no image_data.")
        try:
            placeholder, contents = self._images.placeholder_id, [read_image(each, Path("/")) for each in given]
            lengths = [len(self._images.of_size(decoded(each).size).tokens) for each in contents]
        except (ValueError, InputError) as error:
            raise Refusal(f"image_data {error}.") from None
        possible = [at for at, token in enumerate(prompt) if token == placeholder]
        places = possible if places is None else places
        if len(places) != len(given) or sorted({*places} & {*possible}) != places:
            raise Refusal(f"There are {len(given)} images, and the prompt needs one token {placeholder} for each.")
        numbers, expanded = [self._number_of(hashlib.sha256(each).digest()) for each in contents], list(prompt)
        for at, number, length in reversed(list(zip(places, numbers, lengths, strict=True))):
            expanded[at : at + 1] = image_run(number, length)
        return expanded, dict(zip(numbers, contents, strict=True))
