"""The HTTP client for SGLang's protocol, which the embedded engine speaks too."""

import asyncio
import gc
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from operator import add
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson

from actors.servers.prompts import prompt_fields
from actors.servers.replies import WITH_SAMPLING_MASK, sampled_reply, scored_reply
from actors.weights.buckets import Bucket
from actors.weights.transfer.protocol import GROUP_NAME, JOIN_SECONDS, Checksums, Sharding, UpdateGroup
from tandem.config.sglang import DELTA_LOADER
from tandem.images.processor import Images
from tandem.models.architecture import Architecture
from tandem.models.served import spot_checked
from tandem.models.table import tensor_dtype
from tandem.sample import Reply, Tokens
from tandem.system import storage
from tandem.system.errors import RunError
from tandem.system.paths import tail

ADAPTER = "tandem"
TARGET_ONLY: dict[str, Any] = {"selector": "target"}
"""Keeps a sync from the layers for speculative decoding, which aren't trained. They share the embedding and head."""
NUDGE_SECONDS = 3
CPU_MLP_MULTIPLE = 32


@dataclass(frozen=True)
class ServerInfo:
    url: str
    key: str = field(repr=False)
    pid: int | None = None
    log: Path | None = None
    rendezvous: str | None = None
    """The address at which the parts of a server that spans nodes meet."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int | None = None
    seeded: bool = True
    """Whether to send seeds. They are costly: SGLang then draws float64 noise over the vocabulary for each token."""
    shares_prefixes: bool = True
    """If not, the embedded engine uses nothing of earlier requests, so that its bits don't depend on them."""
    stop_tokens: tuple[int, ...] = ()
    """Tokens that end a response, in addition to the model's end token."""
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    """Strings that end a response."""
    with_mask: bool = False
    """Asks for the tokens that top-k and top-p kept. The log-probs are then normalized over those."""
    with_routes: bool = False
    num_fed: int = 0
    """How much of the prompt earlier requests have fed. Its routes are not sent again."""
    images: Images | None = None
    """Where to find the images that the prompts may have."""


@dataclass(frozen=True)
class ServedWeights:
    """What a server reports about the tensors that it holds."""

    names: set[str]
    sharding: Sharding
    checksums: Checksums
    """The checksums of a few tensors on each rank. Empty if the server is known to rearrange its tensors."""

    def differs_from(self, expected: Mapping[Sharding, Checksums]) -> str | None:
        for rank, held in enumerate(self.checksums):
            for name, checksum in expected[self.sharding][rank].items():
                if held[name] != checksum:
                    return f"has other values in {name}"
        return None


class ServerError(RunError):
    """The server is at fault and not the request, so another server may answer it."""


class TooLong(RunError):
    """The request doesn't fit the server's context or cache."""


class RequestFailed(ServerError):
    """The connection broke, or the server answered with an error. That can happen to a healthy server."""


class ServerUnavailable(RequestFailed):
    """The server answered with status 503."""


