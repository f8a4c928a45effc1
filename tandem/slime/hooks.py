"""Adapts a reward, a filter or a generate function written for slime to Tandem's signatures."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from tandem.agents.talk import Talk
from tandem.config.slime_flags import DEFAULTS
from tandem.sample import Sample
from tandem.slime.generation import ROUTER, Exchange
from tandem.slime.types import SlimeSample

Hook = Callable[..., Any]


def namespace(given: dict[str, Any]) -> Namespace:
    router = {"sglang_router_ip": ROUTER, "sglang_router_port": 0, "partial_rollout": False}
    return Namespace(**DEFAULTS | given | router)


def _reward(hook: Hook, args: Namespace) -> Hook:
    async def score_sample(sample: Sample) -> Any:
        return await _result(hook(args, SlimeSample.of(sample)))

    async def score_group(samples: list[Sample]) -> Any:
        return await _result(hook(args, list(map(SlimeSample.of, samples))))

    return score_group if args.group_rm else score_sample


def _filter(hook: Hook, args: Namespace) -> Hook:
    async def keeps(group: list[Sample]) -> bool:
        verdict = await _result(hook(args, list(map(SlimeSample.of, group))))
        return getattr(verdict, "keep", verdict)

    return keeps


def _agent(hook: Hook, args: Namespace) -> Hook:
    async def agent(talk: Talk) -> Sample:
        return await Exchange(talk, args).run(hook)

    return agent


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


FORMS = {"reward": (2, _reward), "filter": (2, _filter), "agent": (3, _agent)}
"""For each kind of hook, this holds the number of arguments that it takes in slime, and its adapter."""
