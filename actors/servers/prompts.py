"""Writes prompts into a request. SGLang wants one placeholder for each image, and expands that itself."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from tandem.images.processor import Images
from tandem.images.tokens import CONTINUED, images_in
from tandem.sample import Tokens


def prompt_fields(prompts: Sequence[Tokens], images: Images | None, *, sees_our_files: bool) -> dict[str, Any]:
    if not (images and images.are_taken and any(each.min() < 0 for each in prompts)):
        return {"input_ids": list(prompts)}

    def source(number: int) -> str:
        if sees_our_files:
            return str(images.store.path(number))
        return f"data:image;base64,{base64.b64encode(images.store.content(number)).decode()}"

    short = [each[each != CONTINUED] for each in prompts]
    found = list(map(images_in, short))
    return {
        "input_ids": [np.where(each < 0, images.placeholder_id, each) for each in short],
        "image_data": [[source(number) for _, number in own] for own in found],
        "image_positions": [[at for at, _ in own] for own in found],
    }
