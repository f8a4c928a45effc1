"""Makes the batches of SFT and DPO. They depend only on the position in the data, so they need no journal."""

from dataclasses import replace

import numpy as np

from tandem.data.order import Mixture
from tandem.data.prompts import Prompt, Prompts
from tandem.run.checkpoints import Position
from tandem.sample import Sample


def batch(mixture: Mixture, after: Position) -> list[Sample]:
    draws = mixture.batch(after.step + 1, after.cursors)
    return [
        replace(one, source=mixture.source_of(each.group))
        for each in draws
        for one in _samples(each.group, each.prompt)
    ]


def whole(prompts: Prompts) -> list[Sample]:
    return [each for number, prompt in enumerate(prompts.all_that_fit()) for each in _samples(number, prompt)]


def _samples(group: int, conversation: Prompt) -> list[Sample]:
    """A pair becomes a group of two, with the rewards 1 and -1."""
    if not conversation.rejected:
        return [as_sample(group, conversation)]
    return [
        replace(as_sample(group, side), reward=reward) for side, reward in zip(conversation.sides, (1, -1), strict=True)
    ]


def as_sample(group: int, conversation: Prompt) -> Sample:
    """Makes a Sample whose response runs from the first trained token to the last."""
    assert conversation.mask is not None
    first, last = np.flatnonzero(conversation.mask)[[0, -1]]
    tokens, mask = conversation.tokens[: last + 1], conversation.mask[first : last + 1]
    return Sample.of_tokens(tokens[:first], tokens[first:], group, conversation.row.index, mask=mask)
