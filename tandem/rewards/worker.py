"""The reward worker's process. It reads pickled requests on standard input, and answers each with a line of JSON."""

import asyncio
import inspect
import json
import math
import os
import pickle
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tandem.config.schema import Config
from tandem.config.task import CodeConfig, JudgeConfig, RewardConfig
from tandem.guard import become_grandchild, fork_guarded
from tandem.plugins import LOADERS, Plugin, UserCode, load_plugin, users_traceback
from tandem.rewards import endpoint, judge, mathematics
from tandem.rewards.builtin import BUILT_IN, REWARDS
from tandem.rewards.code import CodeReward
from tandem.sample import Sample
from tandem.system.errors import InputError, MissingPackage, did_you_mean

Loop = asyncio.AbstractEventLoop
Score = dict[str, Any]
"""It holds `reward` and `parts`, or else `error`, and then also `retry_after` if a server may answer later."""


@dataclass(frozen=True)
class RewardSetup:
    """The names of all rewards that a run uses, and their settings."""

    names: Sequence[str]
    reward: RewardConfig = field(default_factory=RewardConfig)
    code: CodeConfig = field(default_factory=CodeConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)

    @classmethod
    def of(cls, config: Config) -> "RewardSetup":
        return cls(config.rewards, config.reward, config.code, config.judge)


def load_reward(name: str, setup: RewardSetup, code: UserCode) -> Plugin:
    if name == "code":
        return Plugin(CodeReward(setup.code).score, name)
    if name in REWARDS:
        return Plugin(REWARDS[name], name)
    if endpoint.is_url(name):
        return Plugin(partial(endpoint.ask, name), "a URL")  # A new address is not a change of reward.
    if ":" not in name:
        raise InputError(
            f"Unknown reward {name!r}.{did_you_mean(name, BUILT_IN)} Give a built-in ({', '.join(BUILT_IN)}), a URL, "
            "file.py:function or package.module:function."
        )
    return load_plugin("reward", name, code, "sample")


def kind_of(function: Callable[[Any], Any]) -> str:
    if next(iter(inspect.signature(function).parameters)) in ("samples", "group"):
        return "group"
    return "async" if inspect.iscoroutinefunction(function) else "plain"


def score(
    function: Callable[[Any], Any], samples: list[Sample], seconds: float, key: str | None, loop: Loop
) -> list[Score]:
    """Scores the samples. A plain function is called outside the event loop, since it may run a loop of its own."""
    per_group = kind_of(function) == "group"
    outcomes = [_call(function, given) for given in ([samples] if per_group else samples)]

    async def finish(outcome: Any) -> list[Score]:
        deadline, size = asyncio.timeout(seconds), len(samples) if per_group else 1
        try:
            async with deadline:
                value = await outcome if inspect.isawaitable(outcome) else outcome
            if isinstance(value, Exception):
                return [_failure(value)] * size
            return _read_all(value, size, key) if per_group else [read_score(value, key)]
        except Exception as error:
            late: Score = {"error": f"It gave no answer in {seconds:g} seconds."}
            late |= {"retry_after": None} if _is_remote(function) else {}
            return [late if deadline.expired() else _failure(error)] * size

    tasks = [loop.create_task(finish(outcome)) for outcome in outcomes]
    return [each for task in tasks for each in loop.run_until_complete(task)]


def _failure(error: Exception) -> Score:
    if isinstance(error, endpoint.Unanswered):
        return {"error": str(error), "retry_after": error.retry_after}
    return {"error": users_traceback(error)}


def _is_remote(function: Callable[[Any], Any]) -> bool:
    return getattr(function, "func", function) in (endpoint.ask, judge.score)


def _call(function: Callable[[Any], Any], given: Any) -> Any:
    try:
        return function(given)
    except Exception as error:
        return error


def _read_all(values: Any, size: int, key: str | None) -> list[Score]:
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping) and len(values := list(values)) == size:
        return [read_score(value, key) for value in values]
    return [{"error": f"It returned {values!r:.200}, which is not a list with a reward for each of {size}."}] * size


def read_score(value: Any, key: str | None) -> Score:
    named = value if isinstance(value, Mapping) else {key or "reward": value}
    parts = {str(name): number for name, each in named.items() if (number := _number(each)) is not None}
    if (reward := parts.pop(key or ("reward" if "reward" in named else "score"), None)) is None:
        wanted = f'a finite number, nor a dict with one as "{key or "reward"}"'
        return {"error": f"It returned {value!r:.200}, which is not {wanted}."}
    return {"reward": reward, "parts": parts}


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) if math.isfinite(value) else None
    return None


def main() -> None:
    become_grandchild()
    fork_guarded([0])
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    # The user's code may print or read. Neither may touch the two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for pipe in (requests, replies):
        os.register_at_fork(after_in_child=pipe.close)

    def reply(message: object) -> None:
        print(json.dumps(message), file=replies, flush=True)

    setup, others, code, will_score = pickle.load(requests)
    judge.configure(setup.judge)
    try:
        rewards = {name: load_reward(name, setup, code) for name in setup.names}
        plugins = rewards | {name: LOADERS[key](name, code) for key, name in others}
    except InputError as error:
        reply({"error": str(error)[:8000], "missing": isinstance(error, MissingPackage)})
        return
    if will_score and {"math", "boxed", "deepscaler"} & set(rewards):
        mathematics.warm_up()
    files = {name: text for each in plugins.values() for name, text in each.files.items()}
    kinds = {name: kind_of(each.function) for name, each in rewards.items()}
    reply({"identities": {name: each.identity for name, each in plugins.items()}, "kinds": kinds, "files": files})

    loop = asyncio.new_event_loop()
    while requests.peek(1):
        name, samples, seconds, key = pickle.load(requests)
        started = time.monotonic()
        reply([score(rewards[name].function, samples, seconds, key, loop), time.monotonic() - started])
