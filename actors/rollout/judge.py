"""Serves `judge.model` to the reward workers, as chat completions on loopback, from a server that may be replaced."""

import asyncio
import hmac
import secrets
import socket
from pathlib import Path

import numpy as np
from aiohttp import web

from actors.servers.client import Sampling, TooLong
from actors.servers.frozen import FrozenServer
from tandem.agents.endpoint import chat_completions
from tandem.agents.endpoint.protocol import Completion
from tandem.agents.endpoint.server import MAX_REQUEST_BYTES, as_response, refusal
from tandem.chat.messages import refuse_image
from tandem.chat.template import ChatTemplate
from tandem.chat.tokenizer import Tokenizer
from tandem.models.config import read_architecture
from tandem.system.environment import LOOPBACK
from tandem.system.errors import InputError, RunError


class ServedJudge:
    def __init__(self, folder: Path, server: FrozenServer) -> None:
        self._template, self._context = ChatTemplate(Tokenizer(folder), {}), read_architecture(folder).context_length
        self._text_of = self._template.tokenizer.reply_decoder(self._template.ends)
        self._server = server
        self._listener, self.key = socket.create_server((LOOPBACK, 0)), secrets.token_hex(16)
        self.url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}/v1"

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _complete(self, request: web.Request) -> web.Response:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self.key}".encode()):
            return refusal(401, "The API key is not the judge's.")
        try:
            chat = chat_completions.read(await request.read(), {}, refuse_image)
            _, tokens = await asyncio.to_thread(self._template.prompt, self._template.escaped(chat.messages), ())
            if (room := self._context - 2 - len(tokens)) < 1:
                raise TooLong(f"The question has {len(tokens)} tokens, and the judge's context is {self._context}.")
            sampling = Sampling(min(room, chat.max_tokens or room), 0, stop_tokens=tuple(self._template.ends))
            context = np.array(tokens, np.int32)
            [reply] = await self._server.ask(lambda client: client.generate([context], [0], sampling))
        except (ValueError, InputError, TooLong) as error:
            return refusal(400, str(error))
        except RunError as error:  # The fleet has tried again already, and a 5xx would be waited out as an outage.
            return refusal(424, str(error))
        if reply.finish_reason == "abort":
            return refusal(503, "The judge's server broke the request off.")
        text, cut = self._text_of(reply.tokens.tolist()), reply.finish_reason == "length"
        completion = Completion("judge", text, "length" if cut else "stop", len(tokens), len(reply.tokens))
        return as_response(chat_completions.write(completion, chat))
