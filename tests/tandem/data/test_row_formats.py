"""Rows in the forms that other trainers document, and as pandas and `datasets` save them."""

import json
from itertools import groupby, islice

import datasets
import pandas as pd
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.data.cells import from_text
from tandem.system.errors import InputError
from tests.commands import write_lines
from tests.prompting import mixture_of, prompts_of


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


S, Q, A = says("system", "S"), says("user", "Q"), says("assistant", "A")
Q2, A2, RESULT = says("user", "Q2"), says("assistant", "A2"), says("tool", "R")
ADD = tool("add", a={"type": "number"})
CALL = '{"name": "add", "arguments": {"a": 1}}'
WRITTEN = f"<tool_call>{CALL}</tool_call>"
MESSAGES, ALPACA = {"prompt_key": "messages"}, {"prompt_key": "instruction", "label_key": "output"}
SHAREGPT, COMPLETION = {"prompt_key": "conversations"}, {"label_key": "completion"}
OPENAI = says(
    "assistant", None, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
)
USED = [Q, says("assistant", WRITTEN), RESULT, A]

SFT = {  # The row, its settings, the conversation that it means, and the turns that its tool trains on.
    "TRL messages": ({"messages": [S, Q, A, Q2, A2]}, MESSAGES, [S, Q, A, Q2, A2], ["A", "A2"]),
    "TRL completion": ({"prompt": [Q, A, Q2], "completion": [A2]}, COMPLETION, [Q, A, Q2, A2], ["A2"]),
    "a reply in JSON": (
        {"prompt": '[{"value": 1}]', "completion": '[{"from": "Rome"}]'},
        COMPLETION,
        [says("user", '[{"value": 1}]'), says("assistant", '[{"from": "Rome"}]')],
        ['[{"from": "Rome"}]'],
    ),
    "TRL, in cells": ({"prompt": repr([Q]), "completion": json.dumps([A])}, COMPLETION, [Q, A], ["A"]),
    "TRL tools": ({"messages": [Q, OPENAI, RESULT, A]}, MESSAGES, USED, [WRITTEN, "A"]),
    "Alpaca": (
        {"instruction": "Q2", "input": "I", "output": "A2", "system": "S", "history": [["Q", "A"]]},
        ALPACA,
        [S, Q, A, says("user", "Q2\nI"), A2],
        ["A", "A2"],
    ),
    "Alpaca, blanks": ({"instruction": "Q", "input": "", "output": "A", "system": None}, ALPACA, [Q, A], ["A"]),
    "ShareGPT": (
        {"conversations": shared(("human", "Q"), ("function_call", CALL), ("observation", "R"), ("gpt", "A"))}
        | {"system": "S"},
        SHAREGPT,
        [S, *USED],
        [WRITTEN, "A"],
    ),
    "ShareGPT, thoughts": (
        {"conversations": shared(("human", "Q"), ("function_call", f"<think>\nT\n</think>\n\n{CALL}"))},
        SHAREGPT,
        [Q, says("assistant", f"<think>\nT\n</think>\n\n{WRITTEN}")],
        [f"<think>\nT\n</think>\n\n{WRITTEN}"],
    ),
    "ShareGPT, own system": (
        {"conversations": shared(("system", "S"), ("human", "Q"), ("gpt", "A")), "system": "Other"},
        SHAREGPT,
        [S, Q, A],
        ["A"],
    ),
    "ms-swift loss": ({"messages": [Q, A | {"loss": False}, Q2, A2]}, MESSAGES, [Q, A, Q2, A2], ["A2"]),
    "ms-swift pairs": (
        {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}, {"human": "Q2", "assistant": "A2"}]},
        {"prompt_key": "conversation"},
        [S, Q, A, Q2, A2],
        ["A", "A2"],
    ),
    "ms-swift query": (
        {"query": "Q2", "response": "A2", "history": [["Q", "A"]]},
        {"prompt_key": "query", "label_key": "response"},
        [Q, A, Q2, A2],
        ["A", "A2"],
    ),
    "ms-swift agent": (
        {"messages": [Q, A2, *[says("tool_call", CALL)] * 2, says("tool_response", "R"), A]},
        MESSAGES,
        [Q, says("assistant", f"A2\n{WRITTEN}\n{WRITTEN}"), RESULT, A],
        [f"A2\n{WRITTEN}\n{WRITTEN}", "A"],
    ),
    "slime": ({"messages": [Q, A | {"step_loss_mask": 0}, Q2, A2]}, MESSAGES, [Q, A, Q2, A2], ["A2"]),
    "thoughts": (
        {"messages": [Q, A | {"reasoning_content": "T"}]},
        MESSAGES,
        [Q, says("assistant", "<think>\nT\n</think>\n\nA")],
        ["<think>\nT\n</think>\n\nA"],
    ),
}


