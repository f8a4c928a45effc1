"""The built-in task: read one of three counts back. A 135M model learns it in minutes on a CPU."""

import random
import re
from typing import Any

THINGS = ("books", "cars", "cats", "coins", "cups", "dogs", "eggs", "hats", "keys", "pens")
NUM_TRAIN, NUM_HELD_OUT = 512, 128

PREFILL = "The answer is"
"""Each reply starts with this. Without it a small model mostly learns to be brief, not to look things up."""


def lookup_rows(*, held_out: bool) -> list[dict[str, Any]]:
    """Generates the same rows on every machine. No held-out question is in the training set."""
    generator = random.Random(0)
    answers: dict[str, int] = {}
    while len(answers) < NUM_TRAIN + NUM_HELD_OUT:
        counts = dict(zip(generator.sample(THINGS, 3), generator.sample(range(2, 10), 3), strict=True))
        asked = generator.choice(list(counts))
        listing = ", ".join(f"{number} {thing}" for thing, number in counts.items())
        answers[f"{listing}. How many {asked}?"] = counts[asked]
    reply = {"role": "assistant", "content": PREFILL}
    rows = [{"prompt": [{"role": "user", "content": text}, reply], "label": str(n)} for text, n in answers.items()]
    return rows[NUM_TRAIN:] if held_out else rows[:NUM_TRAIN]


def pair_rows(*, held_out: bool) -> list[dict[str, Any]]:
    """Returns the same questions for DPO. The rejected reply has the count of one of the other two things."""
    generator, rows = random.Random(1), []
    for row in lookup_rows(held_out=held_out):
        question = row["prompt"][0]["content"]
        wrong = generator.choice([each for each in re.findall(r"\d", question) if each != row["label"]])
        rows.append({"prompt": question, "chosen": f"{PREFILL} {row['label']}.", "rejected": f"{PREFILL} {wrong}."})
    return rows
