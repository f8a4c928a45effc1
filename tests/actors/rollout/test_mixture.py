"""A mix of tasks: quotas, cursors and metrics, through restarts, staleness and dynamic sampling."""

from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.rollout.sampler import PromptSet, Sampler
from actors.rollout.session import Session, SessionSpec
from actors.servers.client import Sampling
from tandem.algorithms.presets import Algorithm
from tandem.batch.sharder import split_updates
from tandem.config.schema import RolloutConfig
from tandem.data.order import Mixture
from tandem.rewards.pool import Scored
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.journal import Journal
from tandem.system.errors import RunError
from tests.actors.servers.scripted import ScriptedServer, fleet_of, give_weights
from tests.prompting import prompts_of, reviewer_of

pytestmark = pytest.mark.usefixtures("quick_probes")
TOO_LONG = 1


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 7), st.sampled_from([1, 10]))
def test_quotas_fill_each_step_and_are_exact_over_each_period(weights, size, scale):
    named = {f"s{n}": each / scale for n, each in enumerate(weights)}
    mixture, total = Mixture({}, named, size, 0, False), Counter()
    for step in range(1, sum(weights) + 1):
        total += (quotas := Counter(mixture.quotas(step)))
        assert quotas.total() == size
        assert all(abs(total[name] - step * size * each / sum(named.values())) < 2 for name, each in named.items())
    assert [total[name] for name in named] == [size * each for each in weights]


@pytest.fixture
def open_session(tmp_path, qwen):
    """`big` has three times the weight, and a row that is too long. Every third row of `small` teaches anything."""
    prompts = {}
    for name in ("big", "small"):
        rows = [{"prompt": f"{name} {row}" + "!" * 99 * (name == "big" and row == TOO_LONG)} for row in range(50)]
        (tmp_path / name).mkdir()
        prompts[name] = prompts_of(rows, tmp_path / name, qwen, max_tokens=60)

    async def score(group, name):
        if name == "broken":
            return [Scored(each, "It failed.") for each in group]
        return [Scored(replace(s, reward=n * (name == "big" or s.row % 3 == 0))) for n, s in enumerate(group)]

    @asynccontextmanager
    async def open_session(size, algorithm, staleness=0, **rewards):
        async with fleet_of(ScriptedServer()) as fleet:
            mixture = Mixture(prompts, {"big": 3, "small": 1}, size, 0, False)
            sets = {k: PromptSet(each, 2, Sampling(1, 1), k, rewards.get(k, k)) for k, each in prompts.items()}
            spec = SessionSpec(mixture, sets, {}, RolloutConfig(prompts=size, max_staleness=staleness), algorithm, 0, 9)
            session = Session(
                spec, fleet, Sampler(fleet, SimpleNamespace(score=score)), Journal(Fence.take(tmp_path)), print
            )
            yield session, mixture
            await session._cancel(lambda _: True)

    return open_session


@pytest.mark.anyio
@pytest.mark.parametrize(("dynamic", "staleness"), [(False, 0), (False, 2), (True, 0), (True, 2)])
async def test_three_to_one_is_exact_with_no_row_skipped_or_repeated(dynamic, staleness, open_session):
    algorithm, positions, drawn, lines = Algorithm(dynamic_sampling=dynamic), [Position()], {}, {}
    for steps in (range(1, 4), range(2, 7), range(7, 9)):  # Each is a new session. The second retrains two steps.
        async with open_session(3, algorithm, staleness) as (session, mixture):
            for step in steps:
                await give_weights(session.fleet, step - 1)
                drawn[step] = await session.batch(after := positions[step - 1])
                _, lines[step] = reviewer_of(algorithm, 3, print, "--run.mute=cut_off").review(
                    drawn[step], after, mixture
                )
                positions[step:] = [Position(step, mixture.advanced(after.cursors, drawn[step]))]
    rows = {
        name: [s.row for batch in drawn.values() for s in batch[::2] if s.source == name] for name in mixture.prompts
    }
    assert rows == {"big": [0, *range(2, 19)], "small": list(range(16 if dynamic else 6))}
    totals = sum((Counter(line) for line in lines.values()), Counter())
    assert [totals[key] for key in ("source/big/groups", "source/small/groups", "dropped_prompts")] == [18, 6, 1]
    assert lines[1]["source/big/reward"] == 0.5
    assert len({sample.group for batch in drawn.values() for sample in batch}) == sum(map(len, rows.values()))


@pytest.mark.anyio
async def test_each_update_gets_the_mix(open_session):
    async with open_session(8, Algorithm()) as (session, _):
        await give_weights(session.fleet, 0)
        batch = await session.batch(Position(0, {"big": 30, "small": 10}))
    assert [Counter(batch[n].source for n in each) for each in split_updates(batch, 2)] == [{"big": 6, "small": 2}] * 2


@pytest.mark.anyio
async def test_a_source_whose_reward_always_fails_stops_the_run(open_session):
    async with open_session(4, Algorithm(), small="broken") as (session, mixture):
        position = Position()
        with pytest.raises(RunError, match=r"failed on all 8 samples\. The first was row 0 of small"):
            for step in range(9):
                await give_weights(session.fleet, step)
                position = Position(step + 1, mixture.advanced(position.cursors, await session.batch(position)))
    assert position.step == 3