@pytest.mark.parametrize("name", SFT)
def test_sft_trains_on_what_the_rows_own_tool_would(tmp_path, qwen, name):
    row, keys, meant, trained = SFT[name]
    ours = prompts_of([row], tmp_path, qwen, response_tokens=0, **keys)[0]
    theirs = transformers.AutoTokenizer.from_pretrained(qwen)
    assert ours.tokens.tolist() == theirs.apply_chat_template(meant)["input_ids"]
    runs = groupby(zip(ours.mask, ours.tokens.tolist(), strict=True), lambda pair: pair[0])
    found = [theirs.decode([token for _, token in run]) for is_trained, run in runs if is_trained]
    assert found == [f"{each}<|im_end|>" for each in trained]


def test_trls_text_is_joined_without_a_template(tmp_path, qwen):
    row = {"prompt": "The sky is", "completion": " blue."}
    ours = prompts_of([row], tmp_path, qwen, response_tokens=0, chat_template=False, **COMPLETION)[0]
    theirs = transformers.AutoTokenizer.from_pretrained(qwen)
    assert ours.tokens.tolist() == theirs.encode(f"The sky is blue.{theirs.eos_token}")
    assert theirs.decode(ours.tokens[ours.mask]) == f" blue.{theirs.eos_token}"


def test_tools_and_template_options_are_found_where_each_tool_has_them(tmp_path, qwen):
    rows = [
        {"messages": [Q, A], "tools": json.dumps([ADD]), "enable_thinking": False},
        {"messages": [Q, A], "metadata": {"tools": [ADD]}, "chat_template_kwargs": {"enable_thinking": False}},
    ]
    found = prompts_of(rows, tmp_path, qwen, response_tokens=0, **MESSAGES).rows
    assert [(row.tools, row.options) for row in found] == [([ADD], {"enable_thinking": False})] * 2
    verl = {"prompt": [Q], "data_source": "x", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 0}}
    row = prompts_of([verl], tmp_path, qwen, label_key="reward_model.ground_truth")[0].row
    assert (row.prompt, row.label, row.metadata["extra_info"]) == ([Q], "4", {"index": 0})


@pytest.mark.parametrize(
    ("row", "keys", "named"),
    [
        ({"prompt": [Q, A], "images": ["a.png"]}, {}, "takes no images.*--data.ignore"),
        ({"prompt": [Q, A], "image": {"path": "a"}}, {}, "takes no images"),
        ({"prompt": [Q, A], "videos": ["a.mp4"]}, {}, "'videos' holds video or sound.*--data.ignore videos"),
        ({"prompt": [says("user", [{"type": "audio"}]), A]}, {}, "isn't text or an image, of type 'audio'"),
        ({"prompt": [Q, A], "kto_tag": False}, {}, "'kto_tag' marks the reply as a bad one"),
        ({"prompt": [Q, A], "label": False}, {"label_key": "label"}, "'label' marks the reply as a bad one"),
        ({"prompt": "Q", "completion": "A", "label": True}, {"label_key": "label"}, "as for KTO"),
        ({"prompt": [Q, A, Q2], "completion": [A2]}, {}, "--data.label_key completion"),
        ({"prompt": [Q, A | {"loss_scale": 2}]}, {}, "`loss_scale` 2"),
        ({"prompt": [Q, A], "completion_mask": [0, 1]}, {}, "'completion_mask' weighs tokens"),
        ({"prompt": [Q], "chosen": [A], "rejected": [A2]}, {}, "no reply for SFT"),
        ({"text": "Q"}, {"prompt_key": "text"}, "no reply for SFT"),
        ({"prompt": "Q", "label": "A", "history": "old"}, {"label_key": "label"}, "'history' should be pairs"),
    ],
)
def test_what_cant_be_followed_is_named(tmp_path, qwen, row, keys, named):
    with pytest.raises(InputError, match=f"line 1: .*{named}"):
        prompts_of([row], tmp_path, qwen, response_tokens=0, **keys)[0]


def test_an_ignored_column_is_only_metadata(tmp_path, qwen):
    row = {"prompt": "Q", "system": "linux", "images": ["a.png"], "image": "python:3.12", "input": "I"}
    prompt = prompts_of([row], tmp_path, qwen, ignore="system,images")[0]
    assert prompt.messages == [Q]
    assert prompt.row.metadata["system"] == "linux"


