"""One writer at a time for a folder, without file locks, which don't hold on network storage.

A writer prepares its files in a hidden folder of its own, and renames them into place. A new writer takes the others'
folders away, so their renames fail, however long they were frozen in between.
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
    """The folder has another writer now, or is gone."""


@dataclass(frozen=True)
class Fence:
    drafts: Path

    @classmethod
    def take(cls, folder: Path) -> "Fence":
        """Of two that take it at the same moment, both may lose, but never do both win."""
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
            raise FenceLost(
                f"Another job has taken over {self.folder}, or it was moved or deleted. This one gives way."
            )

    def release(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.drafts.rename(self.folder / f".writer-{uuid.uuid4().hex}.old"), ignore_errors=True)

    def write(self, path: Path, content: str | bytes, *, durable: bool = True) -> None:
        with self._holding():
            publish.write_file(path, content, drafts=self.drafts, durable=durable)

    def move(self, source: Path, target: Path) -> None:
        """A folder that is already at `target` is replaced."""
        with self._holding():
            passing = source.rename(self.drafts / uuid.uuid4().hex)
            older = target.rename(self.drafts / uuid.uuid4().hex) if target.is_dir() else None
            passing.rename(target)
        if older:
            shutil.rmtree(older, ignore_errors=True)

    def remove(self, path: Path) -> None:
        """Takes the name away first, so that nothing half deleted bears it."""
        with self._holding():
            gone = path.rename(self.drafts / uuid.uuid4().hex)
            shutil.rmtree(gone) if gone.is_dir() else gone.unlink()

    @property
    def _mark(self) -> Path:
        """A library may make the drafts' folder again on its way to a file. It won't make this."""
        return self.drafts / "held"

    @contextmanager
    def _holding(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except OSError:
            self.check()
            raise
