"""Checks that the packages that a run needs are installed. It imports none of them, so it is quick."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tandem.config.schema import Config, RolloutConfig
from tandem.planner.layout import Layout
from tandem.system.errors import InputError, install_command
from tandem.system.processes import output_of
from tandem.system.text import read_json

SGLANG = "1.0.1"
SGLANG_ON_GPUS = ("sglang-kernel", "flashinfer-python")

LISTING = (
    "import importlib.metadata as m, json;"
    "print(json.dumps({str(d.name).lower().replace('_', '-'): d.version for d in [*m.distributions()][::-1]}))"
)


def packages(python: str | None = None) -> dict[str, str]:
    """Returns the version of each package that this interpreter has."""
    failure = f"rollout.python: {python} is no Python that runs here"
    with suppress(ValueError):
        return json.loads(output_of([python or sys.executable, "-c", LISTING], failure, 60).rpartition("\n")[2])
    raise InputError(f"{failure}: it can't list its packages.")


def review(layout: Layout, rollout: RolloutConfig) -> tuple[list[str], list[str]]:
    """Returns the problems that stop the run, and notes that don't."""
    on_gpus, problems, notes = layout.device == "cuda", list[str](), list[str]()
    ours = packages() if on_gpus else {}
    if on_gpus and ours.get("torch", "").endswith("+cpu"):
        problems.append(
            f"The run has GPUs, but torch {ours['torch']} can't use them. `make setup-gpu` installs a CUDA build. To "
            "run on the CPU, add --cluster.gpus_per_node 0."
        )
    if layout.engine != "sglang":
        return problems, notes

    theirs = packages(rollout.python) if rollout.python or not ours else ours
    needed = ["sglang", *SGLANG_ON_GPUS * on_gpus, *["torch-memory-saver"] * (on_gpus and layout.colocated)]
    if missing := [name for name in needed if name not in theirs]:
        problems.append(
            f"The SGLang servers need {', '.join(missing)}, which {rollout.python or sys.executable} lacks. Run "
            f"`{install_command('sglang')}` or `make setup-gpu`, name another venv's interpreter as --rollout.python, "
            "or use --rollout.engine embedded."
        )
    elif theirs["sglang"].startswith("0."):
        problems.append(f"SGLang {theirs['sglang']} is too old to take weights from Tandem. Install sglang=={SGLANG}.")
    elif theirs["sglang"] != SGLANG:
        notes.append(f"This is SGLang {theirs['sglang']}, and Tandem was tested with {SGLANG}.")
    nccl = [_nccl(each) for each in (ours, theirs)]
    if (layout.sync, layout.sync_backend) == ("broadcast", "nccl") and all(nccl) and nccl[0] != nccl[1]:
        problems.append(
            f"The trainer has NCCL {nccl[0]} and {rollout.python} has {nccl[1]}, and NCCL refuses a peer of another "
            "version. Install the same torch in both, or add --rollout.sync disk."
        )
    return problems, notes


def missing_trackers(config: Config) -> list[str]:
    wanted = {"tensorboard": ["tensorboard"] * config.tensorboard.enabled}
    if uri := config.mlflow.uri:
        wanted["mlflow"] = ["mlflow", *["sqlalchemy", "alembic"] * uri.startswith("sqlite:")]
    return [
        f"--{extra} needs the package {missing[0]}: {install_command(extra)}"
        for extra, names in wanted.items()
        if (missing := [name for name in names if not find_spec(name)])
    ]


def check_remote_code(folder: Path, options: Mapping[str, Any]) -> None:
    """Refuses a tokenizer that needs the model's own Python code, unless the user has allowed that."""
    file = folder / "tokenizer_config.json"
    has_code = file.exists() and "auto_map" in read_json(file) and not (folder / "tokenizer.json").exists()
    if has_code and not (options.get("trust_remote_code") or options.get("skip_tokenizer_init")):
        raise InputError(
            f"SGLang can read this model's tokenizer only by running the Python files in {folder}. If you trust them, "
            "add --rollout.sglang.trust_remote_code true."
        )


def _nccl(versions: Mapping[str, str]) -> str | None:
    return next((version for name, version in versions.items() if name.startswith("nvidia-nccl-")), None)
