"""Pushes the models in a run's `uploads/` to the Hub, in the background. A failed upload never stops the run."""

import shlex
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from tandem.config.schema import CheckpointConfig
from tandem.run.folder import RunFolder
from tandem.system.errors import RunError, reason_of
from tandem.system.messages import count, say

POLL_SECONDS = 0.5
FIRST_PAUSE, LONGEST_PAUSE = 2, 600
LAST_TRIES = 3
HURRY_SECONDS = 60


class Uploader:
    """A model's folder is deleted once it has arrived, so the next job sends what this one leaves."""

    def __init__(self, settings: CheckpointConfig, folder: RunFolder) -> None:
        self._settings, self._folder, self._repo = settings, folder, settings.hub_repo or ""
        self._ending, self._private, self._is_public = threading.Event(), settings.hub_private, False
        self._thread = threading.Thread(target=self._work, daemon=True)
        if self._repo:
            self._thread.start()

    def finish(self, *, wait_long: bool) -> None:
        if not self._repo:
            return
        self._ending.set()
        if waiting := self._waiting():
            say(f"Waiting for {count(len(waiting), 'upload')} to {self._repo}.")
        self._thread.join(min(self._settings.hub_minutes * 60, float("inf") if wait_long else HURRY_SECONDS))
        for model in self._waiting():
            command = shlex.join(["hf", "upload", self._repo, str(model), "."]) + " --private" * self._private
            how = ", once the repo is private." if self._is_public else f", or: {command}"
            say(f"WARNING: {model.name} has not reached {self._repo}. The run's next job sends it{how}")

    def _work(self) -> None:
        failures, tries_left, has_repo = 0, LAST_TRIES, False
        while tries_left:
            ending, waiting = self._ending.is_set(), self._waiting()
            try:
                has_repo = has_repo or self._make_repo()  # Before any checkpoint, so that a wrong token shows early.
                if waiting:
                    self._push(waiting[0])
                elif ending:
                    return
                else:
                    self._ending.wait(POLL_SECONDS)
                failures = 0
            except Exception as error:  # The client's, its HTTP library's and the disk's errors share no other base.
                failures, tries_left = failures + 1, tries_left - ending
                if failures.bit_count() == 1:
                    say(f"WARNING: The push to {self._repo} failed, and will be tried again: {reason_of(error)}")
                    say(f"Until then the models wait in {self._folder.uploads}, and take room there.")
                self._pause(min(FIRST_PAUSE * 2 ** min(failures - 1, 20), LONGEST_PAUSE))

    def _pause(self, seconds: float) -> None:
        time.sleep(FIRST_PAUSE)
        self._ending.wait(seconds - FIRST_PAUSE)

    def _waiting(self) -> list[Path]:
        return sorted(self._folder.uploads.glob("step-*"), key=lambda path: (len(path.name), path.name))

    def _make_repo(self) -> bool:
        from huggingface_hub import create_repo, model_info
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        create_repo(self._repo, private=self._private, exist_ok=True)
        self._is_public = self._private and not model_info(self._repo).private
        if self._is_public:
            raise RunError("it is public. Make it private, or give --checkpoint.hub_private false")
        return True

    def _push(self, model: Path) -> None:
        from huggingface_hub import HfApi

        hub, message = HfApi(), f"{self._folder.path.name}, {model.name}"
        commit = hub.upload_folder(repo_id=self._repo, folder_path=model, commit_message=message)
        taken = {tag.name for tag in hub.list_repo_refs(self._repo).tags}  # By another run, or a step trained again.
        candidates = [model.name, *(f"{model.name}-{n + 2}" for n in range(len(taken)))]
        tag = next(name for name in candidates if name not in taken)
        hub.create_tag(self._repo, tag=tag, revision=commit.oid)
        _delete(model)
        say(f"Pushed {model.name} to {self._repo}{f', as {tag}, since its own tag is taken' * (tag != model.name)}.")


def _delete(model: Path) -> None:
    """Renames the folder before deleting it, so that a half-deleted model is never pushed."""
    with suppress(OSError):
        shutil.rmtree(gone := model.with_name(".deleting"), ignore_errors=True)
        shutil.rmtree(model.rename(gone))
