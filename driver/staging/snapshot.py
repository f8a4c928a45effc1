"""The files that a job takes to its nodes. They are copied at submission, so later edits don't reach the job."""

import hashlib
import io
import os
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

from driver.display.terminal import show
from driver.preflight.data import matching
from driver.prepare.scratch import building
from driver.staging.relocation import has_user_code, paths_in
from tandem.config.schema import Config
from tandem.system.errors import InputError
from tandem.system.paths import absolute

TANDEM = ("actors", "driver", "tandem", "tools", "scripts", "experiments", "image", "train.py")
CODE, FILES = Path("code"), Path("files")
MAX_ENTRIES = 50_000
HASHED_BYTES = 1 << 20


def holds_tandem(folder: Path) -> bool:
    return (folder / "train.py").is_file() and (folder / "driver/launchers").is_dir()


class Snapshot:
    """Holds Tandem under `code/`, and each of the user's files under `files/`, at its absolute path."""

    def __init__(self, tandem: Path, *, shares_disk: bool, persistent_dirs: Sequence[Path] = ()) -> None:
        """With `shares_disk`, other files beside the user's code are linked. The nodes have `persistent_dirs`."""
        self._shares_disk, self._persistent_dirs, self._num_entries = shares_disk, persistent_dirs, 0
        self._files: dict[Path, Path] = {}
        self._links: dict[Path, Path] = {}
        self._folders: set[Path] = set()
        for name in TANDEM if holds_tandem(tandem) else TANDEM[:3]:  # A wheel has the rest inside `tandem/`.
            self._add_whole(tandem / name, CODE / name)

    @staticmethod
    def place_of(path: Path) -> Path:
        return FILES / path.relative_to(path.anchor)

    def is_persistent(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._persistent_dirs))

    def path_on_nodes(self, staged_dir: Path, path: Path) -> Path:
        return path if self.is_persistent(path) else staged_dir / self.place_of(path)

    def add(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist, so it can't be staged.")
        self._add_whole(path, self.place_of(path))

    def add_code(self, folder: Path) -> None:
        """Adds the Python files that an import from this folder could reach, unless the nodes have the folder."""
        if self.is_persistent(folder):
            return
        self.add_folder(folder)
        for parent, names, files in os.walk(folder, followlinks=True):
            entries = [Path(parent, name) for name in (*names, *files) if name[0] != "." and name != "__pycache__"]
            self._count(len(entries), folder)
            names[:] = [name for name in names if name.isidentifier() and _may_hold_code(Path(parent, name))]
            self._files |= {self.place_of(each): each for each in entries if each.suffix == ".py" and each.is_file()}
            self._links |= {self.place_of(each): each for each in entries if self._shares_disk}

    def add_user_code(self, config: Config) -> None:
        """Adds the plug-ins, all that they could import, and the files that `data.prepare` names."""
        workdir = config.run.workdir
        for path in paths_in(config)[0] if has_user_code(config) else ():
            self.add_code(path if path.is_dir() or self.is_persistent(path) else path.parent)
        for word in config.data.prepare:
            file = absolute(workdir / word.rpartition("=")[2])
            if os.path.isfile(file) and file.is_relative_to(workdir):  # noqa: PTH113 (a word may be too long)
                self.add(file)
        self.add_folder(workdir)

    def add_data(self, config: Config, max_bytes: int | None = None) -> None:
        """Adds the local model and data. With `max_bytes`, it adds only single files that exist, the smallest first."""
        named = [path for path in paths_in(config)[1] if not self.is_persistent(path)]
        found = {each for path in named for each in ([path] if path.is_dir() else matching(path))}
        for path in sorted(found) if max_bytes is None else sorted(filter(Path.is_file, found), key=os.path.getsize):
            if max_bytes is not None and (max_bytes := max_bytes - path.stat().st_size) < 0:
                show(f"There is too much data to upload, so the cluster has to have {path} too.")
                break
            self.add(path)

    def add_folder(self, folder: Path) -> None:
        """Adds the folder without its contents."""
        self._folders.add(self.place_of(folder))

    @property
    def num_bytes(self) -> int:
        return sum(source.stat().st_size for source in self._files.values())

    def key(self) -> str:
        digest = hashlib.sha256(repr((sorted(self._needed_links()), sorted(self._folders))).encode())
        for place, source in sorted(self._files.items()):
            stat = source.stat()
            content = source.read_bytes() if stat.st_size < HASHED_BYTES else b"%d" % stat.st_mtime_ns
            digest.update(b"%s %d %s" % (os.fsencode(place), stat.st_size, content))
        return digest.hexdigest()[:16]

    def write(self, target: Path, *, link_large: bool = False) -> None:
        """Writes the snapshot, unless the folder exists. `link_large` is for a folder that is uploaded at once."""
        if target.is_dir():
            return
        with building(target) as draft:
            links = self._needed_links()
            for folder in {*self._folders, *(place.parent for place in (*self._files, *links))}:
                (draft / folder).mkdir(parents=True, exist_ok=True)
            for place, source in self._files.items():
                if link_large and source.stat().st_size >= HASHED_BYTES:
                    links[place] = source
                else:
                    shutil.copy2(source, draft / place)
            for place, source in links.items():
                (draft / place).symlink_to(source)
            for folder in self._folders:
                (draft / folder / ".staged").touch()  # An upload leaves out empty folders.

    def archive(self) -> bytes:
        with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:xz", dereference=True) as archive:
            for place in sorted(self._folders):
                entry = tarfile.TarInfo(str(place))
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(entry)
            for place, source in sorted(self._files.items()):
                archive.add(source, str(place))
        return content.getvalue()

    def _add_whole(self, source: Path, place: Path) -> None:
        if source.is_file():
            self._files[place] = source
        for parent, names, files in os.walk(source):
            names[:] = [name for name in names if name[0] != "." and name != "__pycache__"]
            self._count(len(files), source)
            self._folders.add(place)
            found = [Path(parent, name) for name in files if name[0] != "."]  # `.env` is never staged.
            self._files |= {place / each.relative_to(source): each for each in found if each.is_file()}

    def _needed_links(self) -> dict[Path, Path]:
        real = {each for place in (*self._files, *self._folders) for each in (place, *place.parents)}
        return {place: source for place, source in self._links.items() if place not in real and place.parent in real}

    def _count(self, number: int, folder: Path) -> None:
        self._num_entries += number
        if self._num_entries > MAX_ENTRIES:
            raise InputError(
                f"{folder} has over {MAX_ENTRIES:,} files to look through for staging. Keep your code in a folder "
                "of its own, and name that as run.workdir."
            )


def _may_hold_code(folder: Path) -> bool:
    if folder.is_symlink() and (
        folder.parent.resolve().is_relative_to(folder.resolve()) or not any(folder.glob("*.py"))
    ):
        return False  # The link leads to one of its own parents, or to data.
    marks = ("pyvenv.cfg", "conda-meta", "run.json", "staged", "condabin")  # an environment, a run or a TANDEM_HOME
    return folder.name not in ("__pycache__", "node_modules") and not any(os.path.lexists(folder / m) for m in marks)
