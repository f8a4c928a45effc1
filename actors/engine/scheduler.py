"""Continuous batching: sequences join the batch as they come, and leave it as they end."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.engine.caches.cohorts import CohortCache
from actors.engine.caches.interface import Extent
from actors.engine.caches.prefixes import PrefixCache
from actors.engine.decoder import Decoder
from actors.engine.protocol import SamplingParams
from actors.engine.sampling import Kept, sample
from actors.engine.scoring import score_prompts

MAX_RUNNING = 256
PREFILL_TOKENS = 2048
"""Prompts are computed together up to this many tokens."""
PREFIX_BYTES = 1 << 30

ABORTED = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}


@dataclass(eq=False)
class Generation:
    """One sequence, from its request to its end."""

    id: str
    prompt: list[int]
    params: SamplingParams
    stop_tokens: frozenset[int]
    random: random.Random
    stop_string_in: Callable[[list[int]], str | None] = lambda _: None
    """Finds a stop string that the last of these tokens completes."""
    on_finish: Callable[[], object] = lambda: None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    """The version of the weights that sampled each token."""
    kept: list[Kept] | None = None
    """Each token's sampling mask, if they are wanted."""
    score_from: int | None = None
    """The log-probs of the prompt's tokens after this one are wanted."""
    prompt_logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    """How much of the prompt was computed for another sequence."""
    context: object = None
    """An identity that running sequences share if all but their last tokens are the same."""
    finish_reason: dict[str, Any] | None = None
    images: dict[int, bytes] = field(default_factory=dict)
    """The files of the images in its prompt, by their numbers."""
    shares_prefixes: bool = True
    """Whether it may use the keys and values of earlier requests, and leave its own for later ones."""
    may_continue: bool = False
    """Whether its response is worth keeping too, since it may be a turn of a conversation."""

    @property
    def extent(self) -> Extent:
        return Extent(len(self.prompt) + len(self.tokens), len(self.prompt) + self.params.max_new_tokens)

    def finish(self, reason: dict[str, Any]) -> None:
        self.finish_reason = reason
        self.on_finish()


