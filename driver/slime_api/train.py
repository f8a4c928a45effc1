"""`execute_train`, and the functions with which scripts build its flags."""

import json
import os
import random
import re
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from driver.execute import execute
from driver.settings import dotenv_file
from driver.slime_api import shell_words
from driver.slime_api.machine import get_bool_env_var
from tandem.config.slime_flags import is_slime_command
from tandem.system.errors import as_command
from tandem.system.hardware import this_node

USUAL_DASHBOARD = "http://127.0.0.1:8265"


@dataclass
class ExecuteTrainConfig:
    cuda_core_dump: bool = False
    num_nodes: int = field(default_factory=lambda: int(os.environ.get("SLURM_JOB_NUM_NODES") or 1))
    extra_env_vars: str = ""
    """A JSON object, or K=V words."""


@as_command()
def execute_train(
    train_args: str,
    num_gpus_per_node: int,
    megatron_model_type: str | None,
    before_ray_job_submit: Callable[[], object] | None = None,
    extra_env_vars: Mapping[str, object] | None = None,
    config: ExecuteTrainConfig | None = None,
) -> None:
    """Runs and follows a job, with slime's flags or ours. Unless it succeeds, the script exits with its status."""
    dotenv_file.load()
    config, given = config or ExecuteTrainConfig(), shell_words.split(train_args)
    if is_slime_command(given):
        before = shell_words.model_args(megatron_model_type)
        before += [f"--num-gpus-per-node={num_gpus_per_node}"] * bool(num_gpus_per_node)
    else:
        before = [f"--cluster.nodes={config.num_nodes}"]
        before += [f"--cluster.gpus_per_node={num_gpus_per_node}"] * bool(this_node().gpus)
    after = ["--cluster.cuda_core_dump=true"] * config.cuda_core_dump
    for variables in filter(None, [extra_env_vars and json.dumps(extra_env_vars, default=str), config.extra_env_vars]):
        after.append(f"--extra-env-vars={variables if isinstance(variables, str) else json.dumps(variables)}")
    if get_bool_env_var("SLIME_SCRIPT_EXTERNAL_RAY"):
        before.append(f"--cluster.address={os.environ.get('RAY_ADDRESS') or USUAL_DASHBOARD}")
    arguments = [word for word in (*before, *given, *after) if word != "--dry-run"]
    submit = get_bool_env_var("SLIME_SCRIPT_ENABLE_RAY_SUBMIT", default=True)
    if code := execute(arguments, dry_run="--dry-run" in given, before_submit=before_ray_job_submit, submit=submit):
        sys.exit(code)


def get_default_wandb_args(test_file: str, run_name_prefix: str | None = None, run_id: str | None = None) -> str:
    """Returns slime's W&B flags if WANDB_API_KEY is set. The key itself reaches the job as a secret."""
    dotenv_file.load()
    if not os.environ.get("WANDB_API_KEY"):
        return ""
    script = Path(test_file).absolute()
    project = script.stem if len(script.stem) >= 6 else f"{script.parent.name}_{script.stem}"
    group = "_".join(filter(None, [run_name_prefix, run_id or create_run_id(), os.environ.get("GITHUB_COMMIT_NAME")]))
    flags = ["--wandb-project", re.sub(r"[/\\#?%:]", "_", project), "--wandb-group", group]
    return f"--use-wandb {shlex.join(flags)} --disable-wandb-random-suffix "


def create_run_id() -> str:
    return f"{time.strftime('%y%m%d-%H%M%S', time.gmtime())}-{random.SystemRandom().randrange(1000):03d}"
