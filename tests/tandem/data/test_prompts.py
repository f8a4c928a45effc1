"""Tokens and masks, against transformers on the templates of real models, which TRL carries."""

import asyncio
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
import trl

from tandem.agents import calculator
from tandem.agents.talk import OutOfTokens, Talk, ToolCall, Turn
from tandem.sample import Reply
from tandem.system.errors import InputError
from tests import tiny
from tests.prompting import episode_of, mixture_of, prompts_of

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
ENDS = {"qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>", "llama3_1": "<|eot_id|>"}
ENDS["deepseekv3"] = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


TOOLS = [tool("add", a="number"), tool("look", city="string")]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": n}}} for n in (1, 2)]
WRITTEN_CALLS = "\n".join(f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in CALLS)
WITH_TOOLS = [says("user", "Add."), says("assistant", "", tool_calls=CALLS), says("tool", "1"), says("tool", "2")]
WITH_TOOLS.append(says("assistant", "Three."))
CHAT = [says("system", "S"), says("user", "a"), says("assistant", "b c"), says("user", "d"), says("assistant", "e")]


@pytest.fixture
def make(tmp_path, qwen):
    """Gives our prompts, and transformers' tokenizer. It has one token for `ab`, and is a base model's."""

    def make(rows, template="qwen2_5", **settings):
        tiny.save_tokenizer(folder := tmp_path / template)
        stored = json.loads((folder / "tokenizer.json").read_text())
        stored["model"]["vocab"]["ab"], stored["model"]["merges"] = len(stored["model"]["vocab"]), [["a", "b"]]
        (backend := tokenizers.Tokenizer.from_str(json.dumps(stored))).add_special_tokens(list(ENDS.values()))
        ends = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
        ends |= {"eos_token": ENDS[template]} if template == "deepseekv3" else {}
        jinja = (TEMPLATES / f"{template}.jinja").read_text()
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=jinja, **ends)
        theirs.save_pretrained(folder)
        return prompts_of(rows, tmp_path, qwen, tokenizer=folder, **settings), theirs

    return make


def ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("template", ENDS)
def test_a_prompt_gives_the_tokens_of_transformers(template, make):
    ours, theirs = make([{"prompt": "é {{ 2 }}?"}, {"prompt": CHAT[:3]}], template, system="Be brief.")
    first = [says("system", "Be brief."), says("user", "é {{ 2 }}?")]
    assert ours[0].tokens.tolist() == ids(theirs, first, add_generation_prompt=True)
    assert ours[1].tokens.tolist() == ids(theirs, CHAT[:2], add_generation_prompt=True) + theirs.encode("b c")
    assert {*ours.stop_tokens, theirs.eos_token_id} >= {theirs.convert_tokens_to_ids(ENDS[template])}


def test_template_options_and_a_prefill_reach_the_prompt_and_a_misspelt_option_is_refused(make):
    ours, theirs = make([{"prompt": CHAT[:2]}], "qwen3", template_options={"enable_thinking": False})
    assert ours[0].tokens.tolist() == ids(theirs, CHAT[:2], add_generation_prompt=True, enable_thinking=False)
    assert make([{"prompt": "a"}], prefill="It is")[0][0].text.endswith("assistant\nIt is")
    with pytest.raises(InputError, match="has no 'enable_thinkng'"):
        make([{"prompt": "a"}], "qwen3", template_options={"enable_thinkng": False})


def test_arrows_null_padding_does_not_reach_the_prompt(make, tmp_path):
    rows = [{"prompt": [says("user", "a")], "tools": [each]} for each in TOOLS]
    rows.append({"prompt": WITH_TOOLS[:4], "tools": None})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "x.parquet")
    ours, theirs = make(tmp_path / "x.parquet")
    for number, row in enumerate(rows):
        assert ours[number].tokens.tolist() == ids(
            theirs, row["prompt"], tools=row["tools"], add_generation_prompt=True
        )


