"""Fetches code from a git URL or a Hub repo at submission, so that a job keeps one revision for good."""

import os
import re
import shutil
from pathlib import Path

from driver.prepare.hub import hub_client
from driver.prepare.scratch import scratch_beside
from driver.staging.packages import NO_PROMPTS
from tandem.system import paths
from tandem.system.processes import output_of

SECONDS = 600


def fetch(source: str) -> Path:
    """Returns the code's folder, which is named after its commit."""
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
        failure = f"The code at {url} could not be fetched"
        return output_of(["git", "-C", str(folder), *words], failure, SECONDS, os.environ | NO_PROMPTS)

    folder.mkdir()
    git("init", "--quiet")
    where = str(paths.absolute(url)) if Path(url).exists() else url.removeprefix("git+")
    git("fetch", "--quiet", "--depth=1", "--", where, revision or "HEAD")
    git("checkout", "--quiet", "FETCH_HEAD")
    commit = git("rev-parse", "HEAD")
    shutil.rmtree(folder / ".git")
    return commit


def _from_hub(url: str, revision: str | None, folder: Path) -> str:
    kind, name = re.fullmatch(r"hf://(?:(dataset|space)s/)?(.*)", url, re.DOTALL).groups()  # type: ignore[union-attr]
    with hub_client(f"The code at {url}") as hub:
        cached = Path(hub.snapshot_download(name, repo_type=kind, revision=revision))
    shutil.copytree(cached, folder)
    return cached.name
