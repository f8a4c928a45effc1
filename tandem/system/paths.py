"""Locates Tandem's own files and its home folder."""

import argparse
import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
CODE_ROOT = PACKAGE.parent
INSTALLED = (PACKAGE / "_shipped").is_dir()


def shipped(name: str) -> Path:
    """Locates `train.py`, a tool, a model script or an experiment, in a checkout or in an installed wheel."""
    return (PACKAGE / "_shipped" if INSTALLED else CODE_ROOT) / name


def absolute(path: os.PathLike[str] | str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib raises on ~nobody and on loops)


def home() -> Path:
    """Returns TANDEM_HOME, which holds the local Ray head's state, secrets and converted checkpoints."""
    return Path(os.environ.get("TANDEM_HOME") or "~/.cache/tandem").expanduser().resolve()


def tail(log: Path, num_lines: int = 20) -> str:
    """Returns the last lines of a log, to quote in an error."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16384))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-num_lines:])
    except OSError as error:
        return f"(can't read {log}: {error.strerror})"


def parser_with_folders(description: str | None, **folders: str) -> argparse.ArgumentParser:
    """Returns a tool's parser, with a required option for each folder. `folders` gives each one's help."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    for name, meaning in folders.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=absolute, required=True, metavar="DIR", help=meaning)
    return parser
