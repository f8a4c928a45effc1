"""Lays out a batch's episodes as the sequences that the trainer computes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tandem.batch.shard import Indices
from tandem.columns import LOGPROBS, pad_columns
from tandem.sample import Sample, num_shared


def sequences_of(samples: Sequence[Sample]) -> tuple[list[Sample], Indices]:
    """Returns all sequences, and for each the index of its sample. Those with one `group` have one prompt.

    An agent may give each sequence a prompt of its own. Then the prompt is what they all begin with, and the rest joins
    the response untrained, where packing still computes a shared prefix once.
    """
    sequences, owners = list[Sample](), list[int]()
    for number, sample in enumerate(samples):
        # The order in which concurrent sub-agents finished must not change the bits.
        others = sorted(
            sample.other_sequences, key=lambda each: (bytes(each.prompt_tokens), bytes(each.response_tokens))
        )
        sequences += [*others, sample]
        owners += [number] * (len(others) + 1)
    alike = defaultdict(list)
    for at, (owner, each) in enumerate(zip(owners, sequences, strict=True)):
        alike[samples[owner].group, each.prompt_tokens[0]].append(at)
    for group, members in enumerate(alike.values()):
        first, prompts = sequences[members[0]].prompt_tokens, (sequences[at].prompt_tokens for at in members)
        size = min(len(first) if each is first else num_shared(first, each) for each in prompts)
        for at in members:
            sequences[at] = _with_prompt_size(replace(sequences[at], group=group), size)
    return sequences, np.array(owners)


def _with_prompt_size(sequence: Sample, size: int) -> Sample:
    if not len(rest := sequence.prompt_tokens[size:]):
        return sequence
    columns = pad_columns(sequence.columns, len(rest))
    mask = np.ones(len(sequence.response_tokens), bool) if sequence.mask is None else sequence.mask
    return replace(
        sequence,
        prompt_tokens=sequence.prompt_tokens[:size],
        response_tokens=np.append(rest, sequence.response_tokens),
        logprobs=columns[LOGPROBS],
        columns=columns,
        mask=np.pad(mask, (len(rest), 0)),
    )
