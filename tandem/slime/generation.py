"""Runs a generate function written for slime. Its requests to slime's router go through the session instead."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from tandem.agents.talk import Talk
from tandem.columns import LISTS, LOGPROBS, blank
from tandem.sample import Reply, Sample, Tokens, Versions, join_versions
from tandem.slime.types import SlimeSample

ROUTER = "router.invalid"
SECONDS = 600
_current: ContextVar["Exchange"] = ContextVar("exchange")


@cache
def _tokenizer(folder: str, template: str | None = None) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


class GenerateState:
    aborted = False

    def __init__(self, args: Any) -> None:
        self.args, exchange = args, _current.get(None)
        self.tokenizer = exchange.tokenizer if exchange else _tokenizer(args.hf_checkpoint)


async def post(url: str, payload: dict[str, Any], **_: Any) -> Any:
    if urlsplit(url).hostname == ROUTER:
        if not url.endswith("/generate"):
            raise ValueError(f"A hook can only call the router's /generate, not {urlsplit(url).path}.")
        return await _current.get().generate(payload)
    import aiohttp

    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(SECONDS), trust_env=True, raise_for_status=True) as http,
        http.post(url, json=payload) as reply,
    ):
        return await reply.json(content_type=None)


class Exchange:
    """Serves one sample's requests. The hook decides the tokens; log-probs and versions come from the servers."""

    def __init__(self, talk: Talk, args: Any) -> None:
        self._talk, self._args, self._turns = talk, args, list[tuple[Tokens, Reply]]()
        self._episode, self._model = talk.episode, talk.episode.model.architecture
        self._fixed = {key: getattr(args, f"rollout_{key}") for key in ("temperature", "top_p", "top_k")}

    @property
    def tokenizer(self) -> Any:
        ours = self._episode.template.tokenizer
        return _tokenizer(str(ours.folder), ours.template)

    async def run(self, hook: Callable[..., Any]) -> Sample:
        talk, args, (group, number) = self._talk, self._args, self._episode.place
        index = group * args.n_samples_per_prompt + number
        blank = SlimeSample(group, index, prompt=self._episode.prompt.text, label=talk.label, metadata=talk.metadata)
        params = self._fixed | {"max_new_tokens": self._episode.limits.max_tokens, "stop": None, "stop_token_ids": None}
        token = _current.set(self)
        try:
            return self._converted(await hook(args, blank, params))
        finally:
            _current.reset(token)

    async def generate(self, payload: dict[str, Any]) -> dict[str, Any]:
        params = payload.get("sampling_params") or {}
        if changed := [key for key, value in self._fixed.items() if params.get(key, value) != value]:
            raise ValueError(f"A request can't have its own {changed[0]}: the trainer computes with the run's.")
        context = self._checked(payload.get("input_ids") or self.tokenizer.encode(payload["text"]))
        asked = params.get("max_new_tokens")
        limit = self._episode.limits.max_tokens if asked is None else asked
        limit = min(limit, self._model.context_length - 2 - len(context))
        reply = Reply.empty("length")
        if limit > 0:
            stop, ids = params.get("stop") or (), set(params.get("stop_token_ids") or ())
            reply = await self._episode.ask(context, limit, (stop,) if isinstance(stop, str) else tuple(stop), 0)
            self._turns.append((context, reply := reply.until(lambda tokens: not ids.isdisjoint(tokens))))
        tokens = reply.tokens.tolist()
        meta_info = {
            "finish_reason": {"type": reply.finish_reason},
            "prompt_tokens": len(context),
            "completion_tokens": len(tokens),
            "weight_version": reply.weight_version,
            "output_token_logprobs": [[*each, None] for each in zip(reply.logprobs.tolist(), tokens, strict=True)],
        }
        return {"text": self.tokenizer.decode(tokens), "output_ids": tokens, "meta_info": meta_info}

    def _converted(self, sample: SlimeSample) -> Sample:
        """Converts the hook's sample to ours. A token that the hook re-encoded gets NaN as its server log-prob."""
        unfinished = SlimeSample.Status.ABORTED, SlimeSample.Status.FAILED
        if not isinstance(sample, SlimeSample) or sample.status in unfinished:
            raise ValueError(f"The generate function should return its finished Sample, but gave {sample!r:.200}.")
        tokens, size = self._checked(sample.tokens), sample.response_length
        mask = np.array([1] * size if sample.loss_mask is None else sample.loss_mask, bool)
        if not 0 < size < len(tokens) or len(mask) != size:
            raise ValueError(f"response_length {size} doesn't fit {len(tokens)} tokens and a loss_mask of {len(mask)}.")
        start, columns = len(tokens) - size, {LOGPROBS: np.full(len(tokens), np.nan, np.float32)}
        versions: Versions = []
        for context, reply in sorted(self._turns, key=lambda turn: len(turn[0])):
            sampled = np.concatenate([context, reply.tokens])[: len(tokens)]
            same = int(np.append(sampled != tokens[: len(sampled)], True).argmax())
            for name, values in reply.columns.items():
                column = columns.setdefault(name, blank(name, len(tokens), values.dtype))
                column[len(context) : same] = values[: max(0, same - len(context))]
            versions = join_versions(versions, min(max(0, len(context) - start), size - 1), reply.versions)
        columns = {
            name: each[start:] if name in LISTS else np.where(mask, each[start:], 0) for name, each in columns.items()
        }
        reward = sample.get_reward_value(self._args)
        return replace(
            self._talk.as_sample(),
            prompt_tokens=tokens[:start],
            response=sample.response,
            response_tokens=tokens[start:],
            logprobs=columns[LOGPROBS],
            columns=columns,
            finish_reason="length" if sample.status is SlimeSample.Status.TRUNCATED else "stop",
            weight_version=versions[0][1] if versions else "",
            later_versions=[each for each in versions[1:] if each[0] < size],
            label=sample.label,
            metadata=sample.metadata,
            reward=None if reward is None else float(reward),
            mask=mask,
        )

    def _checked(self, ids: list[int]) -> Tokens:
        tokens = np.array(ids, np.int32)
        if tokens.ndim != 1 or not len(tokens) or tokens.min() < 0 or tokens.max() >= self._model.vocab_size:
            raise ValueError(f"Tokens should be a list of ids under {self._model.vocab_size}, not {ids!r:.100}.")
        return tokens
