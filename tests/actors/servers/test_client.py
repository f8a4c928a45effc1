"""A race in SGLang that a test can't bring about, played by a stand-in. test_contract.py shows what ends it."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Serving

from actors.servers import client
from actors.servers.client import ServerClient, ServerError, ServerInfo


def asked_of_a_server_that_lost_a_check(action, frozen=False):
    async def run():
        asked, replied = [], asyncio.Event()

        async def handle(request):
            asked.append(request.path[1:])
            if len(asked) == 1 or frozen:
                await replied.wait()
            replied.set()
            return web.json_response({})

        app = web.Application()
        app.router.add_route("*", "/{endpoint}", handle)
        async with Serving(app) as server:
            ours = ServerClient(ServerInfo(f"http://127.0.0.1:{server.port}", "key"), 2, 2)
            try:
                await action(ours)
            finally:
                replied.set()
                await ours.close()
        return asked

    return asyncio.run(run())


@pytest.fixture(autouse=True)
def nudge_soon(monkeypatch):
    monkeypatch.setattr(client, "NUDGE_SECONDS", 0.3)


def test_a_lost_health_check_is_followed_by_another():
    assert asked_of_a_server_that_lost_a_check(ServerClient.check_health) == ["health", "health"]


def test_a_pause_that_waits_for_a_lost_check_is_freed():
    asked = asked_of_a_server_that_lost_a_check(lambda ours: ours.begin_update(may_be_asleep=False))
    assert asked == ["pause_generation", "server_info", "begin_weight_update"]


def test_a_frozen_server_still_fails():
    with pytest.raises(ServerError, match="no answer to /health in 2 seconds"):
        asked_of_a_server_that_lost_a_check(ServerClient.check_health, frozen=True)
