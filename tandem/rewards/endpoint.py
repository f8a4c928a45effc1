"""Gets a reward from an HTTP server, and tells a failure that may pass from one that won't."""

import asyncio
import json
import os
import re
import sys
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote

from tandem.config.hidden import revealed
from tandem.sample import Sample
from tandem.system.environment import REWARD_KEY

SENT_FIELDS = ("prompt", "response", "label", "metadata", "messages", "finish_reason")
TRIES = 5
BUSY = (429, 503)
"""With these statuses, a server says that the request is fine and should come again."""


class Unanswered(ConnectionError):
    """The server may answer later. If it said that it is busy, `retry_after` is the seconds that it asked for, or 0."""

    def __init__(self, message: str, retry_after: float | None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


async def ask(url: str, sample: Sample) -> Any:
    return await post(url, "", {name: getattr(sample, name) for name in SENT_FIELDS}, os.environ.get(REWARD_KEY))


async def post(url: str, path: str, body: object, key: str | None) -> Any:
    """Posts JSON to a URL whose end may be hidden. A busy or unreachable server is tried again."""
    import aiohttp

    headers = {"Authorization": f"Bearer {key}"} if key else {}
    address = revealed(url, os.environ)
    rest = address.removeprefix(url.partition("<hidden")[0])
    private = {*re.split("[/?&=]", f"{rest}/{unquote(rest)}"), key or ""}
    if path:
        base, mark, query = address.partition("?")
        address = f"{base.rstrip('/')}/{path}{mark}{query}"
    async with aiohttp.ClientSession(headers=headers, trust_env=True, timeout=aiohttp.ClientTimeout()) as http:
        for attempt in range(TRIES):
            retry_after = None
            try:
                async with http.post(address, json=body, allow_redirects=False) as reply:
                    text = await reply.text(errors="replace")
                if reply.status == 200:
                    return json.loads(text)
                problem, transient = f"answered {reply.status}: {text}", reply.status == 429 or reply.status >= 500
                retry_after = seconds_in(reply.headers.get("Retry-After", "0")) if reply.status in BUSY else None
            except aiohttp.ClientError as error:
                problem, transient = f"can't be reached: {error}", True
            except ValueError:
                problem, transient = f"answered with something other than JSON: {text}", False
            for part in sorted((each for each in private if len(each) > 3), key=len)[::-1]:  # Replies echo keys.
                problem = problem.replace(part, "...")
            if not transient or retry_after or attempt == TRIES - 1:
                break
            print(f"{url} {problem[:350]}. Trying again.", file=sys.stderr)
            await asyncio.sleep(0.1 * 3**attempt)
    message = f"{url} {problem[:350]}"
    raise Unanswered(message, retry_after) if transient else ConnectionError(message)


def seconds_in(retry_after: str) -> float:
    """Reads the header Retry-After, which is a number of seconds or a date."""
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0.0
