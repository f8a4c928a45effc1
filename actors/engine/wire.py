"""Translates between the JSON of SGLang's `/generate` and the scheduler's sequences."""

import random
import uuid
from functools import partial
from itertools import groupby
from typing import Any

from actors.engine.protocol import Generate, Refusal, SamplingParams
from actors.engine.scheduler import Generation
from tandem.chat.tokenizer import Tokenizer
from tandem.models.architecture import Architecture


class Wire:
    def __init__(self, tokenizer: Tokenizer, model: Architecture) -> None:
        self._tokenizer, self._model = tokenizer, model
        self._end_tokens, self._text_of = frozenset(tokenizer.stop_tokens), tokenizer.reply_decoder(())

    def read(self, request: Generate) -> tuple[list[Generation], bool]:
        """Returns the sequences to generate, and whether the reply should be a list."""
        given: Any = request.text if request.input_ids is None else request.input_ids
        if not given:
            raise Refusal("input_ids cannot be empty.")
        batched = isinstance(given, list) and not isinstance(given[0], int)
        prompts = [
            self._tokenizer.encode(prompt, rendered=False) if isinstance(prompt, str) else prompt
            for prompt in (given if batched else [given])
        ]
        params = request.sampling_params
        all_params = params if isinstance(params, list) else [params] * len(prompts)
        if len(all_params) != len(prompts):
            raise Refusal(f"There are {len(prompts)} prompts, but {len(all_params)} sampling_params.")

        rid = request.rid or uuid.uuid4().hex
        generations: list[Generation] = []
        for prompt, settings in zip(prompts, all_params, strict=True):
            self._check(prompt, settings)
            stop_tokens = frozenset() if settings.ignore_eos else self._end_tokens.union(settings.stop_token_ids or ())
            stop = [settings.stop] if isinstance(settings.stop, str) else settings.stop or []
            find_stop = partial(self._stop_string_in, stop)
            for copy in range(settings.n):
                seed = None if settings.sampling_seed is None else f"{settings.sampling_seed}/{copy}"
                name = f"{rid}_{len(generations)}" if batched or settings.n > 1 else rid
                generations.append(Generation(name, prompt, settings, stop_tokens, random.Random(seed), find_stop))
        return generations, batched or len(generations) > 1

    def write(self, generation: Generation, weight_version: str, *, with_logprobs: bool) -> dict[str, Any]:
        assert generation.finish_reason
        tokens = generation.tokens
        spans, end = [], 0
        for version, run in groupby(generation.versions):
            start, end = end, end + len(list(run))
            spans.append({"version": version, "start": start, "end": end})
        meta_info = {
            "id": generation.id,
            "finish_reason": generation.finish_reason,
            "prompt_tokens": len(generation.prompt),
            "completion_tokens": len(tokens),
            "cached_tokens": generation.cached_tokens,
            "weight_version": generation.versions[-1] if tokens else weight_version,
            "weight_versions": spans,
        }
        if with_logprobs:
            entries = [[logprob, token, None] for logprob, token in zip(generation.logprobs, tokens, strict=True)]
            meta_info |= {"input_token_logprobs": [], "output_token_logprobs": entries}
        matched = generation.finish_reason.get("matched")
        text = self._tokenizer.decode(tokens[:-1] if isinstance(matched, int) else tokens)
        text = text.partition(matched)[0] if isinstance(matched, str) else text
        return {"text": text, "output_ids": tokens, "meta_info": meta_info}

    def _stop_string_in(self, stop: list[str], tokens: list[int]) -> str | None:
        """A token has at least one byte, so only the last few need decoding."""
        return next((each for each in stop if each in self._text_of(tokens[-len(each.encode()) - 1 :])), None)

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise Refusal("input_ids cannot be empty.")
        if min(prompt) < 0 or max(prompt) >= self._model.vocab_size:
            raise Refusal(f"input_ids must be from 0 to {self._model.vocab_size - 1}.")
        if len(prompt) + params.max_new_tokens > self._model.context_length:
            raise Refusal(
                f"{len(prompt)} prompt tokens and {params.max_new_tokens} new ones exceed the model's maximum "
                f"context length of {self._model.context_length}."
            )
