"""The session, without Ray: the real fleet, sampler and journal, on a server that follows a script."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest

from actors.rollout.sampler import PromptSet, Sampler
from actors.rollout.session import Handover, Session, SessionSpec
from actors.servers.client import Sampling
from actors.servers.fleet import NeedsWeights
from actors.servers.monitor import WeightVersion
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import RolloutConfig
from tandem.rewards.pool import Scored
from tandem.run.batch_files import path_of
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.journal import Journal, read_batch
from tandem.sample import step_of
from tests.actors.servers.scripted import ScriptedServer, fleet_of, give_weights, is_waiting, until
from tests.prompting import mixture_of, prompts_of

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quick_probes")]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory, qwen):
    return prompts_of([{"prompt": f"q{row}"} for row in range(10)], tmp_path_factory.mktemp("prompts"), qwen)


@pytest.fixture
def session_with(prompts, tmp_path):
    """Opens a session on the journal in `tmp_path`, with a new server. A batch is two prompts in the file's order."""

    @asynccontextmanager
    async def open_session(weights=0, staleness=0, last_step=5, differing=None):
        """With `differing`, sampling is dynamic and keeps those rows."""

        async def score(group, name):
            spread = group[0].row in (differing or ())
            return [Scored(replace(each, reward=float(each.row + at * spread))) for at, each in enumerate(group)]

        algorithm = Algorithm(dynamic_sampling=differing is not None)
        async with fleet_of(server := ScriptedServer()) as fleet:
            rollout, data = RolloutConfig(prompts=2, max_staleness=staleness), PromptSet(prompts, 3, Sampling(1, 1.0))
            spec = SessionSpec(mixture_of(prompts), {"": data}, {"test": data}, rollout, algorithm, 0, last_step)
            sampler = Sampler(fleet, SimpleNamespace(score=score))
            session = Session(spec, fleet, sampler, Journal(Fence.take(tmp_path)), fleet.messages.append)
            if weights is not None:
                await give_weights(fleet, weights)
            tokens = [prompts[row].tokens.tolist() for row in range(10)]
            server.rows = lambda: sorted(map(tokens.index, server.prompts))
            server.hold_rows = lambda *rows: setattr(server, "holds", lambda prompt: tokens.index(prompt) in rows)
            yield session, server

    return open_session


def batch(session, step):
    return asyncio.create_task(session.batch(Position(step - 1, {"": 2 * (step - 1)})))


def contents(samples):
    return [(each.row, each.reward, each.weight_version, each.response_tokens.tolist()) for each in samples]


def origins(samples):
    return sorted({(each.row, each.weight_version) for each in samples})


async def test_a_batch_is_journalled_before_it_is_returned_and_never_generated_again(session_with, tmp_path):
    async with session_with() as (session, _):
        samples = await batch(session, 1)
        assert contents(read_batch(tmp_path, 1)) == contents(samples)
        assert [(each.row, each.reward) for each in samples] == [(0, 0)] * 3 + [(1, 1)] * 3
    async with session_with(weights=None) as (session, server):
        assert [await session.has_begun(step) for step in (1, 2)] == [True, False]
        assert (contents(await batch(session, 1)), server.rows()) == (contents(samples), [])


async def test_a_new_session_generates_only_the_groups_that_the_last_one_had_not_saved(session_with):
    async with session_with() as (session, server):
        server.hold_rows(0)
        request = batch(session, 1)
        await until(lambda: session.journal.read_groups(1))
        assert (await is_waiting(request), 1 in session.journal) == (True, False)
        request.cancel()
    async with session_with() as (session, server):
        assert (origins(await batch(session, 1)), server.rows()) == ([(0, "1.0"), (1, "1.0")], [0])


@pytest.mark.parametrize(("held", "goes_on"), [("1.0", True), ("default", False)])
async def test_a_new_session_generates_ahead_at_once_if_the_server_holds_what_it_did(held, goes_on, session_with):
    async with session_with() as (session, _):
        await batch(session, 1)
    async with session_with(weights=None, staleness=1) as (session, server):
        [known] = await session.fleet.up()
        await known.client.set_version(held)
        await session.take_over(Handover(Position(), {known.client.server.url: WeightVersion(1, 0)}))
        if goes_on:
            await until(lambda: 2 in session.journal)
            assert origins(session.journal.read(2)) == [(2, "1.0"), (3, "1.0")]
        else:
            with pytest.raises(NeedsWeights):
                await batch(session, 2)
        assert server.rows() == [2, 3] * goes_on


