"""What the soaks and the long run train: a tiny model, numbered prompts, a random reward, and an agent."""

import asyncio
import json
import zlib
from pathlib import Path
from typing import Any

from tandem.sample import Sample

PROMPTS_PER_STEP = 3


def noise(sample: Sample) -> float:
    """Gives every step a gradient."""
    return zlib.crc32(sample.response_tokens.tobytes()) % 100 / 100


async def three_turns(talk: Any) -> None:
    for _ in range(2):
        await talk.generate(3)
        await asyncio.sleep(0.3)  # As a tool would, so that a fault finds episodes under way.
        talk.add("user", "Go on.")
    await talk.generate(3)


def prepare(folder: Path) -> dict[str, object]:
    """Writes a two-layer model with 400 tokens, and the prompts. Returns the settings."""
    import transformers

    from driver.prepare.hub import ModelSource

    origin = ModelSource.of("smollm2").fetch(weights=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(origin)
    tokenizer = tokenizer.train_new_from_iterator([tokenizer.chat_template, "Question 0123456789. Go on."], 400)
    sizes = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 400}
    transformers.set_seed(0)
    config = transformers.AutoConfig.from_pretrained(origin, **sizes, eos_token_id=tokenizer.eos_token_id)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model := folder / "model")
    tokenizer.save_pretrained(model)
    rows = ({"prompt": f"Question {number}.", "label": number} for number in range(20_000))
    (prompts := folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings: dict[str, object] = {"model": model, "data.train": prompts, "data.shuffle": False}
    settings |= {"reward.name": f"{__file__}:noise", "cluster.gpus_per_node": 0, "run.deterministic": True}
    settings |= {"rollout.bucket_mib": 0.1}  # So that a sync has a middle.
    return settings | {"rollout.prompts": PROMPTS_PER_STEP, "rollout.samples": 2, "rollout.max_tokens": 4}
