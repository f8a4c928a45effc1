"""Loads a launcher's settings. Later wins: `site.yaml`, environment variables, flags such as `--slurm.partition`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from driver.launchers.base import launcher_module
from driver.settings.launchers import LAUNCHERS
from driver.settings.load import describe_problem
from tandem.config.documents import read_document
from tandem.config.kinds import Folder, Section, from_json, words_of
from tandem.system import paths
from tandem.system.environment import URL_WITH_LOGIN, check_variables, is_secret
from tandem.system.errors import InputError, did_you_mean
from tandem.system.hidden_values import MAY_BE_SECRET, is_harmless


def matching(pattern: str, form: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should {form}")
        return text

    return AfterValidator(check)


Word = Annotated[str, matching(r"[\w.,:+/@=\[\]|&*()-]+", "be one word, without spaces, quotes or $")]
Pip = Annotated[str, matching(r"[^-\s].*", "name a package, and no option")]
Apt = Annotated[str, matching(r"[a-z0-9][\w.+:=~-]*", "name a package")]
RemotePath = Annotated[str, matching(r"(/[\w.+-]+)+", "be an absolute path of plain names")]
Words = BeforeValidator(words_of)


class SiteSettings(Section):
    """The settings that every launcher has. Each launcher's subclass adds its own."""

    VARIABLES: ClassVar[dict[str, str]] = {}
    """The environment variable that sets a key, for the keys that have one."""

    name: str | None = None
    """The middle of the job's name, as in `n4-GROUP-NAME-TAG`. Defaults to the name of the run's folder."""
    group: str = "tandem"
    """The part of the job's name that comes before `name`."""
    code: str | None = None
    """A git URL or `hf://OWNER/NAME`, with an optional `@REVISION`, to use in place of the current folder."""
    folders: Annotated[tuple[Folder, ...], Words] = ()
    """Local files and folders to stage whole, beside the code."""
    pip: Annotated[tuple[Pip, ...], Words] = ()
    """Python packages to install for the job."""
    apt: Annotated[tuple[Apt, ...], Words] = ()
    """Debian packages to install for the job. They need a container in which the job is root."""
    env: Annotated[dict[str, str], BeforeValidator(lambda value: check_variables(from_json(value)))] = {}
    """Variables for every process on every node, such as the site's `NCCL_*`. The run's `env` wins."""
    port: int | None = Field(None, ge=1024, le=65535)
    """The first node's port for the rendezvous. Defaults to one that is derived from the job's name."""
    join_minutes: float = Field(15, gt=0)
    """The longest wait for all nodes to start and join."""


def settings_class(service: str) -> type[SiteSettings]:
    return launcher_module(service, "settings").SETTINGS


def split_site_flags(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the values of flags such as `--slurm.partition`, and all other arguments."""
    flags, others, words = {}, [], list(arguments)
    while words:
        flag, equals, value = (word := words.pop(0)).removeprefix("--").partition("=")
        if word.startswith("--") and flag.partition(".")[0] in LAUNCHERS and "." in flag:
            flags[flag] = value if equals else words.pop(0) if words and not words[0].startswith("--") else "true"
        else:
            others.append(word)
    return flags, others


def load_site(service: str, file: Path | None, flags: Mapping[str, str]) -> SiteSettings:
    if service not in LAUNCHERS:
        raise InputError(f"--on takes {', '.join(LAUNCHERS)}, not {service!r}.{did_you_mean(service, LAUNCHERS)}")
    values = _from_file(service, file)
    values |= {key: os.environ[name] for key, name in settings_class(service).VARIABLES.items() if os.environ.get(name)}
    for flag, value in flags.items():
        section, _, key = flag.partition(".")
        if section != service:
            raise InputError(f"--{flag} is for --on {section}, and this is --on {service}.")
        if key.startswith("env."):
            values["env"] = dict(values.get("env") or {}) | {key.removeprefix("env."): value}
        else:
            values[key.replace("-", "_")] = None if value == "null" else value
    return _validate(service, {key: value for key, value in values.items() if value is not None})


def _from_file(service: str, file: Path | None) -> dict[str, Any]:
    usual = [Path("site.yaml"), paths.home() / "site.yaml"]
    if not (chosen := file or os.environ.get("TANDEM_SITE") or next(filter(Path.is_file, usual), None)):
        return {}
    document = read_document(path := paths.absolute(chosen), "`slurm:`")
    for name, section in document.items():
        if name not in LAUNCHERS or not isinstance(section, dict | None):
            raise InputError(f"{path}: `{name}` should be a section named {', '.join(LAUNCHERS)}, with indented keys.")
    return dict(document.get(service) or {})


def _validate(service: str, values: dict[str, Any]) -> SiteSettings:
    known = settings_class(service).model_fields
    for key in values.keys() - known.keys():
        hint = did_you_mean(f"{service}.{key}", (f"{service}.{name}" for name in known))
        raise InputError(f"Unknown setting {service}.{key}.{hint or ' See `tandem settings`.'}")
    for key in values.keys() - {"env"}:
        if URL_WITH_LOGIN.search(json.dumps(values[key], default=str).replace("ssh://git@", "")):
            raise InputError(f"{service}.{key} can't hold a login, which anyone could read in the job.")
    try:
        site = settings_class(service).model_validate(values)
    except pydantic.ValidationError as error:
        raise InputError("\n".join(_describe(service, problem) for problem in error.errors())) from None
    for name, value in site.env.items():
        if is_secret(name, value) or (MAY_BE_SECRET.search(name) and not is_harmless(name, value)):
            raise InputError(f"{service}.env can't hold the secret {name}. Set it in your shell or in .env.")
    return site


def _describe(service: str, problem: Any) -> str:
    key = problem["loc"][0]
    if key == "env":  # The value is not shown, since it may hold a secret.
        return f"{service}.env should hold `NAME: value` lines."
    name = settings_class(service).VARIABLES.get(key, "")
    return describe_problem({**problem, "loc": (service, key)}) + (f" {name} sets it." if name in os.environ else "")
