"""Makes SFT's batches. They depend only on the position in the data, so they need no journal."""

from itertools import islice

import numpy as np

from tandem.data.order import draw_prompts
from tandem.data.prompts import Prompt, Prompts
from tandem.run.checkpoints import Position
from tandem.sample import Sample


def batch(prompts: Prompts, after: Position, size: int, seed: int, shuffle: bool) -> list[Sample]:
    drawn = islice(draw_prompts(prompts, after.next_group, seed, shuffle), size)
    return [as_sample(draw.group, prompt) for draw, prompt in drawn]


def whole(prompts: Prompts) -> list[Sample]:
    return [as_sample(number, prompt) for number, prompt in enumerate(prompts.all_that_fit())]


def as_sample(group: int, conversation: Prompt) -> Sample:
    """Makes a Sample whose response runs from the first trained token to the last."""
    assert conversation.mask is not None
    first, last = np.flatnonzero(conversation.mask)[[0, -1]]
    tokens, mask = conversation.tokens[: last + 1], conversation.mask[first : last + 1]
    return Sample.of_tokens(tokens[:first], tokens[first:], group, conversation.row.index, mask=mask)
