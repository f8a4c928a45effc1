"""Manages `checkpoints/`. A checkpoint gets its name once it is complete, and its manifest reveals later damage."""

import json
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tandem.models.adapters.lora import Lora
from tandem.run.fence import Fence
from tandem.system.errors import InputError
from tandem.system.publish import write_file

if TYPE_CHECKING:  # `tandem status` imports this file, and is quicker without numpy.
    from tandem.sample import Cursors

TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "tandem.json"
RELEASE = "release"
"""This is Megatron's name for a converted model, which has weights and no optimizer state."""


@dataclass(frozen=True)
class Position:
    """A run's progress in steps and in its data."""

    step: int = 0
    cursors: "Cursors" = field(default_factory=dict)


def path_of(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:07d}"


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in folder.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))


def latest_step(folder: Path) -> int:
    """Returns the newest checkpoint's step, or 0 if there is none."""
    return max(saved_steps(folder), default=0)


def checksums(files: Iterable[Path]) -> dict[str, str]:
    sums = {}
    for path in files:
        crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
            sums[path.name] = f"{file.tell()} bytes with CRC-32 {crc:08x}"
    return sums


def publish(
    fence: Fence, draft: Path, position: Position, sums: dict[str, str], keep: int | None, lora: Lora | None = None
) -> None:
    """Adds the manifest to a written checkpoint, renames it into place, and only then deletes the oldest."""
    sums = sums | checksums(path for path in draft.iterdir() if path.name not in sums)
    sources = dict(position.cursors)
    manifest = {"step": position.step, "next_group": sources.pop("", 0), "sources": sources, "files": sums}
    write_file(draft / MANIFEST, json.dumps(manifest | ({"lora": asdict(lora)} if lora else {}), indent=2))
    fence.move(draft, path_of(fence.folder, position.step))
    fence.write(fence.folder / TRACKER, str(position.step))
    for old in saved_steps(fence.folder)[: -keep if keep else 0]:
        fence.remove(path_of(fence.folder, old))


def position_of(path: Path) -> Position:
    manifest = json.loads((path / MANIFEST).read_text())
    return Position(manifest["step"], {"": manifest["next_group"]} | manifest.get("sources", {}))


def lora_of(path: Path) -> Lora | None:
    """Returns the adapter's settings, if the checkpoint holds one in place of the model's weights."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        found = json.loads((path / MANIFEST).read_text())["lora"]
        return Lora(found["rank"], found["alpha"], tuple(found["targets"]))
    return None


def damage(path: Path, part: slice = slice(None)) -> str | None:
    """Describes what is wrong with a checkpoint's files, or returns None. Each rank can check a `part` of them."""
    try:
        position_of(path)
        expected = dict(sorted(json.loads((path / MANIFEST).read_text())["files"].items())[part])
        found = checksums(path / name for name in expected)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} can't be read"
    return next((f"{name} is {found[name]}, not {was}" for name, was in expected.items() if found[name] != was), None)


def set_aside(fence: Fence, step: int) -> Path:
    """Renames a damaged checkpoint, so that it is kept but never loaded."""
    fence.check()
    path = path_of(fence.folder, step)
    aside = path.rename(path.with_name(f"damaged_{path.name}_{fence.drafts.name[-6:]}"))
    if latest := latest_step(fence.folder):
        fence.write(fence.folder / TRACKER, str(latest))
    else:
        (fence.folder / TRACKER).unlink(missing_ok=True)
    return aside


def is_checkpoint(path: Path) -> bool:
    return all((path / name).is_file() for name in (".metadata", "metadata.json"))


def find(path: Path, setting: str = "checkpoint.load") -> Path:
    """Finds the checkpoint in a run folder, its `checkpoints/`, a converted model, or the checkpoint's own path."""
    if not path.exists():
        raise InputError(f"{setting}: {path} does not exist.")
    newest = [path_of(folder, latest_step(folder)) for folder in (path, path / "checkpoints")]
    for candidate in (path, *newest, path / RELEASE):
        if is_checkpoint(candidate):
            return candidate
    hint = " A Hugging Face folder goes to --model, and an adapter to --lora.load." * (setting == "checkpoint.load")
    raise InputError(f"{setting}: {path} holds no torch_dist checkpoint.{hint}")
