"""The types of the settings' values, and the marks that say what changing a setting does to a run."""

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from tandem.config.data_source import Source
from tandem.system.hardware import HARDWARE
from tandem.system.paths import absolute

LEARNING = "learning"
"""Marks a key that changes what is learned. A run resumes with another value of it only under `--resume`."""
SERVING = "serving"
"""Marks a key whose change restarts the servers."""


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


def _function(name: str) -> str:
    file, colon, function = name.rpartition(":")
    return f"{absolute(file)}:{function}" if colon and file.endswith(".py") else name


def _template(name: str) -> str:
    """Makes a local path absolute. Anything else is a model's name."""
    is_path = name.startswith((".", "~")) or name.endswith((".jinja", ".j2")) or Path(name).exists()
    return str(absolute(name)) if is_path else name


def words_of(value: Any) -> Any:
    """Parses a command given as a JSON list, or splits it as a shell would."""
    if isinstance(value, str):
        return json.loads(value) if value.startswith("[") else shlex.split(value)
    return value


def from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _hardware(kind: str) -> str:
    if kind.upper() not in HARDWARE:
        raise ValueError(f"should be one of {', '.join(HARDWARE)}")
    return kind.upper()


def listed(value: Any) -> Any:
    """Parses a list given as `1,2`, as JSON, or as a single value."""
    if isinstance(value, str):
        return json.loads(value) if value.startswith("[") else value.replace(",", " ").split()
    return [value] if type(value) is int else value


def _one_or_more(value: Any) -> Any:
    """Parses a JSON list of strings. Any other text, such as `[DONE]`, is one string."""
    with suppress(ValueError, TypeError):
        return TypeAdapter(list[str]).validate_json(value)
    return [value] if isinstance(value, str) else value


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("should look like http://HOST:PORT")
    return text.rstrip("/")


def _each_once(urls: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(urls)) < len(urls):
        raise ValueError("names a server twice")
    return urls


def _interpreter(path: str) -> str:
    """Makes the path absolute without following links, since a venv's interpreter is a link."""
    return os.path.abspath(os.path.expanduser(path)) if os.sep in path else path  # noqa: PTH100, PTH111


def _step_folder(pattern: str) -> str:
    try:
        pattern.format(0, step=1, rollout_id=0)
    except (LookupError, ValueError, AttributeError):
        raise ValueError("can hold {step}, and no other braces") from None
    return str(absolute(pattern))


StepFolder = Annotated[str, AfterValidator(_step_folder)]
Folder = Annotated[Path, AfterValidator(absolute)]
DataSource = Annotated[str, AfterValidator(lambda text: str(Source.parse(text)))]
Function = Annotated[str, AfterValidator(_function)]
Template = Annotated[str, AfterValidator(_template)]
Command = Annotated[tuple[str, ...], BeforeValidator(words_of)]
HardwareName = Annotated[str, AfterValidator(_hardware)]
Interpreter = Annotated[str, AfterValidator(_interpreter)]
Numbers = Annotated[tuple[Annotated[int, Field(ge=1)], ...], BeforeValidator(listed)]
Strings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_one_or_more)]
Url = Annotated[str, AfterValidator(_url)]
Urls = Annotated[tuple[Url, ...], BeforeValidator(listed), AfterValidator(_each_once)]
