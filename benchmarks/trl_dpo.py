"""The peer: TRL's DPOTrainer, set up for speed. It writes metrics as Tandem does."""

import argparse
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from actors.compute import cpu_matmul
from benchmarks.shapes import LEARNING_RATE, PAIRS_PER_STEP
from benchmarks.trl_grpo import FOR_SPEED, Recorder, read_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--pairs-file", "--folder"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--steps", "--micro-batch"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--kernel", choices=["stock", "Tandem's"], required=True)
    arguments = parser.parse_args()
    if arguments.kernel != "stock":
        cpu_matmul.install()

    settings = {"max_steps": arguments.steps, "learning_rate": LEARNING_RATE, "use_cpu": True, "bf16": False}
    settings |= {"per_device_train_batch_size": arguments.micro_batch}
    settings |= {"gradient_accumulation_steps": PAIRS_PER_STEP // arguments.micro_batch}
    policy, reference = (AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32") for _ in range(2))
    DPOTrainer(
        policy,
        reference,
        DPOConfig(str(arguments.folder), **settings, **FOR_SPEED),
        train_dataset=Dataset.from_list(read_rows(arguments.pairs_file)),
        processing_class=AutoTokenizer.from_pretrained(arguments.model),
        callbacks=[Recorder(arguments.folder / "metrics.jsonl", [], 0)],
    ).train()


if __name__ == "__main__":
    main()
