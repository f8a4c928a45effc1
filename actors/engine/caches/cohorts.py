"""The cache for models whose layers need transformers' own: those with windows, recurrent states or images.

Sequences that are prefilled together are a cohort, which has one of transformers' caches and is decoded as a batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.compute.batched import BatchedModel, Tokens, stacked
from actors.compute.device import Compute
from actors.engine.caches.interface import Extent

SHORT = 127
"""Prompts are padded to the longest of their cohort. That is at most twice as long, or as long as this."""


@dataclass(eq=False)
class _Cohort:
    cache: Any
    mask: Tokens  # [rows, tokens]: 0 for the padding in front
    positions: Tokens  # [rows], of the next token
    axes: tuple[int, ...]
    """The dimensions that the model's positions have before those of the rows."""


class CohortCache:
    def __init__(self, model: BatchedModel, compute: Compute, max_tokens: int, state_tokens: int) -> None:
        """`state_tokens` is the room that a sequence's recurrent state takes."""
        self._model, self._compute, self.max_tokens, self._state_tokens = model, compute, max_tokens, state_tokens
        self._rows: list[tuple[_Cohort, int]] = []

    def admits(self, extents: Sequence[Extent]) -> int:
        return self.max_tokens // (max(each.max_length for each in extents) + self._state_tokens)

    def reserve(self, extents: Sequence[Extent], num_running: int) -> bool:
        del self._rows[num_running:]
        return True

    def move(self, source: int, target: int, length: int) -> None:
        self._rows[target] = self._rows[source]

    def release(self) -> None:
        self._rows = []

    def prefill(self, prompts: Sequence[Sequence[int]], rows: Sequence[slice]) -> Tensor:
        alike, places, logits = defaultdict(list), {}, {}
        for number, prompt in enumerate(prompts):
            alike[max(SHORT, len(prompt)).bit_length()].append(number)
        for numbers in alike.values():
            tokens = [np.array(prompts[number]) for number in numbers]
            positions = stacked(list(map(self._model.positions, tokens)), left=True)
            mask = stacked(list(map(np.ones_like, tokens)), left=True)
            last, cache = self._model(stacked(tokens, left=True), positions, _last, mask=mask, keep=True)
            following = positions.max(axis=-1).reshape(-1, len(numbers)).max(axis=0) + 1
            cohort = _Cohort(cache, mask, following, positions.shape[:-2])
            for index, number in enumerate(numbers):
                places[number], logits[number] = (cohort, index), last[index]
        self._rows += [places[number] for number, span in enumerate(rows) for _ in range(span.start, span.stop)]
        return torch.stack([logits[number] for number in range(len(prompts))])

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Feeds each row its token, and returns the logits."""
        members, logits = defaultdict[_Cohort, list[int]](list), []
        for row, (cohort, _) in enumerate(self._rows):
            members[cohort].append(row)
        for cohort, rows in members.items():
            # This copies a prompt's cache for each of its rows, and drops the rows that have finished.
            if (indices := [self._rows[row][1] for row in rows]) != list(range(len(cohort.mask))):
                cohort.cache.reorder_cache(self._compute.upload(np.array(indices)))
                for index, row in enumerate(rows):
                    self._rows[row] = cohort, index
            cohort.mask = np.pad(cohort.mask[indices], ((0, 0), (0, 1)), constant_values=1)
            positions, fed = (
                np.tile(cohort.positions[indices, None], (*cohort.axes, 1, 1)),
                np.take(tokens, rows)[:, None],
            )
            logits.append(self._model(fed, positions, _last, mask=cohort.mask, cache=cohort.cache)[0])
            cohort.positions = cohort.positions[indices] + 1
        return torch.cat(logits)[self._compute.upload(np.concatenate(list(members.values())).argsort())]

    def score(self, prompt: Sequence[int], start: int) -> list[float]:
        """Returns the log-probs of a prompt's tokens after the one at `start`. Those of an image get 0."""
        tokens = np.array(prompt)
        positions, targets = stacked([self._model.positions(tokens)]), tokens[start + 1 :, None]
        logits, _ = self._model(tokens[None], positions, lambda hidden: hidden[0, start:-1])
        picked = logits.gather(1, self._compute.upload(targets.clip(min=0)))[:, 0].float()
        totals = torch.cat([each.float().logsumexp(dim=1) for each in logits.split(1024)])
        return np.where(targets[:, 0] < 0, 0, (picked - totals).cpu().numpy()).tolist()


def _last(hidden: Tensor) -> Tensor:
    return hidden[:, -1]