class Scheduler:
    """Decides which sequences each step computes. It is not thread-safe, so make all calls from one thread."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._waiting: deque[list[Generation]] = deque()  # Each entry has one context, which it computes once.
        self._running: list[Generation] = []  # Number i owns row i of the cache.
        self._prefixes = PrefixCache(PREFIX_BYTES)
        self.weight_version = "default"

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def holds_cache(self) -> bool:
        return bool(self._running)

    def add(self, generations: list[Generation]) -> None:
        starts = {each: each.score_from for each in generations if each.score_from is not None}
        self._hold_images(starts)
        scores = score_prompts(self._decoder, [each.prompt for each in starts], list(starts.values()))
        for generation, logprobs in zip(starts, scores, strict=True):
            generation.prompt_logprobs = logprobs
        for generation in generations:
            if generation.params.max_new_tokens == 0:
                generation.finish({"type": "length", "length": 0})
        wanted = (generation for generation in generations if not generation.finish_reason)
        for prompt, same in groupby(wanted, key=lambda generation: generation.prompt):
            # The episodes of a group ask one by one, and may find their first turn's prompt still waiting.
            recent = islice(reversed(self._waiting), MAX_RUNNING)
            if entry := next((each for each in recent if each[0].prompt == prompt and not each[0].tokens), None):
                entry += same
            else:
                self._waiting.append(list(same))

    @torch.no_grad()
    def step(self) -> None:
        """Prefills the waiting sequences that fit now. If there are none, decodes a token for every running one."""
        if joining := self._admit():
            self._prefill(joining)
        elif self._running:
            self._decode()
        self._drop_finished()

    def abort(self, chosen: Callable[[Generation], bool] = lambda _: True) -> None:
        for generation in filter(chosen, [*self._running, *(each for entry in self._waiting for each in entry)]):
            generation.finish(ABORTED)
        left = ([generation for generation in entry if not generation.finish_reason] for entry in self._waiting)
        self._waiting = deque(filter(None, left))
        self._drop_finished()

    def forget_prefixes(self) -> None:
        """Call it when the weights change."""
        self._prefixes.clear()
        for generation in self._running:
            generation.may_continue = False

    def retract(self) -> None:
        """Drops the cache. The running sequences go back to waiting, and will be prefilled up to where they were."""
        while self._running:
            self._waiting.appendleft([self._running.pop()])

    def _admit(self) -> list[list[Generation]]:
        """Moves the entries that fit from waiting to running. An entry is split only if it wouldn't fit even alone."""
        joining: list[list[Generation]] = []
        num_before, num_tokens = len(self._running), 0
        while self._waiting and num_tokens < PREFILL_TOKENS:
            entry = self._waiting[0]
            vacant = min(MAX_RUNNING, self._decoder.cache.admits(_extents(self._running + entry))) - len(self._running)
            if len(entry) > vacant and self._running:
                break
            taken = self._waiting.popleft()[: max(1, vacant)]
            if rest := entry[len(taken) :]:
                self._waiting.appendleft(rest)
            joining.append(taken)
            self._running += taken
            num_tokens += taken[0].extent.length
        if joining:
            self._decoder.cache.reserve(_extents(self._running), num_before)
        return joining

    def _prefill(self, entries: list[list[Generation]]) -> None:
        generations = [generation for entry in entries for generation in entry]
        rows, start = [], len(self._running) - len(generations)
        for entry in entries:
            rows.append(slice(start, start + len(entry)))
            start += len(entry)
            entry[0].context = object()
            for follower in entry[1:]:
                follower.context, follower.cached_tokens = entry[0].context, len(follower.prompt)
        self._hold_images(generations)
        contexts = [entry[0].prompt + entry[0].tokens for entry in entries]
        known = [self._known_prefix(entry[0], context) for entry, context in zip(entries, contexts, strict=True)]
        logits = self._decoder.prefill(contexts, rows, known)
        for [first, *_], context, own in zip(entries, contexts, rows, strict=True):
            if not (first.may_continue and first.cached_tokens):
                self._keep_prefix(own.start, context)
        owners = np.repeat(np.arange(len(entries)), [len(entry) for entry in entries])
        self._extend(generations, logits[self._decoder.compute.upload(owners)])

    def _known_prefix(self, generation: Generation, context: list[int]) -> Tensor | None:
        known = self._prefixes.longest(context[:-1]) if generation.shares_prefixes else None
        generation.cached_tokens = 0 if known is None else min(known.shape[2], len(generation.prompt))
        return known

    def _keep_prefix(self, row: int, tokens: list[int]) -> None:
        if self._running[row].shares_prefixes and not isinstance(cache := self._decoder.cache, CohortCache):
            self._prefixes.add(tokens, cache.read(row, len(tokens)))

    def _hold_images(self, generations: Iterable[Generation]) -> None:
        self._decoder.images.store.in_memory = {k: v for each in generations for k, v in each.images.items()}

    def _decode(self) -> None:
        """Decodes one step. A group's responses often begin alike, and are computed once until they diverge."""
        while not self._decoder.cache.reserve(_extents(self._running), len(self._running)):
            shortest = min(range(len(self._running)), key=lambda row: self._running[row].extent.length)
            self._waiting.appendleft([self._remove(shortest)])  # It is the cheapest to compute again.
        contexts: dict[tuple[object, int], int] = {}
        numbers = [contexts.setdefault((each.context, each.tokens[-1]), len(contexts)) for each in self._running]
        fresh = [object() for _ in contexts]
        for generation, number in zip(self._running, numbers, strict=True):
            generation.context = fresh[number]
        positions = [generation.extent.length - 1 for generation in self._running]
        self._extend(self._running, self._decoder.decode([token for _, token in contexts], numbers, positions))

    def _extend(self, generations: list[Generation], logits: Tensor) -> None:
        params = [generation.params for generation in generations]
        draws = [generation.random.random() for generation in generations]
        masked = {row: each.kept for row, each in enumerate(generations) if each.kept is not None}
        tokens, logprobs, kept = sample(logits, params, draws, self._decoder.compute, list(masked))
        for so_far, one in zip(masked.values(), kept, strict=True):
            so_far.append(one)
        for generation, token, logprob in zip(generations, tokens, logprobs, strict=True):
            generation.tokens.append(token)
            generation.logprobs.append(logprob)
            generation.versions.append(self.weight_version)
            if token in generation.stop_tokens:
                generation.finish({"type": "stop", "matched": token})
            elif matched := generation.stop_string_in(generation.tokens):
                generation.finish({"type": "stop", "matched": matched})
            elif len(generation.tokens) == generation.params.max_new_tokens:
                generation.finish({"type": "length", "length": len(generation.tokens)})

    def _drop_finished(self) -> None:
        for row in reversed(range(len(self._running))):
            if reason := (generation := self._running[row]).finish_reason:
                if generation.may_continue and reason is not ABORTED:
                    self._keep_prefix(row, generation.prompt + generation.tokens[:-1])
                self._remove(row)

    def _remove(self, row: int) -> Generation:
        """Removes a sequence. The last row fills the gap, so the batch stays in the first rows of the cache."""
        removed, last = self._running[row], self._running.pop()
        if row < len(self._running):
            self._decoder.cache.move(len(self._running), row, last.extent.length - 1)
            self._running[row] = last
        return removed


def _extents(generations: list[Generation]) -> list[Extent]:
    return [generation.extent for generation in generations]
