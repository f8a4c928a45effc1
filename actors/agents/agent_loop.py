"""Runs agents, and knows from another thread which of them is where: on the shared event loop, or in a thread."""

import asyncio
import contextvars
import inspect
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from types import FrameType
from typing import Any, Generic, TypeVar

from tandem.agents.talk import Talk
from tandem.agents.tools import ToolJournal, current_journal
from tandem.plugins import users_frames

Owner = TypeVar("Owner", bound=ToolJournal)
AgentOutcome = tuple[object, BaseException | None]
"""What an agent returned, or what it raised."""


class AgentLoop(Generic[Owner]):
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._loop.set_task_factory(self._create_task)
        # With the usual few threads, some tools that hang would leave none for `asyncio.to_thread`.
        self._loop.set_default_executor(ThreadPoolExecutor(sys.maxsize))
        self._owners = weakref.WeakKeyDictionary[asyncio.Task[Any], Any]()
        self._running: dict[Owner, asyncio.Task[None] | threading.Thread | None] = {}
        self.is_blocked = False
        """Whether the loop has yet to answer the last ping."""

    def run_forever(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # An agent's task that raises one would end the loop.
                self._loop.run_forever()

    def start(self, owner: Owner, agent: Callable[[Talk], Any], talk: Talk, outcome: Future[AgentOutcome]) -> None:
        def finish(value: object, error: BaseException | None) -> None:
            self._running.pop(owner, None)
            with suppress(InvalidStateError):  # It was given up.
                outcome.set_result((value, error))

        async def run_async() -> None:
            try:
                finish(await agent(talk), None)
            except BaseException as error:
                finish(None, error)

        def run_plain() -> None:
            try:
                if inspect.iscoroutine(value := agent(talk)):
                    value.close()
                    raise TypeError("The agent returned a coroutine. Define it with `async def`, and await that.")
                finish(value, None)
            except BaseException as error:
                finish(None, error)

        def create_task() -> None:
            self._running[owner] = self._loop.create_task(run_async())

        (context := contextvars.copy_context()).run(current_journal.set, owner)
        if inspect.iscoroutinefunction(agent):
            self._running[owner] = None
            self._loop.call_soon_threadsafe(create_task, context=context)
        else:
            thread = self._running[owner] = threading.Thread(target=context.run, args=[run_plain], daemon=True)
            thread.start()

    def cancel(self, owner: Owner) -> None:
        def cancel() -> None:
            if isinstance(task := self._running.get(owner), asyncio.Task):
                self._loop.call_soon(task.cancel)  # It must have begun, or it would never report its end.

        if owner in self._running:
            self._loop.call_soon_threadsafe(cancel)

    def ping(self) -> None:
        if not self.is_blocked:
            self.is_blocked = True
            self._loop.call_soon_threadsafe(setattr, self, "is_blocked", False)

    def holder(self) -> Owner | None:
        """Returns the episode whose task the loop is running."""
        task = asyncio.current_task(self._loop)
        return self._owners.get(task) if task else None

    def is_async(self, owner: Owner) -> bool:
        return not isinstance(self._running.get(owner), threading.Thread)

    def stack_of(self, owner: Owner | None) -> str:
        """Formats where an episode is, or with None where the loop is."""
        runner = self._running.get(owner) if owner else None
        if isinstance(runner, asyncio.Task) and owner is not self.holder():
            frames: list[FrameType] = []
            awaited: object = runner.get_coro()
            while frame := getattr(awaited, "cr_frame", None):
                frames.append(frame)
                awaited = getattr(awaited, "cr_await", None)
            return users_frames(traceback.StackSummary.extract((each, each.f_lineno) for each in frames))
        thread = runner if isinstance(runner, threading.Thread) else threading.main_thread()
        frame = sys._current_frames().get(thread.ident or 0)
        return users_frames(traceback.extract_stack(frame)) if frame else ""

    def _create_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        task = asyncio.Task(work, loop=loop, **options)
        self._owners[task] = current_journal.get()
        return task
