"""The `code` reward, in real bubblewrap."""

import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tandem.config.task import CodeConfig
from tandem.rewards.code import CodeReward, tests_of
from tandem.rewards.sandbox import HARNESS
from tandem.system.errors import InputError
from tests.tiny import sample

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(0, 0) == 0"]
SUMS = {"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10"]}
PRINTS = "print(sum(map(int, input().split())))\n"
tests_of.__test__ = False


@pytest.fixture(scope="module")
def score():
    reward = CodeReward(CodeConfig(seconds=1))
    return lambda text, label=ASSERTS, **metadata: reward.score(sample(text=text, label=label, metadata=metadata))


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (ADD, ASSERTS, 1),
        (f"```python\nwrong\n```\nOr:\n```python\n{ADD}```\nIt prints:\n```\n3\n```", "\n".join(ASSERTS), 1),
        (f"{ADD}if __name__ == '__main__':\n    input()", json.dumps(ASSERTS), 1),
        (f"import numpy, threading\nthreading.Thread().start()\n{ADD}print('é', end='')", ASSERTS, 1),
        (ADD.replace("+", "*"), ASSERTS, 0),
        ("I can't.", ASSERTS, 0),
        (PRINTS, SUMS, 1),
        (f"import sys\n{PRINTS}print('noise', file=sys.stderr)\nsys.exit(0)", json.dumps(SUMS), 1),
        (PRINTS, [{"input": "1 2", "output": "3"}], 1),
        ("print(3)", SUMS, 0),
        (f"{PRINTS}1 / 0", SUMS, 0),
    ],
)
def test_a_program_scores_1_if_it_passes_all_tests(response, label, expected, score):
    assert score(response, label) == expected


def test_humanevals_check_is_called(score):
    label = "def check(candidate):\n    assert candidate(1, 2) == 3"
    assert [score(each, label, entry_point="add") for each in (ADD, ADD.replace("+", "*"))] == [1, 0]


def test_test_functions_are_called_even_under_a_main_guard(score):
    label = "def test_add():\n    assert add(1, 2) == 3\nif __name__ == '__main__':\n    test_add()"
    assert [score(each, label) for each in (ADD, ADD.replace("+", "*"))] == [1, 0]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point"),
        ("import unittest\nclass TestAdd(unittest.TestCase):\n    def test(self): assert 0", "can't run TestAdd"),
        ("def verify():\n    assert add(1, 2) == 3", "only defined"),
    ],
)
def test_tests_that_would_never_run_are_refused(label, message):
    with pytest.raises(ValueError, match=message):
        tests_of(label)


@pytest.mark.parametrize(
    "trouble",
    [
        "while True: pass",
        "import time; time.sleep(600)",
        "import os\nwhile True: os.fork()",
        "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass",
        "hoard = bytearray(10 * 10**9)",
        "exit(0)",
        "import os; os._exit(0)",
        "while True: print('x' * 999)",
        "for n in range(99): open(f'f{n}', 'wb').write(bytes(2**26))",
    ],
)
def test_a_program_over_a_limit_or_that_exits_scores_0_and_leaves_no_process(trouble, score):
    assert (score(ADD + trouble), score(ADD)) == (0, 1)
    assert [
        each for each in psutil.process_iter(["cmdline"]) if HARNESS.read_text() in (each.info["cmdline"] or ())
    ] == []


def test_the_limit_on_processes_is_the_one_that_is_set(score):
    starts = "import subprocess\nheld = [subprocess.Popen(['sleep', '9'], stdout=-3) for _ in range({})]\n" + ADD
    assert [score(starts.format(number)) for number in (12, 20)] == [1, 0]


def test_a_program_sees_no_file_secret_process_or_network(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "made-up")
    reward = CodeReward(CodeConfig())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        checks = [
            "import glob, os, socket, sys",
            f"assert not any(map(os.path.exists, {[str(tmp_path), __file__, '/etc/passwd']}))",
            "assert 'JUDGE_TOKEN' not in os.environ and len(glob.glob('/proc/[0-9]*')) == 2 and os.getuid()",
            f"assert socket.socket().connect_ex({listener.getsockname()})",
            "assert not any(os.access(each, os.W_OK) for each in ['/', '/dev', *sys.path])",
        ]
        assert [reward.score(sample(text="pass", label=[checks[0], each])) for each in checks[1:]] == [1] * 4


def test_without_a_sandbox_it_refuses_unless_a_runner_is_named(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(InputError, match=r"bubblewrap, which is not installed.*code\.runner"):
        CodeReward(CodeConfig())
    with pytest.raises(InputError, match="doesn't work here: It is broken"):
        CodeReward(CodeConfig(runner=["/bin/sh", "-c", "echo It is broken"]))
    monkeypatch.undo()
    runner = subprocess.list2cmdline(["bwrap", "--dev-bind", "/", "/", "--unshare-net", sys.executable])
    assert CodeReward(CodeConfig(runner=runner)).score(sample(text=ADD, label=ASSERTS)) == 1


@pytest.mark.parametrize(
    "label", [None, 4, "4", [], "assert (", {"inputs": ["1"], "outputs": []}, SUMS | {"fn_name": "f"}]
)
def test_a_label_that_is_no_test_is_refused(label):
    with pytest.raises(ValueError, match=r"needs tests|fn_name"):
        tests_of(label)
