"""Fetches code from a git URL or a Hub repo, on the submitting machine. So a job has one revision for good."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from driver.prepare.hub import HubError
from driver.prepare.scratch import scratch_beside
from tandem.system import paths
from tandem.system.errors import InputError, reason_of

SECONDS = 600


def fetch(source: str) -> Path:
    """The folder is named after the commit."""
    parts = re.fullmatch(r"(.+/[^@]*|[^@/]+@[^@/]+:[^@]+)@([^@:]+)", source)
    url, revision = (parts[1], parts[2]) if parts and not re.fullmatch(r"[\w+]+://\w+", parts[1]) else (source, None)
    with scratch_beside(paths.home() / "code" / "new") as scratch:
        draft = scratch / "draft"
        commit = (_from_hub if url.startswith("hf://") else _from_git)(url, revision, draft)
        if not (target := scratch.with_name(commit)).is_dir():
            draft.rename(target)
    return target


def _from_git(url: str, revision: str | None, folder: Path) -> str:
    def git(*words: str) -> str:
        env = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        try:
            done = subprocess.run(["git", *words], cwd=folder, env=env, capture_output=True, text=True, timeout=SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(f"The code at {url} could not be fetched with git: {error}") from None
        if done.returncode:
            raise InputError(f"The code at {url} could not be fetched: {done.stderr.strip()[-500:]}")
        return done.stdout.strip()

    folder.mkdir()
    git("init", "--quiet")
    where = str(paths.absolute(url)) if Path(url).exists() else url.removeprefix("git+")
    git("fetch", "--quiet", "--depth=1", "--", where, revision or "HEAD")
    git("checkout", "--quiet", "FETCH_HEAD")
    commit = git("rev-parse", "HEAD")
    shutil.rmtree(folder / ".git")
    return commit


def _from_hub(url: str, revision: str | None, folder: Path) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    kind, name = re.fullmatch(r"hf://(?:(dataset|space)s/)?(.*)", url, re.DOTALL).groups()  # type: ignore[union-attr]
    try:
        cached = Path(snapshot_download(name, repo_type=kind, revision=revision))
    except Exception as error:  # Its errors, its HTTP library's and the disk's share no other base.
        raise HubError(f"The code at {url} could not be downloaded from the Hub: {reason_of(error)}") from None
    shutil.copytree(cached, folder)
    return cached.name