async def test_a_batch_goes_on_when_the_job_that_asked_for_it_dies(session_with):
    async with session_with() as (session, server):
        server.hold_rows(0, 1)
        request = batch(session, 1)
        await until(lambda: len(server.prompts) == 2)
        request.cancel()
        assert await session.has_begun(1)
        assert await session.servers_to_update(WeightVersion(2, 0)) == []  # The next trainer's weights are the same.
        server.hold_rows()
        assert (len(await batch(session, 1)), server.rows()) == (6, [0, 1])
        assert len(await session.servers_to_update(WeightVersion(2, 0))) == 1


@pytest.mark.parametrize(("staleness", "last_step", "num_batches"), [(0, 5, 1), (2, 5, 3), (2, 2, 2)])
async def test_generation_runs_as_far_ahead_as_staleness_allows(staleness, last_step, num_batches, session_with):
    async with session_with(staleness=staleness, last_step=last_step) as (session, server):
        await batch(session, 1)
        await until(lambda: num_batches in session.journal)
        assert not await session.has_begun(num_batches + 1)
        assert server.rows() == list(range(2 * num_batches))


async def test_a_quick_later_batch_is_not_journalled_before_a_slow_earlier_one(session_with):
    async with session_with(staleness=1) as (session, server):
        server.hold_rows(1)
        request = batch(session, 1)
        await until(lambda: len(session.journal.read_groups(2)) == 2 or 2 in session.journal)
        assert (await is_waiting(request), 2 in session.journal) == (True, False)
        server.hold_rows()
        assert origins(await request) == [(0, "1.0"), (1, "1.0")]
        await give_weights(session.fleet, 1)
        assert origins(await batch(session, 2)) == [(2, "1.0"), (3, "1.0")]
        await until(lambda: 3 in session.journal)
        assert origins(session.journal.read(3)) == [(4, "1.1"), (5, "1.1")]


async def test_a_batch_asks_for_weights_if_the_servers_are_too_old_or_were_replaced(session_with):
    async with session_with() as (session, server):
        await batch(session, 1)
        with pytest.raises(NeedsWeights):
            await batch(session, 2)
        server.hold_rows(2, 3)
        await give_weights(session.fleet, 1)
        request = batch(session, 2)
        await until(lambda: len(server.prompts) == 4)
        await server.stop()
        with pytest.raises(NeedsWeights):
            await request
        server.hold_rows()
        targets = await session.servers_to_update(WeightVersion(1, 1))
        await give_weights(session.fleet, 1, [each.id for each in targets])
        assert origins(await batch(session, 2)) == [(2, "1.1"), (3, "1.1")]


async def test_a_discarded_batch_is_generated_again_but_only_from_new_weights(session_with):
    async with session_with(staleness=1, last_step=2) as (session, server):
        await batch(session, 1)
        await until(lambda: 2 in session.journal)
        await session.discard(2)
        assert (1 in session.journal, 2 in session.journal) == (True, False)
        with pytest.raises(NeedsWeights):
            await batch(session, 2)
        await give_weights(session.fleet, 1)
        assert (origins(await batch(session, 2)), server.rows()) == ([(2, "1.1"), (3, "1.1")], [0, 1, 2, 2, 3, 3])


async def test_a_batch_that_is_discarded_while_it_is_being_written_does_not_stay(session_with):
    async with session_with(staleness=1, last_step=2) as (session, _):
        write, events = session.journal.write, []

        def slow_write(step, samples):
            events.append(f"begin {step}")
            time.sleep(0.3 * (step == 2))
            write(step, samples)
            events.append(f"end {step}")

        session.journal.write = slow_write
        await batch(session, 1)
        await until(lambda: "begin 2" in events)
        await session.discard(2)
        await until(lambda: "end 2" in events)
        assert (1 in session.journal, 2 in session.journal) == (True, False)


