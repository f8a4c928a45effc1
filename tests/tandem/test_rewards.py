import asyncio
import os

import pytest

from tandem.config.schema import RewardConfig
from tandem.errors import InputError
from tandem.rewards.builtin import first_number
from tandem.rewards.pool import RewardError, RewardPool, check_reward
from tests.tiny import sample

REWARDS = """
import asyncio, os, time

def moody(sample):
    print("noise on standard output")
    match sample.response:
        case "raise": return 1 / 0
        case "hang": os.fork(), time.sleep(600)
        case "crash": os._exit(1)
        case "nan": return float("nan")
        case "none": return None
    return len(sample.response_tokens) + sample.label + sample.metadata["bonus"]

async def later(sample):
    await asyncio.sleep(0)
    return sample.finish_reason == "stop"

def two(args, sample): ...
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


def scores(reward, texts):
    async def score_all():
        pool, results = RewardPool(reward), []
        for text in texts:
            try:
                results.append(await pool.score(sample(response=[1, 2], text=text, label=10, metadata={"bonus": 0.5})))
            except RewardError as error:
                results.append(str(error))
        await pool.close()
        return results

    return asyncio.run(score_all())


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (" 4.", "4", 1),
        ("3 or 4", "4", 0),
        ("four", "4", 0),
        ("0", 0, 1),
        ("0.50", 0.5, 1),
        ("it is .5", "0.5", 1),
        ("$1,250.00", "1250", 1),
        ("1250", "1,250", 1),
        ("1,2500", "1", 1),
        ("is -3", "-3", 1),
        ("is -3", "3", 0),
        ("GPT-3", "3", 1),
        ("9007199254740992", 9007199254740993, 0),
    ],
)
def test_first_number(response, label, expected):
    assert first_number(sample(text=response, label=label)) == expected


def test_a_users_function_may_be_async_and_in_a_module(file):
    assert scores(RewardConfig(name="mine:later", path=file.parent), [""]) == [1.0]


def test_a_failure_costs_one_sample_and_says_why(file):
    reward = RewardConfig(name=f"{file}:moody", workers=1, timeout_seconds=2)
    raised, hung, crashed, nan, none, fine = scores(reward, ["raise", "hang", "crash", "nan", "none", "fine"])
    assert f'{file}", line 7' in raised
    assert "ZeroDivisionError" in raised
    assert ("no answer in 2 seconds" in hung, "died" in crashed, "nan" in nan, "None" in none) == (True,) * 4
    assert fine == 12.5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("frist_number", "Did you mean first_number"),
        ("{file}:mody", "Did you mean moody"),
        ("{file}:two", "one argument"),
        ("{file}x.py:f", "does not exist"),
        ("no_such_package.rewards:f", "No module named 'no_such_package'"),
    ],
)
def test_a_reward_that_cannot_work_is_named(name, message, file):
    with pytest.raises(InputError, match=message):
        check_reward(RewardConfig(name=name.format(file=file)), os.environ)


def test_a_rewards_identity_follows_its_code_and_not_its_place(file):
    moved = file.with_name("moved.py")
    moved.write_text(REWARDS)
    before, elsewhere = (check_reward(RewardConfig(name=f"{path}:moody"), os.environ) for path in (file, moved))
    file.write_text(REWARDS.replace("+ sample.label", "- sample.label"))
    assert before == elsewhere != check_reward(RewardConfig(name=f"{file}:moody"), os.environ)
