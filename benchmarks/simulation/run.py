"""Starts the simulated servers, and runs a job against them on this home's head."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.simulation.servers import BATCH_TOKENS, Workload
from driver.display.terminal import stage
from driver.prepare import derived_models
from driver.prepare.description import describe
from driver.prepare.hub import ModelSource
from driver.settings.load import parse
from tandem.run import metrics
from tandem.system.environment import SERVER_KEY, python_path
from tandem.system.paths import tail

SHRUNK = {"num_hidden_layers": 1, "hidden_size": 72, "head_dim": 8, "max_position_embeddings": 32768}


def shrunk_model() -> Path:
    """Returns a model with SmolLM2's real tokenizer, and almost no weights."""
    source = ModelSource(str(ModelSource.of("smollm2").fetch(weights=False)))
    config = parse([f"--model={source.name}", *(f"--override.{key}={n}" for key, n in SHRUNK.items())]).config
    return derived_models.with_random_weights(describe(config, source, may_guess=False), 0, stage)


def simulate(
    folder: Path,
    model: Path,
    num_servers: int,
    workload: Workload,
    trainer_seconds: float,
    settings: Mapping[str, object],
    env: Mapping[str, str],
    fault_every: int = 0,
) -> list[dict[str, Any]]:
    """Returns the run's metrics. `env` has the head's address."""
    env, prompts = {**env, **python_path(os.environ), SERVER_KEY: "any"}, folder.with_suffix(".jsonl")
    num_samples = 8 * int(str(settings["rollout.prompts"])) if "rollout.prompts" in settings else 64
    env[BATCH_TOKENS] = str(num_samples * workload.mean_length(int(str(settings["rollout.max_tokens"]))))
    rows = ({"prompt": f"Question {number}: think it over.", "label": number % 10} for number in range(20_000))
    prompts.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    arguments = [str(model), str(num_servers), json.dumps(asdict(workload))]
    command = [sys.executable, "-m", "benchmarks.simulation.servers", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as servers:
        try:
            assert servers.stdout
            own = {"model": model, "run.dir": folder, "data.train": prompts, "data.chat_template": False}
            own |= {"rollout.urls": servers.stdout.readline().strip(), "rollout.sync": "disk", "checkpoint.every": 0}
            own |= {"rollout.check_weights": False, "trainer.skip_zero_advantage": False, "cluster.gpus_per_node": 0}
            flags = [f"--{key}={value}" for key, value in {**own, **settings}.items()]
            with (log := folder.with_suffix(".log")).open("wb") as output:
                job = [
                    sys.executable,
                    "-m",
                    "benchmarks.simulation.job",
                    str(trainer_seconds),
                    str(fault_every),
                    *flags,
                ]
                if subprocess.run(job, env=env, stdout=output, stderr=output).returncode:
                    sys.exit(f"The simulated run failed:\n{tail(log)}")
        finally:
            servers.kill()
    return metrics.read(folder / "metrics.jsonl")
