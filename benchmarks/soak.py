"""SIGKILLs the processes of a run at random moments, and compares its final weights with an unbroken run's."""

import argparse
import random
import subprocess
import sys
import time
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.subject import Subject, scratch_home
from driver.cluster import head
from driver.prepare.hub import ModelSource
from tandem.run import metrics
from tandem.sample import Sample

VICTIMS = {"job": 2, "rank": 3, "session": 2, "server": 2, "head": 1}
"""How likely each is."""
HEAD_PARTS = ("gcs_server", "raylet", "everything")


def noise(sample: Sample) -> float:
    """A reward that can't be learned, so that every step has a gradient."""
    return zlib.crc32(sample.response_tokens.tobytes()) % 100 / 100


def save_tiny_model(folder: Path) -> Path:
    """SmolLM2's tokenizer under two random layers, so that most of the time goes to what a kill can interrupt."""
    import transformers

    origin = ModelSource.of("smollm2").fetch(weights=False)
    sizes = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 96, "num_hidden_layers": 2}
    transformers.set_seed(0)
    config = transformers.AutoConfig.from_pretrained(origin, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(origin).save_pretrained(folder)
    return folder


def find(victim: str, run: Subject, generator: random.Random) -> list[psutil.Process]:
    """Empty if there is none just now."""
    status, ours = run.status, head.running()
    if not (status and ours and (leader := ours.process())):
        return []
    if victim == "head":
        part, everything = generator.choice(HEAD_PARTS), [leader, *leader.children(recursive=True)]
        return everything if part == "everything" else [each for each in leader.children() if each.name() == part]
    by_victim: dict[str, list[int | None]] = {
        "job": [status.job_pid],
        "session": [status.session_pid],
        "rank": [*status.trainer_pids],
        "server": [server["pid"] for server in status.servers],
    }
    pids = by_victim[victim]
    return [psutil.Process(generator.choice(pids))] if any(pids) else []


def soak(run: Subject, num_kills: int, generator: random.Random) -> Counter[str]:
    kills: Counter[str] = Counter()
    run.start()
    while kills.total() < num_kills:
        if mid_recovery := generator.random() < 0.3:
            time.sleep(generator.uniform(0, 12))
        else:
            wait_for_new_step(run)
            time.sleep(generator.uniform(0, 1.5))
        [victim] = generator.choices(list(VICTIMS), list(VICTIMS.values()))
        processes = []
        with suppress(psutil.Error):
            processes = find(victim, run, generator)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if processes:
            kills[victim] += 1
            print(f"Kill {kills.total()}: the {victim}{', maybe in a recovery' * mid_recovery}", file=sys.stderr)
            # Only these need the command again, and not if it had just begun and starts a head itself.
            if victim in ("job", "head") and not makes_new_step(run):
                run.start()
    wait_for_new_step(run)
    return kills


def makes_new_step(run: Subject) -> bool:
    """False if the command ends first."""
    beyond = 1 + (status.journal_step if (status := run.status) else 0)
    return bool(run.until(lambda status: status.step > beyond))


def wait_for_new_step(run: Subject) -> None:
    if not makes_new_step(run):
        raise run.failure("gave up by itself")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="it sets victims and delays; the machine sets the rest")
    arguments = parser.parse_args()

    with scratch_home() as scratch:
        settings = {
            "model": save_tiny_model(scratch / "model"),
            "reward.name": f"{__file__}:noise",
            "data.eval": "null",
        }
        settings |= {"run.deterministic": True, "run.max_restarts": arguments.kills, "run.steps": 1_000_000}
        settings |= {"rollout.prompts": 3, "rollout.samples": 4, "checkpoint.every": 3, "cluster.gpus_per_node": 0}
        broken, unbroken = Subject(scratch / "broken", settings), Subject(scratch / "unbroken", settings)
        kills = soak(broken, arguments.kills, random.Random(arguments.seed))
        subprocess.run([sys.executable, "-m", "driver", "stop", broken.folder.path, "--wait-minutes=5"], check=True)
        broken.wait()

        steps = metrics.read(broken.folder.metrics)[-1]["step"] + 3
        for run in (broken, unbroken):
            run.settings["run.steps"] = steps
            run.finish()
        weights = {(run.folder.hf / "model.safetensors").read_bytes() for run in (broken, unbroken)}
        moving = sum(line["grad_norm"] > 0 for line in metrics.read(unbroken.folder.metrics))
        print(f"{kills.total()} kills {dict(kills)} in {steps} steps, {moving} of them with a gradient.")
        if len(weights) > 1:
            sys.exit("The final weights DIFFER from the unbroken run's.")
        print("The final weights are bit for bit those of the unbroken run.")


if __name__ == "__main__":
    main()
