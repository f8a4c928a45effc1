"""Agents that misbehave as their row's label says, after their first turn."""

import asyncio
import ctypes
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from tandem.agents.tools import journalled

DAEMON = "import os, time\nif os.fork(): os._exit(0)\nos.setsid(); print(os.getpid(), flush=True); time.sleep(600)"


def note(talk, text):
    with Path(talk.metadata["log"]).open("a") as file:
        file.write(f"{text}\n")


def misbehave(talk):
    match talk.label:
        case "blocks":
            time.sleep(600)
        case "exits":
            os._exit(3)
        case "segfaults":
            ctypes.string_at(0)
        case "eats":
            return [b"x" * (20 << 20) for _ in range(100)]
        case "holds the lock":
            re.match(r"(a+)+b", "a" * 99)
        case "raises":
            return 1 / 0
        case "quits":
            sys.exit(1)
        case "keeps an object":
            talk.metadata["seen"] = object()
        case "daemon":
            note(
                talk,
                subprocess.Popen([sys.executable, "-c", DAEMON], stdout=subprocess.PIPE).stdout.readline().decode(),
            )
        case "exits once" if not Path(talk.metadata["log"]).exists():
            note(talk, "exited")
            os._exit(3)
    return None


async def moody(talk):
    if talk.label == "silent":
        return 1
    await talk.generate()
    await asyncio.sleep(0.2)  # All have begun by now.
    misbehave(talk)
    match talk.label:
        case "hangs":
            await asyncio.Event().wait()
        case "hangs in a thread":
            await asyncio.to_thread(time.sleep, 600)
        case "blocks in a callback":
            asyncio.get_running_loop().call_soon(time.sleep, 600)
        case "is cancelled":
            (own := asyncio.create_task(asyncio.sleep(9))).cancel()
            await own
        case "goes on in a group":
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(go_on(talk))
    await asyncio.to_thread(time.sleep, 0.3)
    talk.add("user", "More.")
    await talk.generate()
    return {"reward": 1, "process": os.getpid()}


async def go_on(talk):
    while True:
        talk.add("user", "Go on.")
        await talk.generate()


def plain(talk):
    talk.generate()
    misbehave(talk)
    time.sleep(0.3)
    talk.add("user", "More.")
    talk.generate()
    return {"reward": 1, "process": os.getpid()}


@journalled
def roll(talk, turn):
    note(talk, f"roll {turn}")
    return os.urandom(4).hex()


@journalled
async def roll_later(talk):
    note(talk, "roll later")
    return (os.urandom(4).hex(),)


async def rolls(talk):
    """Its tools' results differ each time, so its turns can be replayed only if those are journalled too."""
    for turn in range(3):
        await talk.generate()
        note(talk, "plain")
        talk.add("tool", [await asyncio.to_thread(roll, talk, turn), await roll_later(talk)])
        if turn == 1 and talk.label == "exits once" and "exited" not in Path(talk.metadata["log"]).read_text():
            note(talk, "exited")
            os._exit(3)
    await talk.generate()
    return 1
