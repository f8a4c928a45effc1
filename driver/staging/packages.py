"""Installs a site's `pip` and `apt` packages, for the launchers that build no image."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from driver.display.terminal import show
from driver.prepare.scratch import building
from tandem.system import paths
from tandem.system.errors import InputError

SECONDS = 3600
PIP_FAILED, APT_FAILED = "The pip packages could not be installed", "The apt packages could not be installed"


def folder_for(packages: Sequence[str]) -> Path:
    key = hashlib.sha256(repr([sorted(packages), sys.prefix, sys.version]).encode()).hexdigest()[:16]
    return paths.home() / "packages" / key


def install_pip(packages: Sequence[str]) -> None:
    """Installs the packages once, under TANDEM_HOME. What this interpreter has is skipped, so there is one torch."""
    if not packages or (target := folder_for(packages)).is_dir():
        return
    show(f"Installing {', '.join(packages)}...")
    pip = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    with building(target) as draft:
        draft.mkdir()
        run_or_explain(PIP_FAILED, [*pip, "--dry-run", f"--report={draft.parent}/report.json", *packages])
        if missing := list(map(_requirement, json.loads((draft.parent / "report.json").read_text())["install"])):
            run_or_explain(PIP_FAILED, [*pip, "--no-deps", f"--target={draft}", *missing])


def install_apt(packages: Sequence[str]) -> None:
    if packages:
        run_or_explain(APT_FAILED, ["apt-get", "update", "-qq"])
        run_or_explain(APT_FAILED, ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages])


def _requirement(entry: dict[str, Any]) -> str:
    source = entry["download_info"]
    if not entry["is_direct"]:
        return f"{entry['metadata']['name']}=={entry['metadata']['version']}"
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if (vcs := source.get("vcs_info")) else source["url"]
    return url + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")


def run_or_explain(failure: str, command: list[str], seconds: float = SECONDS) -> str:
    """Runs pip, apt or git without any prompt, and returns its output. An error's message starts with `failure`."""
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive", "GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{failure}: {error}") from None
    if done.returncode:
        raise InputError(f"{failure}:\n{done.stderr.strip()[-2000:]}")
    return done.stdout.strip()
