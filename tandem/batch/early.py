"""Divides a batch into parts of whole groups, so that the trainer can begin before the last response has ended."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from tandem.sample import Sample

Taken = Mapping[int, int]
"""The groups that the trainer has been given, each with a checksum."""


def next_part(groups: Iterable[Sequence[Sample]], taken: Taken, min_tokens: int) -> list[Sample]:
    """Returns the samples of finished groups that are new, if there are enough. A group is left for the last part."""
    samples = [each for group in [each for each in groups if each[0].group not in taken][:-1] for each in group]
    return samples if sum(len(each.response_tokens) for own in samples for each in own.sequences) >= min_tokens else []


def last_part(batch: Sequence[Sample], taken: Taken) -> list[Sample]:
    """Returns the rest of the batch. That is all of it, if a new session has had to sample a taken group again."""
    rest = [each for each in batch if each.group not in taken]
    return rest if rest and checksums([each for each in batch if each.group in taken]) == taken else list(batch)


def checksums(samples: Sequence[Sample]) -> dict[int, int]:
    return {
        group: hash(tuple((each.reward, zlib.crc32(each.response_tokens.tobytes())) for each in own))
        for group, own in groupby(samples, lambda sample: sample.group)
    }
