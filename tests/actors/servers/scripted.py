"""A stand-in for a server and its owner. It speaks SGLang's protocol on loopback, and a test can hold or kill it."""

import asyncio
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from actors.servers.client import ServerClient, ServerInfo
from actors.servers.fleet import Fleet
from actors.servers.monitor import ServerLimits, WeightVersion


class ScriptedServer:
    """Answers each prompt with a token that is made of the sample's seed."""

    def __init__(self, exits_with=None):
        self.exits_with, self.num_starts, self.version, self._http = exits_with, 0, "none", None
        self.endpoints, self.prompts, self.last_up = [], [], None
        self.statuses = {}
        """The status to answer an endpoint with, instead of 200."""
        self.fails = lambda endpoint, body: None
        """Gives a status for one request, or "reset" to break its connection."""
        self.holds = lambda prompt: False
        """Requests wait for as long as this is true of their first prompt."""
        self.length = lambda prompt: 1

    async def start(self):
        self.num_starts, self.version, self._http = self.num_starts + 1, "none", RawTestServer(self._handle)
        await self._http.start_server(shutdown_timeout=0.01)
        return ServerInfo(f"http://127.0.0.1:{self._http.port}", "key")

    async def stop(self, info=None):
        await self._http.close()

    async def exit_code(self, info):
        return self.exits_with

    async def note_up(self, info):
        self.last_up = self.num_starts

    async def is_loading(self, info):
        return self.last_up != self.num_starts

    async def _handle(self, request):
        self.endpoints.append(endpoint := request.path[1:])
        body = await request.json() if request.body_exists else {}
        if (status := self.fails(endpoint, body)) == "reset":
            request.transport.abort()
            return web.Response()
        if status := status or self.statuses.get(endpoint, self.exits_with and 500):
            return web.Response(status=status)
        self.version = body.get("new_version", self.version)
        if endpoint != "generate":
            return web.json_response({"weight_version": self.version})
        self.prompts.append(prompt := body["input_ids"][0])
        await until(lambda: not self.holds(prompt))
        tokens = [
            [[-1.0, 40 + each["sampling_seed"] % 50, None]] * self.length(prompt) for each in body["sampling_params"]
        ]
        shared = {"finish_reason": {"type": "length"}, "weight_version": self.version}
        return web.json_response([{"meta_info": shared | {"output_token_logprobs": each}} for each in tokens])


@asynccontextmanager
async def fleet_of(*servers, samples_per_server=100, hang_seconds=5):
    """The fleet's `messages` are what it told the user."""
    messages = []
    fleet = Fleet(
        dict(enumerate(servers)), ServerLimits(samples_per_server, hang_seconds, timeout_seconds=5), messages.append
    )
    fleet.messages = messages
    try:
        async with asyncio.timeout(10):
            yield fleet
    finally:
        await fleet.close()
        for server in servers:
            await server.stop()


async def give_weights(fleet, step, ids=None):
    """Plays a sync of that step's weights, by default to all servers that are up."""
    ids, version = [each.id for each in await fleet.up()] if ids is None else ids, WeightVersion(1, step)
    await fleet.update(ServerClient.end_update, dict.fromkeys(ids, (str(version),)))
    await fleet.admit(ids, version)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def is_waiting(task):
    return not (await asyncio.wait([task], timeout=0.1))[0]