def test_the_limit_is_on_the_ids_that_are_sent_with_the_tools(tmp_path, qwen):
    rows = [{"prompt": "a" * 21, "tools": tools} for tools in (TOOLS[:1], [], TOOLS[:1])]
    prompts = prompts_of(rows, tmp_path, qwen, max_tokens=64)
    assert (len(prompts[1].tokens), [prompts.fits(prompts[n]) for n in range(3)]) == (40, [False, True, False])
    assert '"name": "add"' in prompts[0].text  # This template knows no tools.
    assert [drawn.group for drawn in islice(mixture_of(prompts).draws("", {}), 2)] == [1, 4]


def test_a_prompt_that_leaves_no_room_for_its_response_is_dropped_whole(tmp_path, qwen):
    rows, settings = [{"prompt": "a" * n} for n in (6, 7)], {"chat_template": False, "response_tokens": 4090}
    assert [len(each.tokens) for each in prompts_of(rows, tmp_path, qwen, **settings).all_that_fit()] == [6]
    with pytest.raises(InputError, match="No prompt fits"):
        next(mixture_of(prompts_of(rows[1:], tmp_path, qwen, **settings), shuffle=True).draws("", {}))


def test_there_is_exactly_one_bos(tmp_path, qwen):
    tiny.save_tokenizer(tmp_path, adds_bos=True, template="{{ bos_token }}" + tiny.CHATML)
    rows = [{"prompt": each} for each in (CHAT[:2], "hi", "<|endoftext|>hi")]
    prompts = prompts_of(rows, tmp_path, qwen, tokenizer=tmp_path, chat_template=False).all_that_fit()
    assert [np.flatnonzero(each.tokens == 0).tolist() for each in prompts] == [[0]] * 3


def trained_runs(tokenizer, tokens, mask):
    runs = np.split(np.array(tokens), np.flatnonzero(np.diff(mask)) + 1)
    return [tokenizer.decode(run) for run in runs[int(not mask[0]) :: 2]]


@pytest.mark.parametrize("template", ENDS)
def test_only_the_assistants_tokens_are_trained_with_the_one_that_ends_its_turn(template, make):
    ours, theirs = make([{"prompt": CHAT}], template, response_tokens=0)
    assert ours[0].tokens.tolist() == ids(theirs, CHAT)
    thought = "<think>\n\n</think>\n\n" * (template == "qwen3")
    assert trained_runs(theirs, ours[0].tokens, ours[0].mask) == [f"b c{ENDS[template]}", f"{thought}e{ENDS[template]}"]


@pytest.mark.parametrize("template", ["qwen3", "deepseekv3"])
def test_the_last_turns_thoughts_are_trained_and_a_turn_that_lost_its_own_is_not(template, make):
    thinking = says("assistant", "<think>\nT\n</think>\n\nA")
    talk = [CHAT[1], thinking, CHAT[1], says("assistant", "unwanted", weight=0), CHAT[1], thinking]
    ours, theirs = make([{"prompt": talk}], template, response_tokens=0)
    [trained] = trained_runs(theirs, ours[0].tokens, ours[0].mask)
    assert (trained.endswith(f"T\n</think>\n\nA{ENDS[template]}"), ours[0].text.count("<think>")) == (True, 1)


@pytest.mark.parametrize("template", ENDS)
def test_a_call_is_trained_in_whatever_form_the_template_wants_it(template, make):
    talk = [{"from": "human", "value": "q"}, {"from": "function_call", "value": json.dumps(CALLS[0]["function"])}]
    ours, theirs = make([{"prompt": talk}], template, response_tokens=0)
    assert '{"a": 1}' in trained_runs(theirs, ours[0].tokens, ours[0].mask)[0]


def test_in_sft_the_label_may_be_the_reply(make):
    for chat_template, end in ((True, "<|im_end|>"), (False, "<|endoftext|>")):
        rows = [{"prompt": "a", "label": 0}, {"prompt": "b"}]
        ours, theirs = make(rows, response_tokens=0, label_key="label", chat_template=chat_template)
        assert trained_runs(theirs, ours[0].tokens, ours[0].mask) == [f"0{end}"]
        with pytest.raises(InputError, match="line 2: there is no reply"):
            ours[1]


