"""The built-in tool-use task: sums and products that are too hard without a calculator."""

import random
from typing import Any

NUM_TRAIN, NUM_HELD_OUT = 2048, 32
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Does arithmetic.",
        "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
    },
}


def questions(*, held_out: bool) -> list[dict[str, Any]]:
    problems = _problems(held_out)
    return [{"prompt": f"What is {text}?", "label": str(value), "tools": [CALCULATOR]} for text, value in problems]


def conversations(*, held_out: bool) -> list[dict[str, Any]]:
    """Returns the same questions for SFT, each with a tool call, its result and the answer."""

    def conversation(text: str, value: int) -> list[dict[str, Any]]:
        return [
            {"role": "user", "content": f"What is {text}?"},
            {"role": "assistant", "tool_calls": [{"name": "calculator", "arguments": {"expression": text}}]},
            {"role": "tool", "content": str(value)},
            {"role": "assistant", "content": f"It is {value}."},
        ]

    return [{"prompt": conversation(*problem), "tools": [CALCULATOR]} for problem in _problems(held_out)]


def _problems(held_out: bool) -> list[tuple[str, int]]:
    """Generates the same problems on every machine. No held-out problem is in the training set."""
    generator, values = random.Random(0), dict[str, int]()
    while len(values) < NUM_TRAIN + NUM_HELD_OUT:
        a, b, c = (generator.randrange(101, 1000) for _ in range(3))
        text, value = generator.choice([(f"{a} * {b}", a * b), (f"{a} * {b} + {c}", a * b + c)])
        values[text] = value
    return list(values.items())[NUM_TRAIN:] if held_out else list(values.items())[:NUM_TRAIN]
