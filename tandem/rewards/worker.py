"""A process that scores samples: pickled samples on standard input, a JSON line for each on standard output."""

import asyncio
import hashlib
import inspect
import json
import math
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.rewards.loading import load_reward
from tandem.sample import Sample


def score(function: Callable[[Sample], Any], sample: Sample, loop: asyncio.AbstractEventLoop) -> dict[str, Any]:
    try:
        value = function(sample)
        if inspect.isawaitable(value):
            value = loop.run_until_complete(value)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "/asyncio/" not in frame.filename]
        return {"error": "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])[-8000:]}
    try:
        if math.isfinite(value):
            return {"reward": float(value)}
    except (TypeError, ValueError, OverflowError):
        pass
    return {"error": f"It returned {repr(value)[:200]}, which is not a finite number."}


def main(name: str, search_path: str) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    # The user's code may print or read. Neither may touch the two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for pipe in (requests, replies):
        os.register_at_fork(after_in_child=pipe.close)

    def reply(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        function, file = load_reward(name, Path(search_path))
    except InputError as error:
        reply({"error": str(error)[:8000]})
        return
    code = hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file and file.is_file() else None
    reply({"identity": f"{name.rpartition(':')[2]} in code {code}" if code else name})
    loop = asyncio.new_event_loop()
    while requests.peek(1):
        reply(score(function, pickle.load(requests), loop))


if __name__ == "__main__":
    main(*sys.argv[1:])
