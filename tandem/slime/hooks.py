"""Wraps a reward, a filter or a generate function in slime's form into one in ours."""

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
    async def of_one(sample: Sample) -> Any:
        return await _result(hook(args, SlimeSample.of(sample)))

    async def of_all(samples: list[Sample]) -> Any:
        return await _result(hook(args, list(map(SlimeSample.of, samples))))

    return of_all if args.group_rm else of_one


def _filter(hook: Hook, args: Namespace) -> Hook:
    async def keeps(group: list[Sample]) -> bool:
        verdict = await _result(hook(args, list(map(SlimeSample.of, group))))
        return getattr(verdict, "keep", verdict)

    return keeps


def _agent(hook: Hook, args: Namespace) -> Hook:
    async def lead(talk: Talk) -> Sample:
        with Exchange(talk) as exchange:
            return exchange.result(await hook(args, exchange.blank(args), exchange.sampling_params(args)), args)

    return lead


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


FORMS = {"reward": (2, _reward), "filter": (2, _filter), "agent": (3, _agent)}
"""How many arguments each kind takes in slime, and its wrapper."""
