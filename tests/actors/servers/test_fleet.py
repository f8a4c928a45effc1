"""The fleet, without Ray, on servers that follow a script."""

import asyncio
import time

import numpy as np
import pytest

from actors.servers.client import Sampling, ServerClient
from actors.servers.router import Affinity
from actors.weights.transfer.protocol import SyncInterrupted
from tandem.system.errors import RunError
from tests.actors.servers.scripted import ScriptedServer, fleet_of, give_weights, is_waiting, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quick_probes")]


def ask(fleet, token=5, step=0, size=1, affinity=None, staleness=0):
    """Starts a request whose prompt is that one token."""

    def request(client):
        return client.generate([np.array([token], np.int32)] * size, range(size), Sampling(1, 1.0))

    steps = range(step - staleness, step + 1)
    return asyncio.create_task(fleet.generate(steps, request, size, affinity or Affinity()))


async def test_a_request_goes_to_the_least_busy_server_or_waits_until_one_has_room():
    async with fleet_of(one := ScriptedServer(), two := ScriptedServer(), samples_per_server=3) as fleet:
        await give_weights(fleet, 0)
        one.holds = two.holds = lambda _: True
        requests = [ask(fleet, token, size=size) for token, size in enumerate([3, 1, 1, 1, 1])]
        await until(lambda: len(one.prompts + two.prompts) >= 4)
        assert await is_waiting(requests[4])
        assert (one.prompts, sorted(two.prompts)) == ([[0]], [[1], [2], [3]])
        one.holds = lambda _: False
        await requests[4]
        assert one.prompts == [[0], [4]]
        two.holds = lambda _: False
        await asyncio.gather(*requests)


async def test_the_oldest_batchs_requests_go_first_and_a_cancelled_one_leaves_no_load():
    async with fleet_of(server := ScriptedServer(), samples_per_server=1) as fleet:
        await give_weights(fleet, 2)
        server.holds = lambda _: True
        first = ask(fleet, 9, step=2)
        await until(lambda: server.prompts)
        waiting = [ask(fleet, last, step=last, staleness=2) for last in (4, 2, 3, 2)]
        assert await is_waiting(waiting[1])
        waiting.pop().cancel()
        server.holds = lambda _: False
        await asyncio.gather(first, *waiting)
        assert (server.prompts, fleet.servers[0].load) == ([[9], [2], [3], [4]], 0)