async def test_a_damaged_batch_is_reported_and_generated_again(session_with, tmp_path):
    async with session_with() as (session, _):
        samples = await batch(session, 1)
        path_of(tmp_path, 1).write_bytes(b"half a file")
        with pytest.raises(NeedsWeights):
            await batch(session, 1)
        await give_weights(session.fleet, 0)
        assert contents(await batch(session, 1)) == contents(samples)
        assert "are generated again" in session.fleet.messages[0]


async def test_servers_go_to_sleep_only_after_the_batch_in_flight_is_journalled(session_with):
    async with session_with() as (session, server):
        server.hold_rows(1)
        request = batch(session, 1)
        await until(lambda: len(server.prompts) == 2)
        sleeping = asyncio.create_task(session.sleep())
        assert await is_waiting(sleeping)
        assert "pause_generation" not in server.endpoints
        server.hold_rows()
        await asyncio.gather(sleeping, request)
        assert (1 in session.journal, "release_memory_occupation" in server.endpoints) == (True, True)


async def test_an_evaluation_samples_every_prompt_from_exactly_its_steps_weights(session_with, tmp_path):
    async with session_with(staleness=1) as (session, _):
        with pytest.raises(NeedsWeights):
            await session.evaluate(1)
        await give_weights(session.fleet, 1)
        samples = (await session.evaluate(1))["test"]
        assert (origins(samples), len(samples)) == ([(row, "1.1") for row in range(10)], 30)
        assert pd.read_parquet(tmp_path / "_eval/test").row.tolist() == [each.row for each in samples]
        assert 1 not in session.journal


@pytest.mark.parametrize(("differing", "expected"), [(None, [1]), ({0, 2, 3}, [2])])
async def test_a_finished_group_is_given_early_only_if_the_batch_is_sure_to_keep_it(differing, expected, session_with):
    async with session_with(differing=differing) as (session, server):
        server.hold_rows(0)
        early = await session.early_groups(Position(), bool)
        assert [group[0].sample.row for group in early] == expected
        server.hold_rows()
        assert await session.early_groups(Position(), lambda _: False) == []
        assert {each.row for each in await batch(session, 1)} == set(range(expected[0] + 1))


async def test_dynamic_sampling_generates_later_batches_while_an_earlier_one_waits(session_with):
    options = {"staleness": 1, "differing": {0, 2, 3, 5, 6, 8}}
    async with session_with(**options) as (session, server):
        server.hold_rows(0)
        request = batch(session, 1)
        await until(lambda: session.journal.read_groups(2).keys() >= {2, 3, 4, 5})
        request.cancel()
        await session._cancel(lambda _: True)  # It dies.
    async with session_with(**options) as (session, server):
        first = await batch(session, 1)
        second = await session.batch(Position(1, {"": 3}))
        assert [sorted({each.row for each in own}) for own in (first, second)] == [[0, 1, 2], [3, 4, 5]]
        assert not {1, 2, 3, 4, 5} & set(server.rows())


@pytest.mark.parametrize("differing", [{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, {4, 5, 6, 7, 8, 9}, {1, 8}])
async def test_dynamic_sampling_ahead_keeps_the_order_of_the_prompts_and_the_bound(differing, session_with):
    async with session_with(staleness=2, last_step=9, differing=differing) as (session, _):
        position, groups = Position(), []
        for step in range(1, 10):
            samples = await session.batch(position)
            assert sum(each.row in differing for each in samples) == 2 * 3
            assert min(step_of(each.weight_version) for each in samples) >= step - 3
            groups += [each.group for each in samples[::3]]
            position = Position(step, {"": groups[-1] + 1})
            await give_weights(session.fleet, step)
        assert groups == list(range(len(groups)))


async def test_the_prompts_that_were_longest_last_time_are_asked_first(session_with, prompts):
    async with session_with(last_step=7) as (session, server):
        session.fleet._limits = replace(session.fleet._limits, samples_per_server=1)
        tokens = [prompts[row].tokens.tolist() for row in range(10)]
        server.length = lambda prompt: {1: 5, 2: 5}.get(tokens.index(prompt), 1)
        for step in range(1, 8):
            await give_weights(session.fleet, step - 1)
            assert [each.row for each in (await batch(session, step))[::3]] == [(2 * step + n) % 10 for n in (-2, -1)]
        assert list(map(tokens.index, server.prompts)) == [*range(10), 1, 0, 2, 3]
