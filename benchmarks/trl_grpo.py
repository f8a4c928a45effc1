"""The peer: TRL's GRPOTrainer, set up for speed. It writes metrics as Tandem does."""

import argparse
import json
import statistics
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from actors.compute import cpu_matmul
from benchmarks import six_turns
from benchmarks.shapes import EVAL_EVERY, GOAL, LEARNING_RATE, SAMPLES_PER_PROMPT, SHAPES
from tandem.rewards.builtin import first_number
from tandem.run import metrics
from tandem.sample import Sample

FOR_SPEED: dict[str, Any] = {
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "dataloader_pin_memory": False,
}
FOR_SPEED |= {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}


def read_rows(file: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def rewards_of(responses: list[str], labels: list[str]) -> list[float]:
    samples = (SimpleNamespace(response=text, label=own) for text, own in zip(responses, labels, strict=True))
    return [first_number(cast(Sample, sample)) for sample in samples]


class Recorder(TrainerCallback):
    def __init__(self, path: Path, held_out: list[dict[str, str]], max_tokens: int) -> None:
        self._path, self._held_out, self._max_tokens, self._line = path, held_out, max_tokens, dict[str, float]()

    def reward(
        self, completions: list[Any], completion_ids: list[list[int]], label: list[str], **_: Any
    ) -> list[float]:
        rewards = rewards_of([each if isinstance(each, str) else each[-1]["content"] for each in completions], label)
        self._line = {"reward": statistics.fmean(rewards), "response_tokens": sum(map(len, completion_ids))}
        return rewards

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.time()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, processing_class: Any, **__: Any) -> None:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        step, end = state.global_step, time.time()
        metrics.append(self._path, {"step": step, **self._line, "step_seconds": end - self._start, "time": end})
        if self._held_out and step % EVAL_EVERY == 0:
            accuracy, now = self._accuracy(model, processing_class), time.time()
            metrics.append(
                self._path, {"step": step, "eval/accuracy": accuracy, "eval/seconds": now - end, "time": now}
            )
            control.should_training_stop |= accuracy >= GOAL

    def _accuracy(self, model: Any, tokenizer: Any) -> float:
        inputs = tokenizer([row["prompt"] for row in self._held_out], padding=True, return_tensors="pt")
        output = model.eval().generate(**inputs, max_new_tokens=self._max_tokens, do_sample=False, use_cache=True)
        model.train()
        responses = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return statistics.fmean(rewards_of(responses, [row["label"] for row in self._held_out]))


def config_of(arguments: argparse.Namespace) -> GRPOConfig:
    shape, learns = SHAPES[arguments.shape], bool(arguments.held_out)
    settings = {
        "output_dir": str(arguments.folder),
        "max_steps": arguments.steps,
        "num_generations": SAMPLES_PER_PROMPT,
        "per_device_train_batch_size": arguments.micro_batch,
        "gradient_accumulation_steps": shape.prompts * SAMPLES_PER_PROMPT // arguments.micro_batch,
        "max_completion_length": shape.max_tokens,
        "generation_kwargs": None if learns else {"min_new_tokens": shape.max_tokens},
        "shuffle_dataset": learns,
        "seed": arguments.seed,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "loss_type": "grpo",
        "use_cpu": arguments.device == "cpu",
        "bf16": arguments.dtype == "bfloat16",
        "beta": 0.0,  # No reference model.
    }
    if shape.is_agent:
        settings["max_tool_calling_iterations"] = six_turns.TURNS - 1
        settings["generation_kwargs"] = dict.fromkeys(("min_new_tokens", "max_new_tokens"), six_turns.TURN_TOKENS)
    return GRPOConfig(**settings | FOR_SPEED | arguments.options)


def call_the_tool_in_every_turn(tokenizer: Any) -> None:
    """So small a model writes no call, and its template shows none. TRL's loop itself stays as it is."""

    def parse(_: Any, ids: list[int], **__: Any) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": "search", "arguments": {}}}
        return {"role": "assistant", "content": tokenizer.decode(ids), "tool_calls": [call]}

    def with_end_token(trainer: Any, messages: Any, suffix: Any = GRPOTrainer._get_tool_suffix_ids) -> list[int]:
        return [tokenizer.eos_token_id, *suffix(trainer, messages)]  # The turn was cut off, so it has none.

    tokenizer.response_template = {}
    vars(grpo_trainer).update(parse_response=parse, supports_tool_calling=lambda _: True)
    cast(Any, GRPOTrainer)._get_tool_suffix_ids = with_end_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--shape"):
        parser.add_argument(flag, required=True)
    for flag in ("--prompts-file", "--folder"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--steps", "--micro-batch"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--kernel", choices=["stock", "Tandem's"], required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lora", type=int, default=0)
    parser.add_argument("--options", type=json.loads, default={})
    parser.add_argument("--held-out", type=Path, help="train until the goal; without it, all responses are full length")
    arguments = parser.parse_args()
    if arguments.kernel != "stock":
        cpu_matmul.install()

    held_out = read_rows(arguments.held_out) if arguments.held_out else []
    recorder = Recorder(arguments.folder / "metrics.jsonl", held_out, SHAPES[arguments.shape].max_tokens)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    if is_agent := SHAPES[arguments.shape].is_agent:
        call_the_tool_in_every_turn(tokenizer)
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype, attn_implementation="sdpa"),
        processing_class=tokenizer,
        tools=[six_turns.search] if is_agent else None,
        train_dataset=Dataset.from_list(read_rows(arguments.prompts_file)),
        reward_funcs=recorder.reward,
        args=config_of(arguments),
        callbacks=[recorder],
        peft_config=LoraConfig(r=arguments.lora, lora_alpha=32, target_modules="all-linear")
        if arguments.lora
        else None,
    ).train()


if __name__ == "__main__":
    main()