async def test_a_groups_later_turns_go_to_the_same_server_even_if_another_is_idle():
    async with fleet_of(one := ScriptedServer(), two := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        await asyncio.gather(*(ask(fleet, token, affinity=group) for group in [Affinity()] for token in (1, 2)))
        assert (len(one.prompts), two.prompts) == (2, [])
        await asyncio.gather(ask(fleet, 3), ask(fleet, 4))
        assert two.prompts == [[4]]


async def test_only_a_server_with_the_wanted_weights_gets_a_request():
    async with fleet_of(old := ScriptedServer(), ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        assert (fleet.needs_weights(range(1)), fleet.needs_weights(range(1, 2))) == (False, True)
        request = ask(fleet, step=1)
        assert await is_waiting(request)
        await give_weights(fleet, 1, [fleet.servers[1].id])
        assert ([reply.weight_version for reply in await request], old.prompts) == (["1.1"], [])
        assert (fleet.needs_weights(range(2)), fleet.needs_weights(range(1, 2))) == (False, True)


async def test_a_dead_servers_request_goes_to_another_and_its_replacement_waits_for_weights():
    async with fleet_of(dying := ScriptedServer(), other := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        dying.holds = lambda _: True
        request = ask(fleet)
        await until(lambda: dying.prompts)
        await dying.stop()
        assert (len(await request), other.prompts) == (1, [[5]])

        await fleet.until(lambda: fleet.needs_weights(range(1)))
        await ask(fleet, 6)
        assert (dying.num_starts, dying.prompts, other.prompts) == (2, [[5]], [[5], [6]])
        assert ["Replacing it" in text for text in fleet.messages] == [True]


async def test_a_server_that_fails_its_health_check_is_replaced_without_any_request():
    async with fleet_of(server := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        server.statuses["health"] = 500
        await until(lambda: server.num_starts == 2)


async def test_a_reply_from_other_weights_is_never_used():
    async with fleet_of(wrong := ScriptedServer(), ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        wrong.version = "1.7"
        assert [reply.weight_version for reply in await ask(fleet)] == ["1.0"]
        await until(lambda: fleet.messages)
        assert "sampled from weights 1.7, not 1.0" in fleet.messages[0]


async def test_a_reply_that_crossed_a_sync_is_dropped_and_the_server_is_kept():
    async with fleet_of(server := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        server.holds = lambda _: server.version == "1.0"
        request = ask(fleet)
        await until(lambda: server.prompts)
        await give_weights(fleet, 1)
        [reply] = await request
        assert (len(reply.tokens), reply.finish_reason, fleet.messages) == (0, "abort", [])


async def test_a_refusal_is_final_unless_it_crossed_a_sync_which_may_have_unloaded_the_adapter():
    async def refused(_):
        await give_weights(fleet, step) if step else None
        raise RunError("no such adapter")

    async with fleet_of(ScriptedServer()) as fleet:
        await give_weights(fleet, step := 0)
        with pytest.raises(RunError, match="no such adapter"):
            await fleet.generate(range(2), refused, 2, Affinity())
        step = 1
        assert [each.finish_reason for each in await fleet.generate(range(2), refused, 2, Affinity())] == ["abort"] * 2


@pytest.mark.parametrize(("code", "num_starts"), [(1, 1), (-9, 4)])
async def test_a_crash_at_the_start_is_final_and_a_kill_is_tried_four_times(code, num_starts):
    async with fleet_of(server := ScriptedServer(exits_with=code)) as fleet:
        with pytest.raises(RunError, match=r"No server is left.*as it started"):
            await fleet.up()
        assert server.num_starts == num_starts


@pytest.mark.parametrize("was_up", [False, True])
async def test_a_silent_server_is_waited_for_only_if_no_session_has_seen_it_up(was_up):
    server = ScriptedServer()
    server.last_up = int(was_up)
    server.fails = lambda *_: server.num_starts == 1 and time.monotonic() < loaded and 503
    loaded = time.monotonic() + 1
    async with fleet_of(server, hang_seconds=0.3) as fleet:
        await fleet.up()
        assert server.num_starts == 1 + was_up


async def test_the_others_go_on_when_one_server_is_given_up():
    async with fleet_of(ScriptedServer(exits_with=1), ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        assert len(await ask(fleet)) == 1
        await until(lambda: fleet.messages)
        assert fleet.messages[0].startswith("Server 0 is given up")


async def test_a_request_that_fails_on_four_servers_is_given_up_and_none_is_restarted():
    async with fleet_of(*(servers := [ScriptedServer() for _ in range(5)])) as fleet:
        await give_weights(fleet, 0)
        failed = []
        for n, server in enumerate(servers):
            server.fails = lambda _, body, n=n: body.get("input_ids") == [[5]] and (failed.append(n) or 500)
        with pytest.raises(RunError, match="failed 4 times in a row"):
            await ask(fleet, 5)
        assert (failed, len(fleet.servers), fleet.messages) == ([0, 1, 2, 3], 5, [])


@pytest.mark.parametrize("endpoint", ["generate", "health"])
@pytest.mark.parametrize("fault", [500, 503, "reset"])
async def test_one_error_restarts_no_server(endpoint, fault):
    async with fleet_of(server := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        faults = [fault]
        server.fails = lambda asked, _: asked == endpoint and faults and faults.pop()
        assert len(await ask(fleet)) == 1
        checks = server.endpoints.count("health")
        await until(lambda: server.endpoints.count("health") > checks + 3)
        assert (faults, server.num_starts, fleet.messages) == ([], 1, [])


async def test_a_server_that_seems_healthy_and_generates_nothing_is_replaced():
    async with fleet_of(broken := ScriptedServer(), other := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        broken.statuses["generate"] = 500
        await ask(fleet)
        await until(lambda: broken.num_starts == 2)
        assert (other.prompts, other.num_starts) == ([[5]], 1)


async def test_a_sync_is_interrupted_by_a_refusal_or_by_a_replaced_server_and_none_serves_after_it():
    async with fleet_of(ScriptedServer(), refusing := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        ids, refusing.statuses["begin_weight_update"] = [each.id for each in fleet.servers], 400
        with pytest.raises(SyncInterrupted, match="begin_weight_update with 400"):
            await fleet.update(ServerClient.begin_update, dict.fromkeys(ids, (False,)))
        assert "destroy_weights_update_group" in refusing.endpoints[refusing.endpoints.index("begin_weight_update") :]
        request = ask(fleet)
        assert await is_waiting(request)
        request.cancel()
        with pytest.raises(SyncInterrupted, match="was replaced"):
            await give_weights(fleet, 1, [ids[0], "the id of a server that is gone"])


async def test_sleeping_servers_release_their_memory_and_a_dead_one_is_replaced_only_afterwards():
    async with fleet_of(*(servers := [ScriptedServer(), ScriptedServer()])) as fleet:
        await give_weights(fleet, 0)
        await fleet.sleep()
        assert [each.endpoints.count("release_memory_occupation") for each in servers] == [1, 1]
        await servers[0].stop()
        await until(lambda: fleet.messages)
        request = ask(fleet)
        assert await is_waiting(request)
        assert (servers[0].num_starts, fleet.needs_weights(range(1))) == (1, True)
        await give_weights(fleet, 0)
        await request
        await until(lambda: servers[0].num_starts == 2)


async def test_a_drained_server_finishes_its_requests_and_an_added_one_waits_for_weights():
    async with fleet_of(leaving := ScriptedServer()) as fleet:
        await give_weights(fleet, 0)
        leaving.holds = lambda _: True
        running = ask(fleet, 1)
        await until(lambda: leaving.prompts)
        resizing = asyncio.create_task(fleet.resize({1: (added := ScriptedServer())}))
        await fleet.until(lambda: fleet.needs_weights(range(1)))
        later = ask(fleet, 2)
        assert (await is_waiting(later), resizing.done()) == (True, False)
        await give_weights(fleet, 0)
        await later
        leaving.holds = lambda _: False
        await asyncio.gather(running, resizing)
        assert (leaving.prompts, added.prompts, fleet.messages) == ([[1]], [[2]], [])
    await added.stop()
