"""Installs a site's `pip` and `apt` packages, for the launchers that build no image."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from driver.display.terminal import show
from driver.prepare.scratch import building
from tandem.system import paths
from tandem.system.processes import output_of

SECONDS = 3600
NO_PROMPTS = {"DEBIAN_FRONTEND": "noninteractive", "GIT_TERMINAL_PROMPT": "0"}


def folder_for(packages: Sequence[str]) -> Path:
    key = hashlib.sha256(repr([sorted(packages), sys.prefix, sys.version]).encode()).hexdigest()[:16]
    return paths.home() / "packages" / key


def install_pip(packages: Sequence[str]) -> None:
    """Installs the packages once, under TANDEM_HOME. What this interpreter has is skipped, so there is one torch."""
    if not packages or (target := folder_for(packages)).is_dir():
        return
    show(f"Installing {', '.join(packages)}...")
    pip = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    failure, env = "The pip packages could not be installed", os.environ | NO_PROMPTS
    with building(target) as draft:
        draft.mkdir()
        output_of([*pip, "--dry-run", f"--report={draft.parent}/report.json", *packages], failure, SECONDS, env)
        if missing := list(map(_requirement, json.loads((draft.parent / "report.json").read_text())["install"])):
            output_of([*pip, "--no-deps", f"--target={draft}", *missing], failure, SECONDS, env)


def install_apt(packages: Sequence[str]) -> None:
    if packages:
        install = ["install", "-y", "-qq", "--no-install-recommends", *packages]
        for words in (["update", "-qq"], install):
            output_of(["apt-get", *words], "The apt packages could not be installed", SECONDS, os.environ | NO_PROMPTS)


def _requirement(entry: dict[str, Any]) -> str:
    source = entry["download_info"]
    if not entry["is_direct"]:
        return f"{entry['metadata']['name']}=={entry['metadata']['version']}"
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if (vcs := source.get("vcs_info")) else source["url"]
    return url + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")
