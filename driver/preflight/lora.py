"""Checks LoRA's settings against the model, against `lora.load`, and against the checkpoints that a run starts from."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tandem.config.schema import Config
from tandem.models.adapters.lora import Lora, adapter_rules, check_targets, module_names
from tandem.models.adapters.peft_folder import CONFIG, read_adapter
from tandem.models.architecture import Architecture
from tandem.models.table import num_parameters
from tandem.run import checkpoints
from tandem.run.folder import ANOTHER_RUN, RunFolder
from tandem.system.errors import InputError
from tandem.system.text import read_json


def with_loaded_adapter(config: Config, model: Architecture) -> Config:
    """Fills in the rank, alpha and targets of `lora.load`. Only the targets may be given otherwise, to add more."""
    if not (folder := config.lora.load):
        return config
    if folder == RunFolder(folder.parent).adapter and Path(config.model) == RunFolder(folder.parent).hf:
        raise InputError(f"{config.model} has the adapter of lora.load merged in already. Give its base as --model.")
    try:
        stored, _ = read_adapter(folder, model)
    except InputError as error:
        raise InputError(f"lora.load: {folder} can't be used, since {error}{_hint(folder)}") from None
    for key in ("rank", "alpha"):
        if getattr(config.lora, key) not in (None, value := getattr(stored, key)):
            raise InputError(f"lora.{key} differs from that of lora.load, which is {value:g}. Leave it out.")
    targets = config.lora.targets or stored.targets
    if "all-linear" not in targets and (left_out := sorted({*stored.targets} - {*targets})):
        raise InputError(f"lora.targets leaves out {left_out[0]}, which the adapter of lora.load has.")
    return config.with_changes("lora", rank=stored.rank, alpha=stored.alpha, targets=targets)


def check_lora(config: Config, model: Architecture) -> Iterator[str]:
    """Raises InputError for what can't work, and yields a note on what is trained."""
    if lora := config.lora.adapter:
        check_targets(model, lora)
    own = RunFolder(config.run.dir).checkpoints
    if step := checkpoints.latest_step(own):
        if (problem := _mismatch(path := checkpoints.path_of(own, step), lora, model)) and not checkpoints.damage(
            path, slice(0)
        ):
            raise InputError(f"The run in {config.run.dir} trains {problem}. {ANOTHER_RUN}")
    elif config.checkpoint.load and (problem := _mismatch(checkpoints.find(config.checkpoint.load), lora, model)):
        remedy = "To start from its weights, write them with `tandem export`, and give that folder as --model."
        remedy += " To go on with a run's adapter, give its `adapter/` as --lora.load." * problem.startswith(
            "an adapter"
        )
        raise InputError(f"checkpoint.load trained {problem}. {remedy}")
    if lora:
        size = sum(rule.size for rule in adapter_rules(model, lora))
        yield f"LoRA trains {size:,} parameters ({size / num_parameters(model):.1%}), with {_described(lora, model)}."


def _hint(folder: Path) -> str:
    if RunFolder(folder).adapter.is_dir():
        return f" That run's adapter is {RunFolder(folder).adapter}."
    with suppress(InputError):
        if base := read_json(folder / CONFIG).get("base_model_name_or_path"):
            return f" It was made for {base}."
    return ""


def _mismatch(checkpoint: Path, lora: Lora | None, model: Architecture) -> str | None:
    theirs, ours = _described(checkpoints.lora_of(checkpoint), model), _described(lora, model)
    return None if theirs == ours else f"{theirs}, and these settings train {ours}"


def _described(lora: Lora | None, model: Architecture) -> str:
    if not lora:
        return "all weights"
    return f"an adapter of rank {lora.rank} and alpha {lora.alpha:g} on {', '.join(module_names(model, lora))}"
