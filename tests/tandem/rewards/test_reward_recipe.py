"""The recipe for adding a reward: examples/extending/reward.py, which no other file names."""

import json

import pytest

from tests.commands import ROOT, succeeded, write_lines

CASES = [  # response, label, reward, accuracy, format
    ("6 times 7 is <answer> 42 </answer>", 42, 1.0, 1, 1),
    ("<answer>\nparis\n</answer>", "Paris", 1.0, 1, 1),
    ("<answer>41</answer>", 42, 0.1, 0, 1),
    ("42", 42, 0.0, 0, 0),
    ("<answer>42</answer> or <answer>41</answer>", 42, 0.0, 0, 0),
]


def test_tandem_score_gives_the_examples_reward_and_its_parts(user):
    write_lines(user.folder / "rows.jsonl", [{"response": response, "label": label} for response, label, *_ in CASES])
    name = f"{ROOT}/examples/extending/reward.py:reward"
    output = succeeded(user.tandem("score", "rows.jsonl", "--reward.name", name, "--json")).stdout
    assert list(map(json.loads, output.splitlines())) == [
        {"reward": pytest.approx(reward), "parts": {"accuracy": accuracy, "format": formatted}}
        for _, _, reward, accuracy, formatted in CASES
    ]
