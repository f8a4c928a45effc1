"""Computes the log-probs of given tokens, as a teacher does. It needs no KV cache."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from actors.engine.caches.cohorts import CohortCache
from actors.engine.decoder import Decoder, causal_attention

TOKENS_AT_A_TIME, LOGITS_AT_A_TIME = 8192, 1 << 25


@torch.no_grad()
def score_prompts(decoder: Decoder, prompts: Sequence[list[int]], starts: Sequence[int]) -> list[list[float]]:
    """Returns the log-probs of each prompt's tokens after the one at its start."""
    if isinstance(decoder.cache, CohortCache):
        return list(map(decoder.cache.score, prompts, starts))
    scores: list[list[float]] = []
    for part in _parts(prompts):
        scores += _score(decoder, prompts[part], starts[part])
    return scores


def _parts(prompts: Sequence[list[int]]) -> Iterator[slice]:
    first, size = 0, 0
    for at, prompt in enumerate(prompts):
        if at > first and size + len(prompt) > TOKENS_AT_A_TIME:
            yield slice(first, at)
            first, size = at, 0
        size += len(prompt)
    if prompts:
        yield slice(first, None)


def _score(decoder: Decoder, prompts: Sequence[list[int]], starts: Sequence[int]) -> list[list[float]]:
    """What all the prompts begin with is fed once. Only its attention is computed for each."""
    shared, upload = len(os.path.commonprefix(prompts)), decoder.compute.upload  # noqa: RUF071 (no paths)
    ends = np.cumsum([shared, *(len(prompt) - shared for prompt in prompts)])
    paths = [np.r_[:shared, ends[at] : ends[at + 1]] for at in range(len(prompts))]
    tokens, positions, on_device = np.zeros(ends[-1], np.int64), np.zeros(ends[-1], np.int64), list(map(upload, paths))
    for path, prompt in zip(paths, prompts, strict=True):
        tokens[path], positions[path] = prompt, range(len(prompt))

    def attend(_: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = [causal_attention(query[path], key[path], value[path], scale) for path in on_device]
        return torch.cat([outputs[0][:shared], *(each[shared:] for each in outputs)])

    hidden = decoder.forward(upload(tokens), upload(positions), attend)
    wanted = [path[start:] for path, start in zip(paths, starts, strict=True)]
    rows, targets = (
        np.concatenate([each[:-1] for each in wanted]),
        tokens[np.concatenate([each[1:] for each in wanted])],
    )
    size, found = max(1, LOGITS_AT_A_TIME // decoder.architecture.vocab_size), list[float]()
    for at in range(0, len(rows), size):
        logprobs = decoder.logits(hidden[upload(rows[at : at + size])]).float().log_softmax(dim=1)
        found += logprobs.gather(1, upload(targets[at : at + size, None]))[:, 0].tolist()
    return [each.tolist() for each in np.split(np.array(found), np.cumsum([len(each) - 1 for each in wanted])[:-1])]
