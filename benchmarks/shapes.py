"""The shapes of a step. Without an agent, prompts are already ChatML, so that both systems get the same tokens."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from benchmarks import six_turns
from tandem.data.builtin.lookup import PREFILL, THINGS, lookup_rows, pair_rows

NAMES = ("Amy", "Ann", "Ben", "Bob", "Dan", "Eva", "Joe", "Kim", "Max", "Sam", "Sue", "Tom")
SAMPLES_PER_PROMPT = 8
PAIRS_PER_STEP = 16
LEARNING_RATE = 3e-5
GOAL, EVAL_EVERY = 0.75, 2
"""Of held-out accuracy on the short shape, and the steps between two looks at it."""


@dataclass(frozen=True)
class StepShape:
    prompts: int
    max_tokens: int
    steps: int
    trl_micro_batches: tuple[int, ...]
    """TRL runs with each, and its best counts."""
    is_agent: bool = False

    def settings(self, prompts: Path) -> dict[str, object]:
        """Tandem's."""
        settings: dict[str, object] = {"data.train": prompts, "checkpoint.every": 0}
        settings |= {"rollout.agent": f"{six_turns.__file__}:agent"} if self.is_agent else {"data.chat_template": False}
        settings |= {"rollout.prompts": self.prompts, "rollout.samples": SAMPLES_PER_PROMPT}
        return settings | {"rollout.max_tokens": self.max_tokens, "optimizer.lr": LEARNING_RATE}


SHAPES = {
    "short": StepShape(prompts=4, max_tokens=8, steps=12, trl_micro_batches=(16, 32)),
    "long-prompts": StepShape(prompts=4, max_tokens=64, steps=3, trl_micro_batches=(8,)),
    "long-answers": StepShape(prompts=2, max_tokens=160, steps=3, trl_micro_batches=(8,)),
    "agent": StepShape(prompts=2, max_tokens=400, steps=3, trl_micro_batches=(8,), is_agent=True),
}


def write_prompts(shape: str, path: Path, gsm8k: Path | None = None, *, held_out: bool = False) -> Path:
    if shape == "short":
        rows = [(row["prompt"][0]["content"], PREFILL, row["label"]) for row in lookup_rows(held_out=held_out)]
    elif shape in ("long-prompts", "agent"):
        rows = [_notes(random.Random(seed)) for seed in range(64)]
    else:
        rows = [(row["question"], "", row["answer"].rpartition("####")[2].strip()) for row in _gsm8k(gsm8k)[:64]]
    with path.open("w") as file:
        for question, prefill, label in rows:
            prompt: object = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{prefill}"
            prompt = [{"role": "user", "content": question}] if SHAPES[shape].is_agent else prompt
            print(json.dumps({"prompt": prompt, "label": label}), file=file)
    return path


def write_pairs(shape: str, path: Path) -> Path:
    """The replies are one sentence each, and differ in a number."""
    rows = pair_rows(held_out=False)
    if shape == "long-prompts":
        notes = [_notes(random.Random(seed)) for seed in range(128)]
        reply = "According to the notes, the number is {}.".format
        rows = [{"prompt": text, "chosen": reply(n), "rejected": reply(int(n) + 7)} for text, _, n in notes]
    prompt = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    path.write_text("".join(json.dumps(row | {"prompt": prompt(row["prompt"])}) + "\n" for row in rows))
    return path


def _notes(generator: random.Random) -> tuple[str, str, str]:
    facts = [(name, generator.randint(10, 99), generator.choice(THINGS)) for name in generator.sample(NAMES, 9)]
    notes = " ".join(f"{name} went out and bought {number} {thing}." for name, number, thing in facts)
    name, number, thing = generator.choice(facts)
    question = f"How many {thing} did {name} buy? Reply in one short sentence."
    return f"Read the notes and answer the question. {notes} {question}", "", str(number)


def _gsm8k(path: Path | None) -> list[dict[str, str]]:
    """GSM8K (Cobbe et al., OpenAI, MIT licence), from its JSON Lines file or from the Hub."""
    if path:
        return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    import pyarrow.parquet as pq
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("openai/gsm8k", "main/train-00000-of-00001.parquet", repo_type="dataset")
    return pq.read_table(file).to_pylist()
