"""The packages that a user adds, where no image is built for them."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from driver.display.terminal import show
from driver.prepare.scratch import scratch_beside
from tandem.system import paths
from tandem.system.errors import InputError

SECONDS = 3600


def folder_for(packages: Sequence[str]) -> Path:
    key = hashlib.sha256(repr([sorted(packages), sys.prefix, sys.version]).encode()).hexdigest()[:16]
    return paths.home() / "packages" / key


def install_pip(packages: Sequence[str]) -> None:
    """Once, beside the interpreter's own. Only what that lacks is installed, so there is no second torch."""
    if not packages or (target := folder_for(packages)).is_dir():
        return
    show(f"Installing {', '.join(packages)}...")
    pip = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    with scratch_beside(target) as scratch:
        (draft := scratch / "draft").mkdir()
        _run("pip", [*pip, "--dry-run", f"--report={scratch}/report.json", *packages])
        if missing := list(map(_requirement, json.loads((scratch / "report.json").read_text())["install"])):
            _run("pip", [*pip, "--no-deps", f"--target={draft}", *missing])
        if not target.is_dir():
            draft.rename(target)


def install_apt(packages: Sequence[str]) -> None:
    if packages:
        _run("apt", ["apt-get", "update", "-qq"])
        _run("apt", ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages])


def _requirement(entry: dict[str, Any]) -> str:
    source = entry["download_info"]
    if not entry["is_direct"]:
        return f"{entry['metadata']['name']}=={entry['metadata']['version']}"
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if (vcs := source.get("vcs_info")) else source["url"]
    return url + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")


def _run(setting: str, command: list[str]) -> None:
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"The {setting} packages could not be installed: {error}") from None
    if done.returncode:
        raise InputError(f"The {setting} packages could not be installed:\n{done.stderr.strip()[-2000:]}")
