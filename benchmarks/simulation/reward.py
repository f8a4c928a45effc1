"""A reward for simulated responses, under which dynamic sampling keeps about half of the groups."""

import random

from tandem.sample import Sample


def half_differ(sample: Sample) -> float:
    return len(sample.response_tokens) % 2 * (random.Random(sample.row).random() < 0.5)