def scripted(prompts, turns, max_tokens=400):
    """A talk with a server that samples these tokens, and what that server is asked."""
    asked = []

    async def generate(context, limit, *_):
        asked.append((context.tolist(), limit))
        tokens = np.array(turns[len(asked) - 1], np.int32)
        return Reply(
            tokens[:limit],
            {"logprobs": -np.ones(len(tokens), np.float32)[:limit]},
            "length" if len(tokens) > limit else "stop",
            "1.0",
        )

    return Talk(episode_of(prompts, generate, max_tokens)), asked


def test_two_calls_and_two_results_give_the_ids_of_the_whole_conversation_in_rl_and_in_sft(make):
    prompts, theirs = make([{"prompt": "Add.", "tools": TOOLS}])
    turns = [f"{WRITTEN_CALLS}<|im_end|>", "Three.<|im_end|>"]
    talk, _ = scripted(prompts, [theirs.encode(each) for each in turns])
    for call in asyncio.run(talk.generate()).tool_calls:
        talk.add("tool", call.arguments["a"])
    asyncio.run(talk.generate())
    sample, whole = talk.as_sample(), ids(theirs, WITH_TOOLS, tools=TOOLS)
    assert [*sample.prompt_tokens, *sample.response_tokens] == whole[:-1]  # A line end follows the last turn.
    assert trained_runs(theirs, sample.response_tokens, sample.mask) == turns
    assert (sample.logprobs.tolist(), sample.response, len(sample.messages)) == (
        (-1 * sample.mask).tolist(),
        "Three.",
        5,
    )

    conversation = make([{"prompt": WITH_TOOLS, "tools": TOOLS}], response_tokens=0)[0][0]
    assert (conversation.tokens.tolist(), trained_runs(theirs, whole, conversation.mask)) == (whole, turns)


@pytest.mark.parametrize("template", ENDS)
def test_the_second_turn_starts_with_the_exact_ids_of_the_first(template, make):
    prompts, theirs = make([{"prompt": "q"}], template)
    spelt = theirs.convert_tokens_to_ids(["a", "b", ENDS[template]])
    talk, asked = scripted(prompts, [spelt] * 2)
    asyncio.run(talk.generate())
    talk.add("user", "more")
    asyncio.run(talk.generate())
    whole = ids(theirs, [says("user", "q"), says("assistant", "ab"), says("user", "more")], add_generation_prompt=True)
    merged = np.flatnonzero(np.equal(whole, theirs.convert_tokens_to_ids("ab")))[-1]
    assert asked[1][0] == [*prompts[0].tokens, *spelt, *whole[merged + 2 :]]


def test_a_turn_that_was_cut_off_goes_on_or_is_closed_and_the_limit_ends_the_talk(make):
    prompts, theirs = make([{"prompt": "q"}])
    talk, asked = scripted(prompts, [theirs.encode(each * 99) for each in "xyz"], max_tokens=40)
    assert [asyncio.run(talk.generate(2)) for _ in range(2)] == [Turn("xx", "length"), Turn("xxyy", "length")]
    talk.add("user", "stop")
    with pytest.raises(OutOfTokens):
        asyncio.run(talk.generate())
    sample, between = talk.as_sample(), "<|im_end|>\n<|im_start|>user\nstop<|im_end|>\n<|im_start|>assistant\n"
    left = 36 - len(theirs.encode(between))
    assert (theirs.decode(sample.response_tokens), asked[2][1]) == (f"xxyy{between}{'z' * left}", left)
    assert (trained_runs(theirs, sample.response_tokens, sample.mask), sample.finish_reason) == (
        ["xxyy", "z" * left],
        "length",
    )


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("0.1 + 0.2 * -(3 - 4)", "0.3"), (" 99999999999 * 99999999999", "9999999999800000000001")]
    + [(bad, "That can't") for bad in ("1 / 0", "9 ** 9 ** 9", "__import__('os')", "1 +", "1e999", "\0")],
)
def test_the_calculator(expression, expected):
    result = calculator.calculate(ToolCall("calculator", {"expression": expression}))
    assert result.partition(" be calculated")[0] == expected
