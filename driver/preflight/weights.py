"""The last step before a job: gets the weights, checks them against the run's folder, and converts them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from driver.cluster import torchrun
from driver.cluster.torchrun import RunRanks
from driver.display.stages import StageReporter
from driver.preflight.checks import CheckedRun, check_against_run
from driver.prepare import derived_models
from driver.prepare.conversion import cached_conversion, converted, download
from driver.prepare.hub import ModelSource
from tandem.models.config import GENERIC, read_architecture
from tandem.models.weights import check_weights
from tandem.run import checkpoints
from tandem.run.folder import RunFolder


@dataclass(frozen=True)
class PreparedRun:
    checked: CheckedRun
    model_folder: Path
    initial_checkpoint: Path | None = None
    frozen_checkpoints: Mapping[str, Path] = field(default_factory=dict)
    served_folders: Mapping[str, Path] = field(default_factory=dict)


def prepare(checked: CheckedRun, stage: StageReporter, run_ranks: RunRanks = torchrun.here) -> PreparedRun:
    return replace(_prepare_model(checked, stage, run_ranks), served_folders=download_served(checked, stage))


def download_served(checked: CheckedRun, stage: StageReporter) -> dict[str, Path]:
    """Gets the judge and the teacher, if Tandem serves them."""
    served = checked.request.config.served
    folders = {role: download(ModelSource.of(each.served or ""), stage) for role, each in served.items()}
    for folder in folders.values():
        check_weights(folder, read_architecture(folder))
    return {role: derived_models.in_bfloat16(folder, stage) for role, folder in folders.items()}


def _prepare_model(checked: CheckedRun, stage: StageReporter, run_ranks: RunRanks) -> PreparedRun:
    config = checked.request.config
    if config.random_weights:
        folder = weights = derived_models.with_random_weights(checked.description, config.run.seed, stage)
    else:
        weights = download(checked.model, stage)
        checked = check_against_run(checked, weights, every_byte=True)
        weights = derived_models.in_bfloat16(weights, stage)
        folder = derived_models.with_config(weights, checked.description) if config.override else weights
        weights = folder if config.override.keys() & {"tie_word_embeddings", GENERIC} else weights  # Other tensors.
    if config.eval.only:
        return PreparedRun(checked, folder)
    frozen = {}
    if config.lora.adapter:
        frozen["base"] = checkpoints.find(converted(weights, stage, run_ranks))
    if "reference" in config.frozen_roles:
        frozen["reference"] = checkpoints.find(config.checkpoint.reference or converted(weights, stage, run_ranks))
    if not checkpoints.latest_step(RunFolder(config.run.dir).checkpoints):
        initial = checkpoints.find(config.checkpoint.load or converted(weights, stage, run_ranks))
        return PreparedRun(checked, folder, initial, frozen)
    # A resumed run needs its initial weights only if all its checkpoints are damaged, so nothing is converted for it.
    cached = None if checked.learning["checkpoint.load"] else cached_conversion(weights)
    return PreparedRun(checked, folder, checkpoints.find(cached) if cached else None, frozen)
