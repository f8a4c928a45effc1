"""Keeps the values of a user's variables, hook arguments and URLs out of the settings, which are stored and shown.

A name doesn't reliably reveal a credential, so a value is hidden unless it is known to be harmless. The settings then
hold `<hidden DIGEST>`, which changes with the value, and the value itself travels with the run's secrets.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from tandem.config.slime_flags import DEFAULTS
from tandem.system.errors import InputError
from tandem.system.hidden_values import HIDDEN, MAY_BE_SECRET, is_harmless

URL_START = re.compile(r"https?://[^/?#]*(/(api|v\d|score|rewards?|grade|judge|verify|predict|evaluate)(?=[/?]|$))*/?")


def is_url(text: str) -> bool:
    """Whether this is a valid URL without a login. Its end may be hidden already."""
    with suppress(ValueError):
        parts = urlsplit(shown := HIDDEN.sub("", text))
        has_host = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        return bool(URL_START.match(shown) and has_host and re.fullmatch("[!-~]+", shown))
    return False


def placeholder_for(value: str) -> str:
    return f"<hidden {_digest(value)}>"


def secret_variable(digest: str) -> str:
    return f"TANDEM_SECRET_{digest.upper()}"


class Hider:
    def __init__(self, public: Collection[str] = ()) -> None:
        self._public = public
        self.secrets: dict[str, str] = {}
        """The values hidden so far, by the environment variables that will carry them."""

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        shown = dict(given)
        for name, value in given.items():
            if not (name in self._public or is_harmless(name, value) or HIDDEN.fullmatch(value)):
                shown[name], self.secrets[name] = placeholder_for(value), value
        return shown

    def hook_args(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each if self._is_public(name, each) else self._hide(each) for name, each in given.items()}

    def url(self, name: str) -> str:
        """Hides the end of a reward's URL. The host and common words of the path, such as `/v1/score`, stay visible."""
        start = URL_START.match(name)
        if not start or not (rest := name[start.end() :]) or HIDDEN.search(name):
            return name
        return start[0] + self._hide(rest)

    def _is_public(self, name: str, value: Any) -> bool:
        text = json.dumps(value)
        if name in self._public or (isinstance(value, str) and HIDDEN.fullmatch(value)):
            return True
        if name in DEFAULTS:  # One of slime's own flags.
            return "://" not in text
        if MAY_BE_SECRET.search(name):
            return isinstance(value, bool | None)
        return '"' not in text and not re.search(r"(?<![.\d])\d{7}", text)

    def _hide(self, value: Any) -> str:
        digest = _digest(text := json.dumps(value, sort_keys=True))
        self.secrets[secret_variable(digest)] = text
        return f"<hidden {digest}>"


def required_secrets(env: Mapping[str, str], others: Mapping[str, Any]) -> dict[str, str]:
    """Maps each variable that carries a hidden value to the setting that needs it."""
    found = {secret_variable(digest): key for key, value in others.items() for digest in HIDDEN.findall(str(value))}
    return found | {name: f"env.{name}" for name, value in env.items() if HIDDEN.fullmatch(value)}


def revealed(value: Any, env: Mapping[str, str]) -> Any:
    """Returns a hook argument or a URL with its hidden part restored from `env`."""
    if not isinstance(value, str) or not (found := HIDDEN.search(value)):
        return value
    if (name := secret_variable(found[1])) not in env:
        raise InputError(f"{value} is a hidden value, and {name}, which carries it, is not set in this process.")
    return value[: found.start()] + json.loads(env[name]) if found.start() else json.loads(env[name])


def _digest(text: str) -> str:
    """Hashes a secret. The hash is slow to compute, and too short to confirm one guess among billions."""
    return hashlib.scrypt(text.encode(errors="replace"), salt=b"tandem", n=1 << 12, r=8, p=1, dklen=4).hex()
