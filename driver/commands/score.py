"""`tandem score`: tries a reward on a file of responses, with the same worker processes and timeout as a run."""

import asyncio
import json
import os
from collections import deque
from collections.abc import AsyncIterator, Iterator
from itertools import groupby
from typing import Annotated, Any

import numpy as np
import typer

from driver.commands.options import Arguments, AsJson
from driver.display.terminal import show
from driver.preflight.data import matching
from driver.prepare import hub_data
from driver.settings.load import parse, split_source
from driver.settings.slime import args_for_hooks
from tandem.config.data_source import Source
from tandem.config.schema import Config
from tandem.data.rows import missing_column, take
from tandem.data.spool import Spool
from tandem.plugins import UserCode
from tandem.rewards.pool import RewardPool, Scored
from tandem.rewards.worker import RewardSetup
from tandem.run.journal import AS_JSON, OTHERS
from tandem.sample import Sample
from tandem.system.environment import bypass_proxy
from tandem.system.errors import InputError
from tandem.system.messages import count, printable
from tandem.system.paths import absolute

GROUPS_AHEAD = 64


def score(
    arguments: Arguments,
    response_key: Annotated[str, typer.Option(help="The column with the responses.")] = "response",
    as_json: AsJson = False,
) -> None:
    """--reward.name names the reward. The exit status is 1 if no row could be scored."""
    file, flags = split_source(arguments)
    request = parse(["--model=none", f"--data.train={file}", *flags, "--data.eval=null", "--eval.sets={}"])
    if request.config.judge.served:
        raise InputError("`tandem score` starts no server for judge.model. Give --judge.url.")
    config, source = request.config, Source.parse(request.config.data.train)
    os.environ.update(config.env | request.secrets | bypass_proxy([], os.environ))
    files = hub_data.download(source, for_training=True) if source.kind == "hub" else matching(absolute(source.name))
    spool = Spool(source, files, list(filter(None, [response_key, config.data.label_key])))
    deque(_samples(spool, config, response_key), maxlen=0)  # Finds a broken row before any output.

    async def report() -> int:
        rewards = []
        async for sample, failure in _scored(config, _samples(spool, config, response_key)):
            rewards += [] if failure else [sample.reward or 0]
            if as_json:
                details = {"error": failure} if failure else {"parts": sample.parts}
                print(json.dumps({"reward": sample.reward, **details}))
            else:
                outcome = f"FAILED\n{failure}" if failure else f"{sample.reward:g}  {sample.response[-70:]!r}"
                print(printable(f"{spool.where(sample.row).rpartition(', ')[2]}: {outcome}"))
        mean = f"The mean reward of {count(len(rewards), 'row')} is {np.mean(rewards):.4g}. " if rewards else ""
        show(f"{mean}It failed on {count(len(spool.indices) - len(rewards), 'row')}.")
        return int(not rewards)

    raise typer.Exit(asyncio.run(report()))


async def _scored(config: Config, samples: Iterator[Sample]) -> AsyncIterator[Scored]:
    pool = RewardPool(RewardSetup.of(config), UserCode(config.run.workdir, args=args_for_hooks(config)), os.environ)
    pending = deque[asyncio.Task[list[Scored]]]()
    try:
        await pool.start()
        for _, group in groupby(samples, lambda sample: sample.group):
            pending.append(asyncio.create_task(pool.score(list(group))))
            for each in await pending.popleft() if len(pending) > GROUPS_AHEAD else ():
                yield each
        for task in pending:
            for each in await task:
                yield each
    finally:
        await pool.close()


def _samples(spool: Spool, config: Config, response_key: str) -> Iterator[Sample]:
    """Reads a data or journal file. Adjacent rows with the same `group`, or else the same prompt, form a group."""
    last, group = None, -1
    for index, record in spool:
        columns = dict(record)
        if "weight_version" in columns:
            columns |= {name: json.loads(columns[name]) for name in AS_JSON if isinstance(columns.get(name), str)}
        label_key, where = config.data.label_key, spool.where(index)
        try:
            label, response = take(dict(columns), label_key) if label_key else None, take(columns, response_key)
        except KeyError as error:
            flag = "--response-key" if error.args[0] == response_key else "--data.label_key, which may be null"
            raise missing_column(where, error.args[0], record, flag) from None
        if not isinstance(response, str | int | float):
            raise InputError(f"{where}: {response_key!r} should be text, but is {response!r:.60}.")
        prompt = take(columns, config.data.prompt_key, "")
        key = columns.pop("group", prompt or index)
        last, group = key, group + (key != last or group < 0)
        columns.pop(label_key or "", None)
        yield _sample(index, group, prompt, str(response), label, columns)


def _sample(row: int, group: int, prompt: Any, response: str, label: Any, others: dict[str, Any]) -> Sample:
    nested = others.pop("metadata") if isinstance(others.get("metadata"), dict) else {}
    journalled = others if "weight_version" in others else {}  # In other files, these names may mean anything.
    journalled.pop(OTHERS, None)
    return Sample(
        group=group,
        row=row,
        prompt=prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False),
        prompt_tokens=np.array(journalled.pop("prompt_tokens", []), np.int32),
        response=response,
        response_tokens=np.array(journalled.pop("response_tokens", []), np.int32),
        logprobs=np.array(journalled.pop("logprobs", []), np.float32),
        finish_reason=others.pop("finish_reason", "stop"),
        weight_version=journalled.pop("weight_version", ""),
        label=label,
        source=journalled.pop("source", ""),
        messages=others.pop("messages", []),
        metadata=others | nested,
    )
