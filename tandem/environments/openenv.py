"""Plays episodes on an OpenEnv server. It speaks the server's protocol itself, so only the server needs the package."""

import asyncio
import itertools
import json
import random
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import requests

from tandem.agents.episode import OutOfTokens
from tandem.agents.talk import Talk
from tandem.chat.tool_calls import split_reasoning
from tandem.environments.listing import Items
from tandem.system.errors import InputError, reason_of

Json = dict[str, Any]

INSTRUCTION = "Each message is an observation. Answer it with one action, as a JSON object of this schema:\n"
TOOL_CALL = {"type": {"const": "call_tool"}, "tool_name": {"type": "string"}, "arguments": {"type": "object"}}
FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)


def items(url: str, options: Json) -> Items:
    """A row is a seed. The server is asked only for its schema, which takes none of its sessions."""
    url, reset = url.rstrip("/"), dict(options)
    max_turns = reset.pop("max_turns", None)
    if "seed" in reset or not (max_turns is None or (type(max_turns) is int and max_turns > 0)):
        raise InputError("Each row has its own seed, so that is no option, and max_turns must be 1 or more.")
    try:
        response = requests.get(f"{url}/schema", timeout=30)
    except requests.RequestException as error:
        raise InputError(f"No server answers at {url} ({type(error).__name__}). Start it first.") from error
    try:
        schema = response.json()["action"]
        fields = {name: each for name, each in schema["properties"].items() if name != "metadata"}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{url} is no OpenEnv server: /schema has no action's schema ({reason_of(error)}).") from None
    has_tools = not fields or "tool_name" in fields
    shown = {"properties": TOOL_CALL if has_tools else fields}
    shown |= {key: schema[key] for key in ("required", "$defs") if key in schema and not has_tools}
    needed = [] if has_tools else schema.get("required", list(fields))
    facts = {"url": url, "max_turns": max_turns, "has_tools": has_tools}
    facts["only_field"] = needed[0] if len(needed) == 1 else None
    row = {"prompt": INSTRUCTION + json.dumps(shown, ensure_ascii=False), "label": None}
    rows = ((str(seed), row | {"openenv": facts | {"reset": reset | {"seed": seed}}}) for seed in itertools.count())
    return Items(rows, is_endless=True)


async def play(talk: Talk) -> dict[str, float]:
    """The reward is the sum over the steps. An episode that runs out of tokens keeps what it has earned."""
    facts, messages = talk.metadata["openenv"], talk.messages
    result = {"reward": 0.0, "done": 0.0, "refused_actions": 0.0}
    prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
    async with _wait_for_a_free_session(facts["url"], facts["reset"]) as (socket, first):
        if facts["has_tools"]:
            tools = _data_of(await socket.ask("step", {"type": "list_tools"}))["observation"]["tools"]
            messages[-1]["content"] += f"\n\nThe tools:\n{json.dumps(tools, ensure_ascii=False)}"
        messages[-1]["content"] += f"\n\n{_shown(first)}"
        talk.messages = messages
        with suppress(OutOfTokens):
            for _ in itertools.islice(itertools.count(), facts["max_turns"]):
                if prefill:
                    talk.add("assistant", prefill)
                reply = await socket.ask("step", _action_in((await talk.generate()).text, facts["only_field"]))
                if reply["data"].get("code") in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
                    result["refused_actions"] += 1
                    talk.add("user", _refusal(reply["data"]))
                    continue
                step = _data_of(reply)
                result["reward"] += step["reward"] or 0
                if step["done"]:
                    return result | {"done": 1.0}
                talk.add("user", _shown(step))
    return result


class EnvironmentSocket:
    """The server keeps an episode's state only as long as this WebSocket is open."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket, self._replies = socket, asyncio.Queue[str | None]()

    async def read(self) -> None:
        """aiohttp answers pings only while it reads, and the server would hang up during a long turn."""
        try:
            async for message in self._socket:
                if message.type == aiohttp.WSMsgType.TEXT:
                    self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)

    async def ask(self, kind: str, data: Json) -> Json:
        with suppress(ConnectionError):  # A server that is full says so and closes, perhaps before this is sent.
            await self._socket.send_json({"type": kind, "data": data})
        if (reply := await self._replies.get()) is None:
            raise ConnectionError("The OpenEnv server closed the connection.")
        return json.loads(reply)


@asynccontextmanager
async def _wait_for_a_free_session(url: str, reset: Json) -> AsyncIterator[tuple[EnvironmentSocket, Json]]:
    """Yields a socket and the first observation. `rollout.agent_seconds` is the deadline."""
    async with aiohttp.ClientSession(trust_env=True) as http:
        for attempt in itertools.count(1):
            async with http.ws_connect(f"{url}/ws", max_msg_size=64 << 20) as raw:
                reader = asyncio.create_task((socket := EnvironmentSocket(raw)).read())
                try:
                    if (reply := await socket.ask("reset", reset))["data"].get("code") != "CAPACITY_REACHED":
                        yield socket, _data_of(reply)
                        return
                finally:
                    reader.cancel()
            await asyncio.sleep(random.uniform(0, min(0.05 * attempt, 2)))


def _data_of(reply: Json) -> Json:
    if reply["type"] == "error":
        raise RuntimeError(f"The OpenEnv server failed: {reply['data']}")
    return reply["data"]


def _shown(step: Json) -> str:
    """Leaves out the metadata, which is for the experimenter, unless the observation has nothing else."""
    fields = {name: each for name, each in step["observation"].items() if name != "metadata"}
    return json.dumps(fields or step["observation"], ensure_ascii=False)


def _refusal(error: Json) -> str:
    problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.get("errors", ())]
    return json.dumps({"error": "; ".join(problems) or error["message"]}, ensure_ascii=False)


def _action_in(text: str, only_field: str | None) -> Json:
    """Takes the reply's last JSON object. If the action has one field, a bare value will do."""
    text = split_reasoning(text).content
    text, found, position = [text, *FENCED.findall(text)][-1].strip(), None, 0
    while (position := text.find("{", position)) >= 0:
        try:
            found, position = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError):
            position += 1
    # The server reads a string as a number where it wants one, and says what is missing from an empty action.
    return found if found is not None else {only_field: text} if only_field else {}
