"""Tool calls are read back from what each family's own chat template writes."""

import json
from pathlib import Path

import pytest
import trl.chat_template_utils
from hypothesis import given
from hypothesis import strategies as st

from tandem.chat.template import REPLY, ChatTemplate
from tandem.chat.tokenizer import Tokenizer
from tandem.chat.tool_calls import FORMS, ToolCall, parse_reply
from tests import tiny

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
NAMES = ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "llama3_2", "smollm2", "deepseekv3", "deepseekv3_v5"]
PROPERTIES = {"n": {"type": "integer"}, "s": {"type": "string"}, "more": {"type": "array"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": PROPERTIES}}}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny.save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return lambda name: Tokenizer(folder, (TEMPLATES / f"{name}.jinja").read_text())


def written(template, calls):
    """The text of a turn with these calls."""
    calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in calls]
    question = {"role": "user", "content": "q"}
    before = template.render([question, {"role": "assistant", "content": REPLY}], TOOLS).partition(REPLY)[0]
    whole = template.render([question, {"role": "assistant", "content": "", "tool_calls": calls}], TOOLS)
    text = whole.removeprefix(before.removesuffix("</think>").removesuffix("<think>"))
    return text.partition("<|im_end|>")[0].partition("<|eot_id|>")[0].partition("<\uff5cend\u2581of")[0]


@pytest.mark.parametrize("name", NAMES)
def test_each_familys_calls_are_read_back(name, tokenizer):
    template = ChatTemplate(tokenizer(name), {})
    text = st.text(' \n"\\{}é7', max_size=6).map("a{}z".format) | st.just("17")
    arguments = st.fixed_dictionaries({"n": st.integers(), "s": text, "more": st.lists(st.integers(), max_size=2)})

    @given(st.lists(arguments, min_size=1, max_size=1 if "llama" in name else 3))
    def check(calls):
        parsed = parse_reply(written(template, calls), template.tokenizer, TOOLS)
        assert (parsed.calls, parsed.content) == ([ToolCall("f", each) for each in calls], "")

    check()


def test_kimis_form_and_a_models_own_description_are_read(tokenizer):
    call = '<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"n": 1}<|tool_call_end|>'
    parsed = parse_reply(f"So.<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>", tokenizer("qwen3"), TOOLS)
    assert (parsed.content, parsed.calls) == ("So.", [ToolCall("f", {"n": 1})])
    (glm := tokenizer("glm4moe")).response_template = trl.chat_template_utils.glm4moe_template
    text = "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
    assert parse_reply(text, glm, TOOLS).calls == [ToolCall("f", {"n": 1})]


def test_a_call_that_cannot_be_read_says_why_and_stays_in_the_text(tokenizer):
    broken = '<tool_call>{</tool_call><tool_call>[1]</tool_call><tool_call>{"name": "\\ud800"}</tool_call><tool_call>'
    parsed = parse_reply(f'<tool_call>{{"name": "a"}}</tool_call></think>{broken}', tokenizer("qwen3"), TOOLS)
    assert ([call.error[:10] for call in parsed.calls], parsed.content) == (
        ["The call i", "A call has", "The call i"],
        broken,
    )
    answer = '{"name": "f", "parameters": {}}'
    assert [len(parse_reply(answer, tokenizer(name), TOOLS).calls) for name in ("qwen3", "llama3_1")] == [0, 1]


def test_no_text_makes_the_parser_raise(tokenizer):
    pieces = [*(mark for form in FORMS for mark in form[:2]), "<function=f>", "</function>", "<parameter=n>", "NaN"]
    pieces += ["</parameter>", "</think>", "{", "}", '{"name": "f"', "\n", "function<\uff5ctool\u2581sep\uff5c>", "```"]
    llama = tokenizer("llama3_1")

    @given(st.lists(st.sampled_from(pieces), max_size=12).map("".join))
    def check(text):
        assert json.dumps([vars(call) for call in parse_reply(text, llama, TOOLS).calls], allow_nan=False)

    check()
