"""Translates between the JSON of SGLang's `/generate` and the scheduler's sequences."""

import base64
import random
import uuid
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from actors.engine.images import RequestImages
from actors.engine.protocol import Generate, Refusal, SamplingParams
from actors.engine.sampling import Kept
from actors.engine.scheduler import Generation
from actors.servers.replies import KEPT, KEPT_LOGPROBS, NUM_KEPT
from tandem.chat.tokenizer import Tokenizer
from tandem.images.processor import Images
from tandem.models.architecture import Architecture


class Wire:
    def __init__(self, tokenizer: Tokenizer, model: Architecture, images: Images) -> None:
        self._tokenizer, self._model, self._images = tokenizer, model, RequestImages(images)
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
        given = request.logprob_start_len if request.return_logprob else None
        if len(starts := given if isinstance(given, list) else [given] * len(prompts)) != len(prompts):
            raise Refusal(f"There are {len(prompts)} prompts, but {len(starts)} of logprob_start_len.")
        images = self._with_images(request, prompts, batched)
        for (prompt, files), settings, start in zip(images, all_params, starts, strict=True):
            self._check_length(prompt, settings)
            if start is not None and not -1 <= start < len(prompt):
                raise Refusal(f"logprob_start_len is {start}, and the prompt has {len(prompt)} tokens.")
            is_bounded = settings.top_k > 0 and settings.temperature > 0
            if request.return_sampling_mask and not (is_bounded and request.return_flat_raw_sampling_mask_b64):
                raise Refusal(
                    "return_sampling_mask needs a top_k, a temperature and return_flat_raw_sampling_mask_b64."
                )
            stop_tokens = frozenset() if settings.ignore_eos else self._end_tokens.union(settings.stop_token_ids or ())
            stop = [settings.stop] if isinstance(settings.stop, str) else settings.stop or []
            find_stop = partial(self._stop_string_in, stop)
            for copy in range(settings.n):
                seed = None if settings.sampling_seed is None else f"{settings.sampling_seed}/{copy}"
                name = f"{rid}_{len(generations)}" if batched or settings.n > 1 else rid
                generations.append(
                    one := Generation(name, prompt, settings, stop_tokens, random.Random(seed), find_stop)
                )
                one.images, one.shares_prefixes = files, request.cache_salt is None
                one.may_continue = len(prompts) * settings.n == 1
                one.kept, one.score_from = [] if request.return_sampling_mask else None, None if start == -1 else start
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
            meta_info |= {"input_token_logprobs": _scored(generation), "output_token_logprobs": entries}
        if generation.kept:
            meta_info |= _sampling_mask(generation.kept, generation.logprobs)
        matched = generation.finish_reason.get("matched")
        text = self._tokenizer.decode(tokens[:-1] if isinstance(matched, int) else tokens)
        text = text.partition(matched)[0] if isinstance(matched, str) else text
        return {"text": text, "output_ids": tokens, "meta_info": meta_info}

    def _stop_string_in(self, stop: list[str], tokens: list[int]) -> str | None:
        """A token has at least one byte, so only the last few need decoding."""
        return next((each for each in stop if each in self._text_of(tokens[-len(each.encode()) - 1 :])), None)

    def _with_images(
        self, request: Generate, prompts: list[list[int]], batched: bool
    ) -> list[tuple[list[int], dict[int, bytes]]]:
        for prompt in prompts:
            self._check_tokens(prompt)
        given: Any = (request.image_data if batched else [request.image_data]) or [None] * len(prompts)
        places: Any = request.image_positions or [None] * len(prompts)
        if not len(given) == len(places) == len(prompts):
            raise Refusal(f"There are {len(prompts)} prompts, and image_data needs a list for each.")
        found: list[tuple[list[int], dict[int, bytes]]] = []
        for (prompt, own, at), same in groupby(zip(prompts, given, places, strict=True)):  # A group's are read once.
            expanded = self._images.expand(prompt, [own] if isinstance(own, str) else own, at) if own else (prompt, {})
            found += [expanded for _ in same]
        return found

    def _check_tokens(self, prompt: list[int]) -> None:
        if not prompt:
            raise Refusal("input_ids cannot be empty.")
        if min(prompt) < 0 or max(prompt) >= self._model.vocab_size:
            raise Refusal(f"input_ids must be from 0 to {self._model.vocab_size - 1}.")

    def _check_length(self, prompt: list[int], params: SamplingParams) -> None:
        if len(prompt) + params.max_new_tokens > self._model.context_length:
            raise Refusal(
                f"{len(prompt)} prompt tokens and {params.max_new_tokens} new ones exceed the model's maximum "
                f"context length of {self._model.context_length}."
            )


def _scored(generation: Generation) -> list[list[Any]]:
    if generation.score_from is None:
        return []
    pairs = zip([None, *generation.prompt_logprobs], generation.prompt[generation.score_from :], strict=True)
    return [[logprob, token, None] for logprob, token in pairs]


def _sampling_mask(kept: list[Kept], logprobs: list[float]) -> dict[str, str]:
    arrays = {
        KEPT: np.concatenate([each.tokens for each in kept]),
        NUM_KEPT: np.array([len(each.tokens) for each in kept], np.int32),
        KEPT_LOGPROBS: np.subtract(logprobs, [each.log_mass for each in kept]).astype(np.float32),
    }
    return {name: base64.b64encode(each.tobytes()).decode() for name, each in arrays.items()}
