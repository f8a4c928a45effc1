"""Atomic writes: a file or folder is written as a draft, and renamed to its final name once it is complete."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tandem.system.errors import InputError


def draft_of(path: Path) -> Path:
    """Returns the draft's path for `path`. The leading dot hides it from globs and from pyarrow."""
    return path.with_name(f".{path.name}.partial")


def write_file(
    path: Path, content: str | bytes, mode: int = 0o666, *, drafts: Path | None = None, durable: bool = True
) -> None:
    with writing(path, mode, drafts=drafts, durable=durable) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def writing(path: Path, mode: int = 0o666, *, drafts: Path | None = None, durable: bool = True) -> Iterator[BinaryIO]:
    draft = draft_of((drafts or path.parent) / f"{path.name}.{uuid.uuid4().hex}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_vacant(path: Path, *, replace: bool, inputs: Sequence[Path]) -> None:
    """Refuses an output folder that holds anything but a model to be replaced, since publishing deletes it."""
    for each in inputs:
        if each.resolve().is_relative_to(path.resolve()):
            raise InputError(f"Writing to {path} would replace {each}, which is being read. Choose another folder.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        if not (path / "config.json").exists():
            raise InputError(f"{path} exists, and holds something other than a model. Choose another folder.")
        if not replace:
            raise InputError(f"{path} holds a model already. Choose another folder, or add --force to replace it.")


def begin_folder(path: Path) -> None:
    """Creates an empty draft folder, and deletes any that an interrupted writer left."""
    shutil.rmtree(draft_of(path), ignore_errors=True)
    draft_of(path).mkdir(parents=True)


def finish_folder(path: Path) -> None:
    """Renames the draft to `path`. An older folder of that name is deleted only afterwards."""
    older = path.with_name(f".{path.name}.replaced")
    if path.exists():
        shutil.rmtree(older, ignore_errors=True)
        path.rename(older)
    draft_of(path).rename(path)
    shutil.rmtree(older, ignore_errors=True)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yields a draft folder that becomes `path` if the block succeeds."""
    begin_folder(path)
    try:
        yield draft_of(path)
        finish_folder(path)
    finally:
        shutil.rmtree(draft_of(path), ignore_errors=True)
