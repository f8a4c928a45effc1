"""The one client for SGLang's protocol, and so for the embedded engine too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
from numpy.typing import NDArray

from actors.weights.link import GROUP_NAME, JOIN_SECONDS, Link
from tandem.errors import RunError
from tandem.paths import tail
from tandem.sample import Tokens


@dataclass(frozen=True)
class ServerInfo:
    url: str
    key: str = field(repr=False)
    pid: int | None = None
    log: Path | None = None


@dataclass(frozen=True)
class Reply:
    tokens: Tokens
    logprobs: NDArray[np.float32]
    finish_reason: str
    weight_version: str


class ServerError(RunError):
    """The server's fault and not the request's, so another server may answer it."""


class ServerClient:
    def __init__(self, server: ServerInfo, timeout_seconds: float, hang_seconds: float) -> None:
        """Generating may take `timeout_seconds`, and any other request `hang_seconds`."""
        self.server = server
        self._timeout_seconds, self._hang_seconds = timeout_seconds, hang_seconds
        # aiohttp ignores HTTP_PROXY unless told otherwise. SGLang closes idle connections after 5 seconds.
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        )

    async def generate(
        self, prompts: Sequence[Tokens], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> list[Reply]:
        """One request, so that equal prompts reach the server together and are computed once."""
        params = [{"max_new_tokens": max_tokens, "temperature": temperature, "sampling_seed": seed} for seed in seeds]
        body = {"input_ids": list(prompts), "sampling_params": params, "return_logprob": True}
        replies = orjson.loads(await self._send("generate", body, self._timeout_seconds))
        return [self._read(reply["meta_info"]) for reply in replies]

    async def get(self, endpoint: str, seconds: float) -> None:
        await self._send(endpoint, None, seconds)

    async def leave_link(self) -> None:
        """Clears what a dead trainer or a broken push may have left open."""
        await self._post("end_weight_update", may_refuse=True)
        await self._post("destroy_weights_update_group", may_refuse=True, group_name=GROUP_NAME)

    async def join(self, link: Link, rank: int, world_size: int) -> None:
        """Joins a trainer's broadcast group."""
        await self.leave_link()
        body = {"master_address": link.address, "master_port": link.port, "rank_offset": rank, "world_size": world_size}
        body |= {"group_name": GROUP_NAME, "backend": link.backend}
        await self._send("init_weights_update_group", body, self._hang_seconds + 2 * JOIN_SECONDS)

    async def receive_weights(self, link: Link, version: str) -> None:
        """Runs while the trainer sends. The version is set last, so mixed weights never bear it."""
        await self._post("pause_generation")
        await self._post("begin_weight_update")
        for bucket in link.buckets:
            await self._post(
                "update_weights_from_distributed",
                names=list(bucket),
                shapes=list(bucket.values()),
                dtypes=[link.dtype] * len(bucket),
                group_name=GROUP_NAME,
            )
        await self._post("end_weight_update")
        await self._post("update_weight_version", new_version=version)
        await self._post("continue_generation")

    async def close(self) -> None:
        await self._http.close()

    def failure(self, what: str) -> ServerError:
        log = f"\nThe end of {self.server.log}:\n{tail(self.server.log, 10)}" if self.server.log else ""
        return ServerError(f"The server at {self.server.url} {what}.{log}")

    def _read(self, meta_info: dict[str, Any]) -> Reply:
        entries, reason = meta_info.get("output_token_logprobs"), meta_info["finish_reason"]
        if reason["type"] == "abort" or not entries:
            raise self.failure(f"aborted a request: {reason.get('message')}")
        logprobs = np.array([entry[0] for entry in entries], dtype=np.float32)  # JSON's null becomes NaN
        if not np.isfinite(logprobs).all():
            raise self.failure("gave log-probs that are not numbers, so its weights are broken")
        tokens = np.array([entry[1] for entry in entries], dtype=np.int32)
        return Reply(tokens, logprobs, reason["type"], meta_info["weight_version"])

    async def _post(self, endpoint: str, *, may_refuse: bool = False, **body: Any) -> None:
        await self._send(endpoint, body, self._hang_seconds, may_refuse=may_refuse)

    async def _send(self, endpoint: str, body: object, seconds: float, *, may_refuse: bool = False) -> bytes:
        if self._http.closed:
            raise self.failure("was taken out")
        method, data = (
            ("GET", None) if body is None else ("POST", orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY))
        )
        try:
            async with self._http.request(
                method, f"{self.server.url}/{endpoint}", data=data, timeout=aiohttp.ClientTimeout(total=seconds)
            ) as response:
                content = await response.read()
        except TimeoutError:
            raise self.failure(f"gave no answer to /{endpoint} in {seconds:g} seconds") from None
        except aiohttp.ClientError as error:
            raise self.failure(f"was lost during /{endpoint}: {error}") from None
        if response.status != 200 and not (may_refuse and response.status == 400):
            failure = self.failure(
                f"answered /{endpoint} with {response.status}: {content[:500].decode(errors='replace')}"
            )
            raise RunError(str(failure)) if response.status == 400 else failure
        return content
