"""The endpoint's HTTP server. It listens on loopback, beside the agents, and tells their episodes apart by key."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import pydantic
from aiohttp import web
from pydantic_core import to_json

from tandem.agents.endpoint import chat_completions, messages, responses
from tandem.agents.endpoint.completer import Completer
from tandem.agents.endpoint.protocol import Api, Json
from tandem.agents.episode import Episode, OutOfTokens
from tandem.system.environment import LOOPBACK
from tandem.system.errors import InputError

MAX_REQUEST_BYTES = 16 << 20
APIS: dict[str, Api] = {"chat/completions": chat_completions, "responses": responses, "messages": messages}
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class Endpoint:
    def __init__(self) -> None:
        self._listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self.base_url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}/v1"
        self._completers: dict[str, Completer] = {}

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=socket.SOMAXCONN).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, episode: Episode) -> Iterator[str]:
        """Yields the episode's key, which is valid until the block ends."""
        completer = self._completers[key := f"tandem-{secrets.token_hex(16)}"] = Completer(episode)
        try:
            yield key
        finally:
            del self._completers[key]
            completer.close()

    async def _handle(self, request: web.Request) -> web.Response:
        keys = request.headers.get("X-Api-Key", ""), request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (completer := next(filter(None, map(self._completers.get, keys)), None)):
            return refusal(401, "The API key is not that of a running episode. Use talk.api_key.")
        path = request.path.rpartition("/v1/")[2]  # Anthropic's client adds a /v1 of its own to talk.base_url.
        if path == "models":
            return as_response({"object": "list", "data": [{"id": "policy", "object": "model", "owned_by": "tandem"}]})
        if not (api := APIS.get(path)) or request.method != "POST":
            return refusal(404, f"{request.path} is not served. POST to /v1/{', /v1/'.join(APIS)}.")
        try:
            if (request.content_length or 0) > MAX_REQUEST_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, 0)
            add_image = completer.episode.template.tokenizer.add_image  # With no folder, so it reads no path.
            chat = api.read(body := await request.read(), completer.conversations, add_image)
            is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
            reply = api.write(await completer.complete(chat, body, is_retry=is_retry), chat)
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, f"A request can have at most {MAX_REQUEST_BYTES >> 20} MiB.")
        except OutOfTokens as error:
            return refusal(400, str(error), "context_length_exceeded")
        except pydantic.ValidationError as error:
            problem = max(error.errors(), key=lambda each: len(each["loc"]))
            return refusal(400, f"{next(iter(problem['loc']), 'The body')}: {problem['msg']}.")
        except (ValueError, InputError) as error:
            return refusal(400, str(error))
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            return refusal(400, f"A message or a tool is not in this API's form: {error!r:.200}")
        if not chat.body.stream:
            return as_response(reply)
        events = [_as_event(each) for each in api.events(reply)] + [b"data: [DONE]\n\n"] * (api is chat_completions)
        return web.Response(body=b"".join(events), content_type="text/event-stream")


def _as_event(event: Json) -> bytes:
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, to_json(event))


def refusal(status: int, message: str, code: str | None = None) -> web.Response:
    """Both makers' clients read this form."""
    error = {"type": ERROR_TYPES.get(status, "invalid_request_error"), "message": message, "code": code}
    return as_response({"type": "error", "error": error}, status)


def as_response(content: Json, status: int = 200) -> web.Response:
    return web.Response(body=to_json(content), status=status, content_type="application/json")
