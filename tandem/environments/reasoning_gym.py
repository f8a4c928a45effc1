"""reasoning-gym's generated questions as rows, and its own scoring as a reward."""

import ast
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from reasoning_gym.factory import DATASETS, create_dataset
from reasoning_gym.utils import extract_answer

from tandem.chat.tool_calls import split_reasoning
from tandem.environments.listing import Item, Items
from tandem.rewards.answers import response_of
from tandem.sample import Sample
from tandem.system.errors import InputError, did_you_mean

INSTRUCTION = "Put your final answer, and nothing else, between <answer> and </answer>."
DATASET_SIZE = 500
MAX_REPEATS = 1000
"""After this many known questions in a row, a task is taken to have no more."""
EVAL_TASKS = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
SYMPY_TASKS = {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
"""The scorers of both run the answer as Python, through `eval` or through SymPy's parser."""
FORMULA = re.compile(r"[\w\s+*/^().,!-]*", re.ASCII)
MATH_NAME = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|cbrt|pi|Abs|abs|Rational|Integral")


def items(name: str, options: dict[str, Any]) -> Items:
    if name not in DATASETS:
        hint = did_you_mean(name, DATASETS) or f" It has {', '.join(sorted(DATASETS))}."
        raise InputError(f"reasoning-gym has no task {name!r}.{hint}")
    known = [each.name for each in dataclasses.fields(DATASETS[name][1]) if each.name not in ("seed", "size")]
    if unknown := sorted(options.keys() - known):
        raise InputError(f"{name} has no option {unknown[0]!r}. Its options are: {', '.join(known) or 'none'}.")
    try:
        _scorer(name, json.dumps(options))
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"{name} refuses these options: {error}") from None
    return Items(_distinct(_entries(name, options), {"task": name, "options": json.dumps(options)}), is_endless=True)


def score(sample: Sample) -> float:
    """Scores only what is between the tags, since the package gives a part of the credit to text around an answer."""
    facts, text = sample.metadata["reasoning_gym"], split_reasoning(response_of(sample)).content
    prefilled = "<answer>" * sample.prompt.rstrip().endswith("<answer>")
    answer = extract_answer(prefilled + text.partition("<think>")[0])
    if answer is None or not _is_harmless(answer, facts["task"]):
        return 0
    score_answer, entry = _scorer(facts["task"], facts["options"]), ast.literal_eval(facts["entry"])
    try:
        return score_answer(answer, entry)
    except Exception:  # Some scorers raise on an answer of the wrong shape. Leaving it out would never punish it.
        return 0


def _is_harmless(answer: str, task: str) -> bool:
    """An answer that will be run may be only a formula or a literal, or something that calls nothing."""
    if task in SYMPY_TASKS:
        return bool(FORMULA.fullmatch(answer)) and all(map(MATH_NAME.fullmatch, re.findall("[A-Za-z_]{2,}", answer)))
    if task in EVAL_TASKS and "(" in answer:
        try:
            ast.literal_eval(answer)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return False
    return True


@cache
def _scorer(name: str, options: str) -> Any:
    return create_dataset(name, seed=0, **json.loads(options)).score_answer


def _entries(name: str, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Some tasks end at their size. Item 1 of seed 0 is mostly item 0 of seed 1, so the seeds are a size apart."""
    for seed in itertools.count(0, DATASET_SIZE):
        dataset = create_dataset(name, seed=seed, size=DATASET_SIZE, **options)
        yield dataset[0]
        with suppress(IndexError):  # word_ladder gives up on a seed that way.
            yield from map(dataset.__getitem__, range(1, DATASET_SIZE))


def _distinct(entries: Iterator[dict[str, Any]], facts: dict[str, str]) -> Iterator[Item]:
    seen, num_repeats = set[str](), 0
    for entry in entries:
        if (question := entry["question"]) not in seen:
            seen.add(question)
            row = {"prompt": f"{question.strip()}\n\n{INSTRUCTION}", "label": entry["answer"]}
            yield question, row | {"reasoning_gym": facts | {"entry": repr(_literal(entry))}}
            num_repeats = 0
        elif (num_repeats := num_repeats + 1) == MAX_REPEATS:
            return


def _literal(value: Any) -> Any:
    """An entry is stored as a Python literal. JSON would turn tuples into lists, and then no ARC answer is right."""
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_literal, value))
    return json.loads(json.dumps(value, default=str), parse_constant=str)
