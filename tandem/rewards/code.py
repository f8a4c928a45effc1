"""The `code` reward: 1 if the response's Python program passes all of the label's tests in a sandbox, or else 0."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from tandem.config.task import CodeConfig
from tandem.data.cells import as_object, from_text
from tandem.rewards.answers import response_of
from tandem.rewards.sandbox import Sandbox
from tandem.sample import Sample

FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)


@dataclass(frozen=True)
class CodeTest:
    code: str = ""
    """Python that runs after the program, and raises if the program is wrong."""
    input: str = ""
    output: str | None = None
    """What the program must print, if it is run as a script."""


class CodeReward:
    def __init__(self, settings: CodeConfig) -> None:
        """Raises InputError if there is no sandbox."""
        self._sandbox = Sandbox(settings)

    def score(self, sample: Sample) -> float:
        program = program_in(response_of(sample))
        for test in tests_of(sample.label, sample.metadata.get("entry_point")):
            printed = self._sandbox.run(program, test.code if test.output is None else None, test.input)
            if printed is None or (test.output is not None and _lines(printed) != _lines(test.output)):
                return 0.0
        return 1.0


def program_in(response: str) -> str:
    """Returns the last fenced block of Python, or else the whole response."""
    blocks = [each.partition("\n") for each in FENCE.split(response)[1::2]]
    programs = [text for language, _, text in blocks if language.strip().lower() in ("python", "python3", "py")]
    return (programs or [text for language, _, text in blocks if not language.strip()] or [response])[-1]


def tests_of(label: Any, entry_point: str | None = None) -> list[CodeTest]:
    """Reads a label in one of the forms that docs/rewards.md lists. Raises ValueError for any other."""
    if isinstance(label, str) and label.lstrip().startswith("["):
        label = from_text(label)
    match as_object(label) or label:
        case {"fn_name": str(name)} if name:
            raise ValueError("can't call `fn_name`. Write such tests as `assert` statements")
        case {"inputs": list(inputs), "outputs": list(outputs)} if len(inputs) == len(outputs):
            pairs = list(zip(inputs, outputs, strict=True))
        case [{"input": _, "output": _}, *_] as cases:
            pairs = [(each.get("input"), each.get("output")) if isinstance(each, dict) else (None, 0) for each in cases]
        case [str(), *_] as lines if all(isinstance(each, str) for each in lines):
            return tests_of("\n".join(["", *lines, "pass"]), entry_point)
        case str(code) if re.search(r"assert|raise", code):
            return [CodeTest(_with_calls(code, entry_point))]
        case _:
            pairs = []
    if not pairs or not all(isinstance(text, str) for pair in pairs for text in pair):
        raise ValueError(f"needs tests with `assert`, or inputs and outputs, as the label, but got {label!r:.60}")
    return [CodeTest(input=given, output=wanted) for given, wanted in pairs]


def _with_calls(code: str, entry_point: str | None) -> str:
    """Calls `check` and each `test...` function. Tests that are only defined would pass every program."""
    try:
        compile(code, "the tests", "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ValueError(f"needs tests in Python, and these have an error: {error}") from None
    body = [
        each for each in ast.parse(code).body if not (isinstance(each, ast.If) and "__name__" in ast.dump(each.test))
    ]
    used, calls = {node.id for each in body for node in ast.walk(each) if isinstance(node, ast.Name)}, []
    for each in body:
        if not isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or each.name in used:
            continue
        if each.name == "check" and not entry_point:
            raise ValueError("can't call `check` without the function's name in the column `entry_point`")
        if each.name.lower().startswith("test") and (not isinstance(each, ast.FunctionDef) or each.args.args):
            raise ValueError(
                f"can't run {each.name}. Write tests as `assert` statements, or functions without arguments"
            )
        calls += (
            [f"check({entry_point})"] if each.name == "check" else [f"{each.name}()"] * each.name.startswith("test")
        )
    if not calls and not any(
        isinstance(node, ast.Call | ast.Assert) for each in body if not hasattr(each, "name") for node in ast.walk(each)
    ):
        raise ValueError("needs tests that run, and these are only defined")
    return "\n".join([code, *calls])


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