class ServerClient:
    def __init__(self, server: ServerInfo, timeout_seconds: float, hang_seconds: float) -> None:
        """Generating may take `timeout_seconds`, and any other request `hang_seconds`."""
        self.server = server
        self._info: dict[str, Any] = {}
        self._reading, self._has_adapter = asyncio.Lock(), False
        self._timeout_seconds, self._hang_seconds = timeout_seconds, hang_seconds
        # aiohttp ignores HTTP_PROXY unless told otherwise. SGLang closes idle connections after 5 seconds.
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @property
    def size(self) -> int:
        return self._info.get("tp_size", 1)

    @property
    def max_length(self) -> int | None:
        """The most tokens in a prompt and its response. A small KV cache makes it less than the model's context."""
        return self._info.get("max_req_len")

    async def describe(self) -> None:
        self._info = orjson.loads(await self._send("server_info", None, self._hang_seconds))

    async def generate(
        self, prompts: Sequence[Tokens], seeds: Sequence[int], sampling: Sampling, limits: Sequence[int] = ()
    ) -> list[Reply]:
        """Sends all prompts in one request, so that equal ones reach the server together and are computed once.

        `limits` gives each prompt a `max_tokens` of its own.
        """
        limits = limits or [sampling.max_tokens] * len(prompts)
        if self.max_length and (longest := max(map(add, map(len, prompts), limits))) > self.max_length:
            raise TooLong(
                f"The server at {self.server.url} has room for {self.max_length} tokens a request, but a prompt and "
                f"its response may come to {longest}. Give it more context or memory, or lower data.max_tokens."
            )
        shared: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        shared |= {"top_k": sampling.top_k or -1}
        shared |= {"stop_token_ids": sampling.stop_tokens} if sampling.stop_tokens else {}
        shared |= {"stop": sampling.stop} if sampling.stop else {}
        shared |= {"ignore_eos": True} if sampling.ignore_eos else {}
        # A deterministic SGLang gives one seed to all that have none, and a group's samples would be equal.
        seeded = sampling.seeded or self._info.get("enable_deterministic_inference")
        params = [
            shared | {"max_new_tokens": limit} | ({"sampling_seed": seed} if seeded else {})
            for limit, seed in zip(limits, seeds, strict=True)
        ]
        body: dict[str, Any] = self._prompt_fields(prompts, sampling.images) | {"sampling_params": params}
        body |= {"lora_path": ADAPTER} if self._has_adapter else {}
        body |= {} if sampling.shares_prefixes or "version" in self._info else {"cache_salt": "alone"}
        body |= WITH_SAMPLING_MASK if sampling.with_mask else {}
        if sampling.with_routes:
            body |= {"return_routed_experts": True, "routed_experts_start_len": sampling.num_fed}

        def read(at: int, meta: dict[str, Any]) -> Reply:
            if "image_data" in body and meta.get("prompt_tokens") not in (None, 0, len(prompts[at])):
                sizes = f"{meta['prompt_tokens']} tokens, and the trainer {len(prompts[at])}"
                raise self.failure(f"processes images otherwise than the trainer: it gives a prompt {sizes}", RunError)
            return sampled_reply(meta, len(prompts[at]) - sampling.num_fed)

        return await self._generate(body, read)

    async def score(
        self, sequences: Sequence[Tokens], starts: Sequence[int], images: Images | None = None
    ) -> list[Reply]:
        """Returns each sequence from its start on, with the log-probs of its tokens at a temperature of 1."""
        if (limit := self.max_length or self._info.get("context_length")) and max(map(len, sequences)) >= limit:
            raise TooLong(f"a sequence has {max(map(len, sequences))} tokens, and the server's limit is {limit}.")
        body = self._prompt_fields(sequences, images) | {"logprob_start_len": [start - 1 for start in starts]}
        replies = await self._generate(body | {"sampling_params": {"max_new_tokens": 0}}, lambda _, m: scored_reply(m))
        if any(len(r.tokens) != len(each) - start for r, each, start in zip(replies, sequences, starts, strict=True)):
            raise self.failure("broke off a request to score")
        return replies

    async def check_generation(self) -> None:
        """Asks for one token, which tells a broken server from a request that no server can answer."""
        await self.generate([np.zeros(1, np.int32)], [0], Sampling(max_tokens=1, temperature=0))

    async def check_health(self) -> None:
        await self._send_nudging("health", None, nudge="health")

    async def ping(self) -> None:
        await self._send("model_info", None, self._hang_seconds)

    async def weight_version(self) -> str | None:
        return orjson.loads(await self._send("model_info", None, self._hang_seconds)).get("weight_version")

    async def leave_group(self) -> None:
        """Ends any update, and leaves any broadcast group, that a dead trainer or a broken sync left open."""
        await self._post("end_weight_update", may_refuse=True)
        if (self._info.get("dp_size") or 1) == 1:  # A data-parallel SGLang has no group, and answers 500.
            await self._post("destroy_weights_update_group", may_refuse=True, group_name=GROUP_NAME)

    async def join_group(self, group: UpdateGroup, first_rank: int) -> None:
        """Joins a trainer's broadcast group."""
        await self.leave_group()
        body = {"master_address": group.address, "master_port": group.port, "world_size": group.size}
        body |= {"rank_offset": first_rank, "group_name": GROUP_NAME, "backend": group.backend}
        await self._send("init_weights_update_group", body, self._hang_seconds + 2 * JOIN_SECONDS)

    async def sleep(self) -> None:
        """Releases the GPU memory. It pauses first, so that no request or health check touches freed memory."""
        await self._pause()
        await self._post("end_weight_update", may_refuse=True)
        await self._when_idle("release_memory_occupation")

    async def begin_update(self, may_be_asleep: bool) -> None:
        await self._pause()
        if may_be_asleep:
            await self._post("resume_memory_occupation")
        await self._unload_adapter()
        await self._post("begin_weight_update", **TARGET_ONLY)

    async def receive_broadcast(self, buckets: Sequence[Bucket], dtype: str) -> None:
        """Announces each bucket to the server, while the trainer broadcasts it."""
        for bucket in buckets:
            tensors: dict[str, Any] = {"names": list(bucket), "shapes": list(bucket.values())}
            tensors["dtypes"] = [tensor_dtype(name, dtype) for name in bucket]
            options = {"group_name": GROUP_NAME, "load_format": "flattened_bucket", "flush_cache": False}
            await self._send("update_weights_from_distributed", tensors | options | TARGET_ONLY, self._hang_seconds)

    async def take_handles(self, handles: Sequence[str]) -> None:
        """Has the server copy one bucket, from one memory handle for each of its ranks."""
        body = {"serialized_named_tensors": handles, "load_format": "flattened_bucket", "flush_cache": False}
        await self._send("update_weights_from_tensor", body | TARGET_ONLY, self._hang_seconds)

    async def take_delta(self, tensors: str) -> None:
        """Has the server change one bucket's weights. They travel in the request, with a copy for each of its ranks."""
        body = {"serialized_named_tensors": [tensors] * self.size, "load_format": DELTA_LOADER, "flush_cache": False}
        await self._send("update_weights_from_tensor", body | TARGET_ONLY, self._timeout_seconds)

    async def load_folder(self, folder: Path) -> None:
        body = {"model_path": str(folder), "load_format": "auto", "flush_cache": False}
        await self._send("update_weights_from_disk", body, self._timeout_seconds)

    async def load_adapter(self, config: Mapping[str, Any], tensors: str, version: str) -> None:
        """Replaces the LoRA adapter, which every later request names. SGLang gives an adapter no version by itself."""
        await self._pause()
        await self._unload_adapter()
        body = {"lora_name": ADAPTER, "config_dict": config, "serialized_named_tensors": [tensors] * self.size}
        await self._send("load_lora_adapter_from_tensors", body, self._hang_seconds)
        self._has_adapter = True
        await self._resume(version)

    async def end_update(self, version: str) -> None:
        await self._post("end_weight_update")
        await self._resume(version)

    async def set_version(self, version: str) -> None:
        await self._post("update_weight_version", new_version=version)

    async def checksums(self, **body: object) -> list[dict[str, Any]]:
        """Returns each rank's answer to `/weights_checker`."""
        return orjson.loads(await self._send("weights_checker", body, self._timeout_seconds))["ranks"]

    async def inspect_weights(self, model: Architecture) -> ServedWeights:
        ranks, checked = await self.checksums(action="checksum"), spot_checked(model)
        names = {name for rank in ranks for name in rank["checksums"]}
        sharding = Sharding(self.size, CPU_MLP_MULTIPLE if self._is_sglang_on_cpu else 1)
        if len(ranks) != self.size or not names.issuperset(checked) or self._rearranges(model):
            return ServedWeights(names, sharding, [])
        raw = await self.checksums(action="raw_checksum", names=checked)
        return ServedWeights(names, sharding, [rank["checksums"] for rank in raw])

    async def close(self) -> None:
        await self._http.close()

    def failure(self, what: str, kind: type[RunError] = ServerError, log_lines: int = 10) -> RunError:
        log = f"\nThe end of {self.server.log}:\n{tail(self.server.log, log_lines)}" if self.server.log else ""
        return kind(f"The server at {self.server.url} {what}.{log}")

    @property
    def _is_sglang_on_cpu(self) -> bool:
        """The embedded engine gives no `version`."""
        return self._info.get("device") == "cpu" and "version" in self._info

    def _prompt_fields(self, prompts: Sequence[Tokens], images: Images | None) -> dict[str, Any]:
        return prompt_fields(
            prompts, images, sees_our_files=self.server.pid is not None and not storage.needs_commits()
        )

    def _rearranges(self, model: Architecture) -> bool:
        if "version" in (info := self._info) and not model.has_known_names:
            return True
        for_cpu = self._is_sglang_on_cpu and (model.num_kv_heads % self.size or info.get("dtype") != "float32")
        shares_attention = (info.get("attn_dp_size") or 1) > 1
        return bool(for_cpu or shares_attention or info.get("quantization"))

    async def _generate(self, body: dict[str, Any], read: Callable[[int, dict[str, Any]], Reply]) -> list[Reply]:
        content = await self._send("generate", body | {"return_logprob": True}, self._timeout_seconds)
        gc.disable()  # Each token is briefly a list, and collecting garbage would take ten times as long as parsing.
        try:
            replies = [read(at, each["meta_info"]) for at, each in enumerate(orjson.loads(content))]
        finally:
            gc.enable()
        if not all(np.isfinite(reply.logprobs).all() for reply in replies):
            raise self.failure("gave log-probs that are not numbers, so its weights are broken")
        return replies

    async def _unload_adapter(self) -> None:
        self._has_adapter = False
        if self._info.get("enable_lora"):
            await self._post("unload_lora_adapter", may_refuse=True, lora_name=ADAPTER)

    async def _resume(self, version: str) -> None:
        """The version is set last, so that half-updated weights never carry it."""
        await self._when_idle("flush_cache")
        await self.set_version(version)
        await self._post("continue_generation")

    async def _pause(self) -> None:
        await self._send_nudging("pause_generation", {}, nudge="server_info")

    async def _send_nudging(self, endpoint: str, body: object, nudge: str) -> None:
        """SGLang can lose a health check that arrives as its last batch ends, and a pause then waits for that check.

        Any reply of its scheduler frees both, so a request that lingers is followed by one that brings such a reply.
        """
        request = asyncio.create_task(self._send(endpoint, body, self._hang_seconds))
        try:
            await asyncio.wait([request], timeout=NUDGE_SECONDS)
            if not request.done():
                with suppress(RunError):
                    await self._send(nudge, None, NUDGE_SECONDS)
            await request
        finally:
            request.cancel()

    async def _when_idle(self, endpoint: str) -> None:
        """Posts until the server accepts, since requests that the pause aborted may take a moment to leave."""
        deadline = time.monotonic() + self._hang_seconds
        while True:
            try:
                return await self._post(endpoint)
            except RunError as error:
                if isinstance(error, ServerError) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.1)

    async def _post(self, endpoint: str, *, may_refuse: bool = False, **body: Any) -> None:
        await self._send(endpoint, body, self._hang_seconds, may_refuse=may_refuse)

    async def _send(self, endpoint: str, body: object, seconds: float, *, may_refuse: bool = False) -> bytes:
        if self._http.closed:
            raise self.failure("was removed from the fleet")
        data = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        url, timeout = f"{self.server.url}/{endpoint}", aiohttp.ClientTimeout(total=seconds)
        # Replies are read one at a time, so that the others wait in the network and not in our memory.
        turn = self._reading if endpoint == "generate" else nullcontext()
        try:
            async with self._http.request("POST" if data else "GET", url, data=data, timeout=timeout) as response, turn:
                content = await response.read()
        except TimeoutError:
            raise self.failure(f"gave no answer to /{endpoint} in {seconds:g} seconds") from None
        except aiohttp.ClientError as error:
            raise self.failure(f"was lost during /{endpoint}: {error}", RequestFailed) from None
        if response.status != 200 and not (may_refuse and response.status == 400):
            what = f"answered /{endpoint} with {response.status}: {content[:500].decode(errors='replace')}"
            raise self.failure(what, {400: RunError, 503: ServerUnavailable}.get(response.status, RequestFailed))
        return content
