"""Downloads a model and converts it to torch_dist, once for all runs of this home."""

import hashlib
import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import filelock

from driver.cluster import torchrun
from driver.cluster.torchrun import RunRanks
from driver.display.stages import StageReporter, bytes_in
from driver.prepare.hub import DownloadProgress, ModelSource
from driver.prepare.scratch import scratch_beside
from tandem.models.weights import fingerprint, weight_files, whole_digest
from tandem.run import checkpoints
from tandem.system import paths
from tandem.system.errors import RunError

CONVERT_SECONDS = 4 * 3600
BYTES_PER_RANK = 4 << 30
MANIFEST = "tandem.json"


def converted(model: Path, stage: StageReporter, run_ranks: RunRanks = torchrun.here) -> Path:
    """Returns the model's torch_dist folder, after converting the model unless a complete one exists."""
    target, key = _target_and_key(model)
    if _is_complete(target, key):
        return target
    num_bytes = _size_of(model)
    try:
        # The lock only saves work. Where locks don't work, each run converts into its own draft.
        with (
            scratch_beside(target) as scratch,
            stage("Converting the model to torch_dist", lambda: bytes_in(scratch) / num_bytes),
            filelock.FileLock(f"{target}.lock", timeout=CONVERT_SECONDS),
        ):
            if not _is_complete(target, key):
                _convert(model, scratch / "draft", target, key, run_ranks)
    except (filelock.Timeout, subprocess.TimeoutExpired):
        raise RunError(f"The conversion of {model} has not ended after {CONVERT_SECONDS // 3600} hours.") from None
    return target


def cached_conversion(model: Path) -> Path | None:
    target, key = _target_and_key(model)
    return target if _is_complete(target, key) else None


def download(model: ModelSource, stage: StageReporter) -> Path:
    if folder := model.cached(weights=True):
        return folder
    with stage(f"Downloading {model.name}", (progress := DownloadProgress()).fraction):
        return model.fetch(weights=True, progress=progress)


def _target_and_key(model: Path) -> tuple[Path, str]:
    key = hashlib.sha256(f"{fingerprint(model)} {whole_digest(model)}".encode()).hexdigest()[:16]
    return paths.home() / "converted" / f"{key}_torch_dist", key


def _size_of(model: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(model))


def _convert(model: Path, draft: Path, target: Path, key: str, run_ranks: RunRanks) -> None:
    log = target.with_suffix(".log")
    tool = [str(paths.shipped("tools/convert_hf_to_torch_dist.py")), f"--hf-checkpoint={model}", f"--save={draft}"]
    if run_ranks(tool, 1 + _size_of(model) // BYTES_PER_RANK, log, CONVERT_SECONDS):
        raise RunError(f"The conversion of {model} failed. The end of {log}:\n{paths.tail(log, 50)}")
    (draft / MANIFEST).write_text(json.dumps({"key": key, "source": str(model), "sizes": _sizes(draft)}, indent=2))
    if not _is_complete(target, key):
        shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)


def _is_complete(folder: Path, key: str) -> bool:
    with suppress(OSError, ValueError, KeyError):
        manifest = json.loads((folder / MANIFEST).read_text())
        return manifest["key"] == key and manifest["sizes"] == _sizes(folder)
    return False


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in (folder / checkpoints.RELEASE).iterdir()}
