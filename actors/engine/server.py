"""The embedded engine's HTTP endpoints. The event loop only handles I/O, and one thread owns model and scheduler."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import orjson
import pydantic
from aiohttp import web

from actors.engine import protocol
from actors.engine.adapters import Adapters
from actors.engine.decoder import Decoder
from actors.engine.protocol import Refusal
from actors.engine.scheduler import MAX_RUNNING, Generation, Scheduler
from actors.engine.updates import Updates
from actors.engine.wire import Wire
from tandem.chat.tokenizer import Tokenizer
from tandem.config.sglang import DELTA_LOADER

Body = TypeVar("Body", bound=pydantic.BaseModel)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

MAX_REQUEST_BYTES = 2 << 30


class EngineServer:
    def __init__(self, load: Callable[[], Decoder], key: str) -> None:
        # The same thread loads the model. A second one would keep OpenMP threads of its own, and with more of those
        # than cores, they all sleep between two operators. Each thread also has its own idea of the current GPU.
        self._thread, self._key = ThreadPoolExecutor(1), key
        decoder = self._decoder = self._thread.submit(load).result()
        self._scheduler, self._adapters = Scheduler(decoder), Adapters(decoder)
        self._updates = Updates(decoder, before_change=self._adapters.drop)
        self._wire = Wire(Tokenizer(decoder.folder), decoder.architecture, decoder.images)
        self._work = asyncio.Event()
        self._paused = False
        self._rids: set[str] = set()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_REQUEST_BYTES)
        handler: Handler
        for handler in (self.health, self.model_info, self.server_info, self.flush_cache):
            app.router.add_get(f"/{handler.__name__}", handler)
        for handler in (
            *(self.generate, self.abort_request, self.pause_generation, self.continue_generation, self.flush_cache),
            *(self.weights_checker, self.release_memory_occupation, self.resume_memory_occupation),
            self.update_weight_version,
        ):
            app.router.add_post(f"/{handler.__name__}", handler)
        updates: dict[str, tuple[Callable[[Any], None], type[pydantic.BaseModel]]] = {
            "init_weights_update_group": (self._updates.join_group, protocol.InitGroup),
            "destroy_weights_update_group": (self._updates.leave_group, protocol.WeightGroup),
            "begin_weight_update": (lambda _: self._updates.begin(), protocol.WeightGroup),
            "end_weight_update": (lambda _: self._updates.end(), protocol.WeightGroup),
            "update_weights_from_distributed": (self._updates.from_broadcast, protocol.FromDistributed),
            "update_weights_from_disk": (self._updates.from_disk, protocol.FromDisk),
            "update_weights_from_tensor": (self._updates.from_tensor, protocol.FromTensor),
            "load_lora_adapter_from_tensors": (partial(self._when_idle, self._adapters.load), protocol.LoadAdapter),
            "unload_lora_adapter": (partial(self._when_idle, self._adapters.unload), protocol.UnloadAdapter),
        }
        for name, (action, body_type) in updates.items():
            app.router.add_post(f"/{name}", partial(self._update, action, body_type))
        return app

    async def run(self) -> None:
        """Steps the scheduler whenever there is work. An error in a step ends the server."""
        while True:
            await self._work.wait()
            self._work.clear()
            while self._scheduler.busy and not self._paused:
                await self._in_thread(self._scheduler.step)

    async def health(self, _: web.Request) -> web.Response:
        await self._in_thread(lambda: None)  # A model thread that is stuck must not pass for healthy.
        return web.Response(status=503 if self._paused else 200)

    async def model_info(self, _: web.Request) -> web.Response:
        folder, model = str(self._decoder.folder), self._decoder.architecture
        return _json(
            {"model_path": folder, "tokenizer_path": folder, "is_generation": True}
            | {"model_type": model.family, "architectures": [model.class_name]}
            | {"weight_version": self._scheduler.weight_version}
        )

    async def server_info(self, _: web.Request) -> web.Response:
        decoder = self._decoder
        return _json(
            {"model_path": str(decoder.folder), "context_length": decoder.architecture.context_length, "tp_size": 1}
            | {"device": decoder.compute.device.type, "dtype": str(decoder.compute.dtype).removeprefix("torch.")}
            | {"max_total_tokens": decoder.cache.max_tokens, "max_running_requests": MAX_RUNNING}
            | {"enable_lora": True, "lora_strict_loading": True, "custom_weight_loader": [DELTA_LOADER]}
        )

    async def generate(self, request: web.Request) -> web.Response:
        body = await _read(request, protocol.Generate)
        if not self._decoder.has_weights:
            raise Refusal("The weights' memory is released.")
        generations, as_list = (
            await self._in_thread(self._wire.read, body) if body.image_data else self._wire.read(body)
        )
        rid = body.rid or generations[0].id
        if rid in self._rids:
            raise Refusal(f"Duplicate request ID detected: {rid}")
        self._rids.add(rid)
        finished = asyncio.Semaphore(0)
        for generation in generations:
            generation.on_finish = partial(asyncio.get_running_loop().call_soon_threadsafe, finished.release)
        try:
            await self._in_thread(self._add, generations, body.lora_path)
            self._work.set()
            for _ in generations:
                await finished.acquire()
        except asyncio.CancelledError:  # The client has gone.
            self._thread.submit(self._scheduler.abort, set(generations).__contains__)
            raise
        finally:
            self._rids.remove(rid)
        version = self._scheduler.weight_version
        replies = [self._wire.write(each, version, with_logprobs=body.return_logprob) for each in generations]
        return _json(replies if as_list else replies[0])

    async def abort_request(self, request: web.Request) -> web.Response:
        body = await _read(request, protocol.Abort)
        if body.abort_all or body.rid:
            await self._in_thread(self._scheduler.abort, lambda each: body.abort_all or each.id.startswith(body.rid))
        return web.Response()

    async def pause_generation(self, request: web.Request) -> web.Response:
        body = await _read(request, protocol.Pause)
        self._paused = True
        scheduler = self._scheduler
        await self._in_thread({"abort": scheduler.abort, "retract": scheduler.retract}.get(body.mode, lambda: None))
        return _json({"message": "Generation paused successfully.", "status": "ok"})

    async def continue_generation(self, _: web.Request) -> web.Response:
        self._paused = False
        self._work.set()
        return _json({"message": "Generation continued successfully.", "status": "ok"})

    async def flush_cache(self, _: web.Request) -> web.Response:
        if self._scheduler.holds_cache:
            return web.Response(status=400, text="Flush cache failed.\n")
        await self._in_thread(self._scheduler.forget_prefixes)
        return web.Response(text="Cache flushed.\n")

    async def weights_checker(self, request: web.Request) -> web.Response:
        checksums = await self._in_thread(self._updates.checksums, await _read(request, protocol.WeightsChecker))
        return _json({"success": True, "message": "Success.", "ranks": [{"checksums": checksums}]})

    async def release_memory_occupation(self, request: web.Request) -> web.Response:
        tags = (await _read(request, protocol.MemoryOccupation)).tags

        def release() -> None:
            if self._scheduler.busy:
                raise Refusal("Memory was not released, because requests are running or queued.")
            self._adapters.drop()
            self._scheduler.forget_prefixes()
            self._decoder.release(weights=not tags or "weights" in tags)

        await self._in_thread(release)
        return _json(None)

    async def resume_memory_occupation(self, request: web.Request) -> web.Response:
        tags = (await _read(request, protocol.MemoryOccupation)).tags
        if not tags or "weights" in tags:
            await self._in_thread(self._decoder.resume)
        return _json(None)

    async def update_weight_version(self, request: web.Request) -> web.Response:
        body = await _read(request, protocol.NewVersion)
        if body.abort_all_requests:
            await self._in_thread(self._scheduler.abort)
        version = self._scheduler.weight_version = body.new_version
        return _json({"success": True, "message": f"Weight version updated to {version}", "new_version": version})

    async def _update(self, action: Callable[[Any], None], body_type: type[Body], request: web.Request) -> web.Response:
        body = await _read(request, body_type)

        def act() -> None:  # One call on the model's thread, so that no step runs between the two changes.
            self._scheduler.forget_prefixes()
            action(body)
            self._scheduler.weight_version = getattr(body, "weight_version", None) or self._scheduler.weight_version

        try:
            await self._in_thread(act)
        except Refusal as refusal:
            return _json({"success": False, "message": str(refusal)}, status=400)
        return _json({"success": True, "message": "Success"})

    def _add(self, generations: list[Generation], adapter: str | None) -> None:
        self._adapters.select(adapter)
        self._scheduler.add(generations)

    def _when_idle(self, action: Callable[[Any], None], body: Any) -> None:
        if self._scheduler.holds_cache:
            raise Refusal("The adapter can't change while requests are running.")
        action(body)

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path != "/health" and not hmac.compare_digest(offered, f"Bearer {self._key}".encode()):
            return _json({"error": "Unauthorized"}, status=401)
        try:
            return await handler(request)
        except Refusal as refusal:
            return _json({"error": {"message": str(refusal)}}, status=400)


async def _read(request: web.Request, body: type[Body]) -> Body:
    try:
        return body.model_validate_json(await request.read() or b"{}")
    except pydantic.ValidationError as error:
        # For a field that may be one value or a list, the longest path is the form that was meant.
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        names = [part for part in problem["loc"] if isinstance(part, str) and part.isidentifier() and part.islower()]
        raise Refusal(f"{'.'.join(names) or 'The body'}: {problem['msg']}.") from None


def _json(content: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(content), status=status, content_type="application/json")