def asks(name, **arguments):
    return says("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


LOOK = tool("look", ["city"], city={"type": "string"}, unit={"type": "string", "default": None})
FIND = tool("find", ["unit"], unit={"type": "string"})
TABLES = {
    "text": [{"prompt": 'It\'s "2, 2"\n+ é?', "label": "4"}, {"prompt": "[1] or {2}", "label": "a b"}],
    "lists": [{"prompt": [S, Q], "label": ["a b", "it's"]}, {"prompt": [Q], "label": ["c"], "system": "S"}],
    "objects": [{"prompt": "Q", "label": {"x": ["1", "2"]}}, {"prompt": "Q2", "label": {"x": ["3"]}}],
    "tools": [
        {"prompt": [Q, asks("add", a=1), RESULT], "label": "x", "tools": [ADD, LOOK]},
        {"prompt": [Q, asks("look", city="Rome", unit=None), RESULT], "label": "y", "tools": [LOOK, FIND]},
        {"prompt": [Q], "label": "z"},
    ],
}


def by_pandas(source, target):
    read = {".jsonl": lambda: pd.read_json(source, lines=True, dtype=False), ".csv": lambda: pd.read_csv(source)}
    frame = read.get(source.suffix, lambda: pd.read_parquet(source))()
    {
        ".jsonl": lambda: frame.to_json(target, orient="records", lines=True),
        ".json": lambda: frame.to_json(target),
        ".csv": lambda: frame.to_csv(target),
        ".tsv": lambda: frame.to_csv(target, sep="\t", index=False),
        ".parquet": lambda: frame.to_parquet(target),
    }[target.suffix]()


def by_datasets(source, target):
    kinds = {".jsonl": "json", ".csv": "csv", ".parquet": "parquet"}
    table = getattr(datasets.Dataset, f"from_{kinds[source.suffix]}")(str(source), cache_dir=str(source.parent / "c"))
    getattr(table, f"to_{kinds[target.suffix]}")(str(target))


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    ("save", "steps"),
    [
        *((by_pandas, steps) for steps in ("json", "tsv", "csv", "parquet", "parquet csv", "parquet jsonl")),
        *((by_datasets, steps) for steps in ("jsonl", "csv", "parquet", "parquet csv", "parquet jsonl")),
        *((save, steps) for save in (by_pandas, by_datasets) for steps in ("csv parquet", "csv jsonl")),
    ],
)
def test_a_table_reads_alike_in_every_format(tmp_path, qwen, name, save, steps):
    def read(file):
        prompts = list(prompts_of(file, tmp_path, qwen, label_key="label"))
        return [each.text for each in prompts], [each.row.label for each in prompts]

    file = write_lines(tmp_path / "0.jsonl", TABLES[name])
    texts, labels = read(file)
    for number, suffix in enumerate(steps.split(), start=1):
        save(file, file := tmp_path / f"{number}.{suffix}")
    assert read(file)[0] == texts
    if not (steps.startswith("csv ") and name in ("lists", "objects")):  # Those were read back as text.
        assert read(file)[1] == labels


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_every_orient_of_pandas_is_read(tmp_path, qwen, orient):
    pd.DataFrame(TABLES["text"]).to_json(tmp_path / "a.json", orient=orient, indent=len(orient) % 2)
    rows = prompts_of(tmp_path / "a.json", tmp_path, qwen, label_key="label").rows
    assert [{"prompt": row.prompt, "label": row.label} for row in rows] == TABLES["text"]


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_decimal_comma_is_refused_beside_any_other_delimiter(tmp_path, qwen, delimiter):
    pd.DataFrame([{"prompt": "Q", "label": 1.25}]).to_csv(tmp_path / "a.csv", sep=delimiter, decimal=",")
    with pytest.raises(InputError, match=r"line 2: .*decimal comma"):
        prompts_of(tmp_path / "a.csv", tmp_path, qwen, label_key="label")


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
def test_what_python_prints_is_read_back(value):
    assert from_text(repr([value])) == [value]


def test_a_late_row_that_the_template_refuses_is_dropped(tmp_path, qwen, capsys):
    folder = tmp_path / "picky"
    picky = transformers.AutoTokenizer.from_pretrained(qwen)
    picky.chat_template = "{% if messages[0].content == 'bad' %}{{ raise_exception('No.') }}{% endif %}x"
    picky.save_pretrained(folder)
    prompts = prompts_of([{"prompt": text} for text in ("a", "bad", "c")], tmp_path, qwen, tokenizer=folder)
    assert [drawn.group for drawn in islice(mixture_of(prompts).draws("", {}), 4)] == [0, 2, 3, 5]
    assert [each.row.index for each in prompts.all_that_fit()] == [0, 2]
    said = capsys.readouterr()
    assert (said.out + said.err).count("line 2: the model's chat template refuses") == 1
    assert "line 2" in prompts.why_dropped
