"""A reward for a right answer in the right format. Use it with `--reward.name examples/extending/reward.py:reward`."""

import re

from tandem.sample import Sample

ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)


def reward(sample: Sample) -> dict[str, float]:
    """Gives 0.1 for exactly one <answer>...</answer>, and 0.9 more if it holds the label."""
    answers = ANSWER.findall(sample.response)
    formatted = len(answers) == 1  # Otherwise the model could learn to list every guess.
    correct = formatted and answers[0].strip().casefold() == str(sample.label).strip().casefold()
    # `reward` is trained on. The other entries are only logged, as `accuracy` and `reward/format`.
    return {"reward": 0.9 * correct + 0.1 * formatted, "accuracy": float(correct), "format": float(formatted)}
