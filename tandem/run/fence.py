"""Allows one writer at a time in a folder, without file locks, which are unreliable on network storage.

A writer prepares its files in a hidden folder of its own, and renames them into place. A new writer removes the other
writers' folders, so their renames fail, even if they were frozen in the middle of a write.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tandem.system import publish
from tandem.system.errors import RunError


class FenceLost(RunError):
    """Another writer has taken over the folder, or the folder is gone."""


@dataclass(frozen=True)
class Fence:
    drafts: Path

    @classmethod
    def take(cls, folder: Path) -> "Fence":
        """Becomes the folder's only writer. If two processes race, both may lose, but they never both win."""
        fence = cls(folder / f".writer-{uuid.uuid4().hex}")
        fence.drafts.mkdir(parents=True)
        fence._mark.touch()
        for other in set(folder.glob(".writer-*")) - {fence.drafts}:
            cls(other).release()
        return fence

    @property
    def folder(self) -> Path:
        return self.drafts.parent

    @property
    def held(self) -> bool:
        return self._mark.exists()

    def check(self) -> None:
        if not self.held:
            raise FenceLost(f"Another job has taken over {self.folder}, or it was moved or deleted. This job stops.")

    def release(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.drafts.rename(self.folder / f".writer-{uuid.uuid4().hex}.old"), ignore_errors=True)

    def write(self, path: Path, content: str | bytes, *, durable: bool = True) -> None:
        with self._holding():
            publish.write_file(path, content, drafts=self.drafts, durable=durable)

    def move(self, source: Path, target: Path) -> None:
        """Moves `source` to `target`, and replaces a folder that is already there."""
        with self._holding():
            staged = source.rename(self.drafts / uuid.uuid4().hex)
            older = target.rename(self.drafts / uuid.uuid4().hex) if target.is_dir() else None
            staged.rename(target)
        if older:
            shutil.rmtree(older, ignore_errors=True)

    def remove(self, path: Path) -> None:
        """Renames `path` before deleting it, so that nothing half deleted is left under its name."""
        with self._holding():
            gone = path.rename(self.drafts / uuid.uuid4().hex)
            shutil.rmtree(gone) if gone.is_dir() else gone.unlink()

    @property
    def _mark(self) -> Path:
        """This file proves ownership. The drafts' folder can't, since a library that writes there may recreate it."""
        return self.drafts / "held"

    @contextmanager
    def _holding(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except OSError:
            self.check()
            raise
