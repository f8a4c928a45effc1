"""The peer: TRL's GRPOTrainer, set up for speed on a CPU. It writes a line of metrics for each step."""

import argparse
import json
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from actors import cpu_matmul
from benchmarks.shapes import LEARNING_RATE, SAMPLES_PER_PROMPT, SHAPES
from tandem.rewards.builtin import first_number
from tandem.run import metrics
from tandem.sample import Sample


class Recorder(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path, self._line = path, dict[str, float]()

    def reward(
        self, completions: list[str], completion_ids: list[list[int]], label: list[str], **_: Any
    ) -> list[float]:
        samples = [SimpleNamespace(response=text, label=own) for text, own in zip(completions, label, strict=True)]
        rewards = [first_number(cast(Sample, sample)) for sample in samples]
        self._line = {"reward": sum(rewards) / len(rewards), "response_tokens": sum(map(len, completion_ids))}
        return rewards

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        seconds = time.perf_counter() - self._start
        metrics.append(self._path, {"step": state.global_step, **self._line, "step_seconds": seconds})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--shape"):
        parser.add_argument(flag, required=True)
    for flag in ("--prompts-file", "--folder"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--steps", "--micro-batch"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--kernel", choices=["stock", "onednn"], required=True)
    arguments = parser.parse_args()
    if arguments.kernel == "onednn":
        cpu_matmul.install()
    shape = SHAPES[arguments.shape]

    config = GRPOConfig(
        output_dir=str(arguments.folder),
        max_steps=arguments.steps,
        num_generations=SAMPLES_PER_PROMPT,
        per_device_train_batch_size=arguments.micro_batch,
        gradient_accumulation_steps=shape.prompts * SAMPLES_PER_PROMPT // arguments.micro_batch,
        max_completion_length=shape.max_tokens,
        shuffle_dataset=False,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        loss_type="grpo",
        # What makes it fast: no reference model, no recomputation, a fused optimizer, and nothing written.
        beta=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    recorder = Recorder(arguments.folder / "metrics.jsonl")
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, attn_implementation="sdpa"),
        processing_class=AutoTokenizer.from_pretrained(arguments.model, padding_side="left"),
        train_dataset=Dataset.from_list([json.loads(line) for line in arguments.prompts_file.read_text().splitlines()]),
        reward_funcs=recorder.reward,
        args=config,
        callbacks=[recorder],
    ).train()


if __name__ == "__main__":
    main()
