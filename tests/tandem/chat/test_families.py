"""Tool calls, episodes and SFT masks with the real templates of Mistral, GLM, Gemma, OLMo, gpt-oss and Qwen3.5."""

import asyncio
import json
import re
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
import trl
from hypothesis import given
from hypothesis import strategies as st

from tandem.agents.endpoint.completer import Completer
from tandem.agents.endpoint.protocol import ChatRequest, RequestBody
from tandem.agents.talk import Talk
from tandem.chat.template import ChatTemplate
from tandem.chat.tokenizer import Tokenizer
from tandem.chat.tool_calls import ToolCall, parse_reply
from tandem.chat.turns import render_conversation
from tandem.sample import Reply
from tandem.system.errors import InputError
from tests import tiny
from tests.prompting import episode_of, prompts_of

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TYPES = {"n": "integer", "s": "string", "from": "array", "ok": "boolean"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "a-b", "description": "Adds.", "parameters": PARAMETERS}}]
ID = "abcDEF123"
MISTRAL_WITH_IDS = """{{ bos_token }}{% set ns = namespace(turn=0) %}{% for m in messages if m.role != 'system' %}
{%- if m.role == 'tool' %}{{ raise_exception('id') if m.tool_call_id | length != 9 }}
{{- '[TOOL_RESULTS]' + m.tool_call_id + ':' + m.content + '[/TOOL_RESULTS]' }}
{%- elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}
{{- dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]{{ eos_token }}
{%- else %}{{ raise_exception('alternate') if (m.role == 'user') != (ns.turn is even) }}{% set ns.turn = ns.turn + 1 %}
{%- if m.role == 'assistant' %}{{ m.content + eos_token }}{% else %}{{ tools | tojson if tools and loop.first }}[INST]
{{- messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]{% endif %}
{%- endif %}{% endfor %}"""
GLM4 = """[gMASK]<sop>{{ '<|system|>\n' + tools | tojson if tools }}{% for m in messages %}
{%- set token = {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}.get(m.role) %}
{%- set token = '<|observation|>' if m.role == 'observation' else token %}
{{- token + m.get('metadata', '') + '\n' + m.content if token }}{% endfor %}
{{- '<|assistant|>' if add_generation_prompt }}"""
STAND_INS = {"mistral_with_ids": MISTRAL_WITH_IDS, "glm4": GLM4}
"""TRL lacks the templates of Mistral-7B-v0.3 and GLM-4-0414. These have their roles, forms and demands."""


@dataclass(frozen=True)
class Family:
    stops: tuple[str, ...]
    """The model's stop tokens, with its EOS first."""
    call: str
    """What the model writes to call `a-b` with n=7, having reasoned "Hm" if it can."""
    answer: str
    """What it writes to answer "A1", having reasoned "So" if it can."""
    result: str = ""
    """The text between the two, where that isn't what transformers gives for the same messages."""


JSON_CALL = '<tool_call>{"name": "a-b", "arguments": {"n": 7}}</tool_call>'
RESULT = "<tool_response>\nR1\n</tool_response>"
XML_CALL = "<tool_call>\n<function=a-b>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call><|im_end|>"
GLM, OLMO = ("<|endoftext|>", "<|user|>", "<|observation|>"), ("<|endoftext|>", "<|im_end|>")
OLMO_CALL = "<function_calls>a-b(n=7)</function_calls><|im_end|>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant", "<|channel|>final<|message|>"
MISTRAL = Family(("</s>",), '[THINK]Hm[/THINK][TOOL_CALLS]a-b[ARGS]{"n": 7}</s>', "[THINK]So[/THINK]A1</s>")
FAMILIES = {
    "mistral": Family(("</s>",), f" {JSON_CALL}</s>", " A1</s>", f" [INST] {RESULT} [/INST]"),
    "mistral_v2": Family(("</s>",), f" {JSON_CALL}</s>", " A1</s>", f" [INST] {RESULT} [/INST]"),
    "mistral_v3": Family(("</s>",), f"{JSON_CALL}</s>", "A1</s>", f"[INST] {RESULT} [/INST]"),
    "mistral_with_ids": Family(
        ("</s>",), f'[TOOL_CALLS][{{"name": "a-b", "arguments": {{"n": 7}}, "id": "{ID}"}}]</s>', "A1</s>"
    ),
    **dict.fromkeys(("mistral_medium_3_5", "mistral_medium_3_5_v2", "mistral_large_4", "mistral_large_4_v2"), MISTRAL),
    "glm4": Family(GLM, 'a-b\n{"n": 7}<|observation|>', "\nA1<|user|>", "\nR1<|assistant|>"),
    "glm4moe": Family(
        GLM,
        "\n<think>Hm</think>\n<tool_call>a-b\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call><|observation|>",
        "\n<think>So</think>\nA1<|user|>",
    ),
    "glm4_7": Family(
        GLM,
        "Hm</think><tool_call>a-b<arg_key>n</arg_key><arg_value>7</arg_value></tool_call><|observation|>",
        "So</think>A1<|user|>",
    ),
    "gemma3": Family(
        ("<eos>", "<end_of_turn>"),
        f"{JSON_CALL}<end_of_turn>",
        "A1<end_of_turn>",
        f"\n<start_of_turn>user\n{RESULT}<end_of_turn>\n<start_of_turn>model\n",
    ),
    **{f"olmo3_instruct{version}": Family(OLMO, OLMO_CALL, "A1<|endoftext|>") for version in ("", "_v2", "_v3")},
    "olmo3_think": Family(
        OLMO,
        f"\nHm\n</think>\n{OLMO_CALL}",
        "\nSo\n</think>\n\nA1<|endoftext|>",
        "\n<|im_start|>environment\nR1<|im_end|>\n<|im_start|>assistant\n<think>",
    ),
    "gptoss": Family(
        ("<|return|>", "<|endoftext|>", "<|call|>"),
        ANALYSIS.format("Hm") + ' to=functions.a-b<|channel|>commentary json<|message|>{"n": 7}<|call|>',
        f"{ANALYSIS.format('So')}{FINAL}A1<|return|>",
    ),
    "qwen3_5_think": Family(OLMO[::-1], f"Hm\n</think>\n\n{XML_CALL}", "So\n</think>\n\nA1<|im_end|>"),
    "qwen3_5_nothink": Family(OLMO[::-1], XML_CALL, "A1<|im_end|>"),
}
each_family = pytest.mark.parametrize("name", FAMILIES)


def says(role, content, reasoning="", **more):
    return {"role": role, "content": content, **more} | ({"reasoning_content": reasoning} if reasoning else {})


def calling(*arguments, reasoning=""):
    calls = [{"id": ID, "type": "function", "function": {"name": "a-b", "arguments": each}} for each in arguments]
    return says("assistant", "", reasoning, tool_calls=calls)


def conversation(name):
    thinks = "Hm" in FAMILIES[name].call
    call, answer = calling({"n": 7}, reasoning="Hm" * thinks), says("assistant", "A1", "So" * thinks)
    return [says("system", "S1"), says("user", "Q1"), call, says("tool", "R1", tool_call_id=ID), answer]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Gives our template and transformers' tokenizer. As in the real ones, tags are added but not special."""

    @cache
    def load(name):
        jinja = STAND_INS.get(name) or (TEMPLATES / f"{name}.jinja").read_text()
        stops = FAMILIES[name].stops
        tiny.save_tokenizer(folder := tmp_path_factory.mktemp(name))
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        special = re.findall(r"<\|\w+\|>|\[/?[A-Z_]{3,}\]|\[gMASK\]|<sop>|<\w+_of_turn>", jinja)
        backend.add_special_tokens(sorted({*special, *stops, "<s>", "<|constrain|>"}))
        backend.add_tokens(sorted({*re.findall(r"</?(?:think|tool_\w+|arg_\w+|function_calls)>", jinja)}))
        theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=jinja, bos_token="<s>", eos_token=stops[0]
        )
        theirs.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": theirs.encode("".join(stops))}))
        return ChatTemplate(Tokenizer(folder), {}), theirs

    return load


@pytest.fixture
def play(load, tmp_path, qwen):
    """Runs an agent against a model that writes the given replies. Returns the text of each sequence."""

    def play(name, agent, *replies):
        template, theirs = load(name)
        row = {"prompt": conversation(name)[:2], "tools": TOOLS}
        prompts = prompts_of([row], tmp_path, qwen, tokenizer=template.tokenizer.folder, context=9000)
        assert not prompts.stop_tokens
        script = iter(replies)

        async def ask(*_):
            tokens = np.array(theirs.encode(next(script)), np.int32)
            return Reply(tokens, {"logprobs": np.zeros(len(tokens), np.float32)}, "stop", "1.0")

        asyncio.run(agent(episode := episode_of(prompts, ask)))
        last = episode.as_sample()
        sequences = [[*each.prompt_tokens, *each.response_tokens] for each in (*last.other_sequences, last)]
        assert all(theirs.encode(theirs.decode(each)) == each for each in sequences)  # No control token is spelled out.
        return list(map(theirs.decode, sequences))

    return play


def adding(*messages):
    """An agent that adds each message after a turn."""

    async def agent(episode):
        await (talk := Talk(episode)).generate()
        for role, content in messages:
            talk.add(role, content)
            await talk.generate()

    return agent


async def by_talk(episode):
    talk = Talk(episode)
    while calls := (await talk.generate()).tool_calls:
        assert calls == [ToolCall("a-b", {"n": 7})]
        talk.add("tool", "R1")


async def by_endpoint(episode):
    completer, messages = Completer(episode), list(episode.prompt.messages)
    while True:
        request = ChatRequest(RequestBody(tools=TOOLS), list(messages), TOOLS, None)
        completion = await completer.complete(request, json.dumps(messages).encode(), is_retry=False)
        if not completion.calls:
            assert (completion.content.strip(), completion.reasoning or "So") == ("A1", "So")
            return
        assert (completion.content, completion.reasoning or "Hm") == ("", "Hm")
        messages += [completion.as_message(), says("tool", "R1", tool_call_id=next(iter(completion.calls)))]


def trained(template, theirs, messages):
    found = render_conversation(template, messages, TOOLS)
    assert found.tokens.tolist() == theirs.encode(found.text)
    runs = groupby(zip(found.mask, found.tokens, strict=True), lambda pair: bool(pair[0]))
    return [theirs.decode([token for _, token in run]) for is_trained, run in runs if is_trained]


@each_family
def test_calls_and_reasoning_are_read_back(name, load):
    template, theirs = load(name)
    text = st.text(" \n\"'\\{}(=é7", max_size=6).map("a{}z".format) | st.sampled_from(["17", "true", "f(x=null)"])
    lists = st.lists(st.integers() | st.none() | st.booleans(), max_size=2)
    arguments = st.fixed_dictionaries({}, optional={"n": st.integers(), "s": text, "from": lists, "ok": st.booleans()})
    reasoning = conversation(name)[2].get("reasoning_content", "")
    decode = template.tokenizer.reply_decoder(())

    @given(st.lists(arguments, min_size=1, max_size=1 if name == "gptoss" else 3))
    def check(calls):
        (reply,) = trained(template, theirs, [says("user", "Q1"), calling(*calls, reasoning=reasoning)])
        parsed = parse_reply(decode(theirs.encode(reply)), template.tokenizer, TOOLS)
        assert (parsed.reasoning, parsed.content) == (reasoning, "")
        assert repr([(call.name, call.arguments) for call in parsed.calls]) == repr([("a-b", each) for each in calls])

    check()


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("gptoss", '<|channel|>commentary to=functions.a-b <|constrain|>json<|message|>{"n": 7}', ""),
        ("gptoss", ' to=functions.a-b<|channel|>commentary<|message|>{"n": 7}', ""),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.a-b<|message|>{"n": 7}',
            "Wait.",
        ),
        ("mistral_large_4", f'Wait.[TOOL_CALLS]a-b[CALL_ID]{ID}[ARGS]{{"n": 7}}', "Wait."),
        ("mistral_large_4", '[TOOL_CALLS] [{"name": "a-b", "arguments": {"n": 7}}]', ""),
        ("olmo3_instruct", "Wait.<function_calls>\na-b(\n  n = 7,\n)\n</function_calls>", "Wait."),
    ],
)
def test_other_spellings_of_a_call(name, text, content, load):
    parsed = parse_reply(text, load(name)[0].tokenizer, TOOLS)
    assert (parsed.content, parsed.calls) == (content, [ToolCall("a-b", {"n": 7})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("olmo3_instruct", f"<function_calls>{body}</function_calls>")
            for body in ("f(7)", "f(n=len('a'))", "f(**{})", "f(n={1})", "f(n=1e999)", "\0", "", "-" * 9999 + "1")
        ),
        ("glm4_7", "<tool_call>f<arg_key>n</arg_key></tool_call>"),
        ("qwen3_5_think", "<tool_call>f</tool_call>"),
        ("qwen3_5_think", "<tool_call><function=a-b><parameter=from>[NaN]</parameter></function></tool_call>"),
        ("mistral_large_4", '[TOOL_CALLS]f[ARGS]{"n":'),
        ("mistral_large_4", "[TOOL_CALLS][]"),
    ],
    ids=lambda value: value[:40],
)
def test_a_broken_call_says_why_and_stays_in_the_text(name, text, load):
    parsed = parse_reply(text, load(name)[0].tokenizer, TOOLS)
    assert (parsed.content, [bool(call.error) for call in parsed.calls]) == (text, [True])


@pytest.mark.parametrize("name", ["gptoss", "glm4", "glm4_7", "mistral_large_4", "mistral_with_ids", "olmo3_instruct"])
def test_no_text_makes_the_parser_raise(name, load):
    pieces = re.findall(r"<[^>]*>|\[[A-Z_/]+\]|[\w-]+|.", FAMILIES[name].call, re.DOTALL)
    edits = st.sampled_from([*pieces, "", "NaN", "'", "[" * 2000, "\\ud800", "9" * 5000, "<function=f>", "\0"])

    @given(st.dictionaries(st.integers(0, len(pieces) - 1), edits, max_size=4))
    def check(changed):
        text = "".join(changed.get(at, piece) for at, piece in enumerate(pieces))
        assert json.dumps([vars(call) for call in parse_reply(text, load(name)[0].tokenizer, TOOLS).calls])

    check()


@each_family
@pytest.mark.parametrize("agent", [by_talk, by_endpoint])
def test_an_episode_has_the_templates_tokens(name, agent, load, play):
    (template, theirs), family, messages = load(name), FAMILIES[name], conversation(name)
    prompt = template.prompt(messages[:2], TOOLS)[0]
    assert all(word in prompt for word in ("S1", "Q1", "Adds."))
    wanted = prompt + family.call + family.result
    if not family.result:
        if name == "mistral_with_ids":
            messages[:2] = [says("user", "S1\n\nQ1")]
        messages = [
            each | {"thinking": "Hm"} if name == "gptoss" and "tool_calls" in each else each for each in messages
        ]
        wanted = theirs.apply_chat_template(messages[:-1], tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert play(name, agent, family.call, family.answer) == [wanted + family.answer]
    (twice,) = play(name, agent, family.call, family.call, family.answer)
    one_round = wanted.removeprefix(prompt)
    if not (name == "mistral_with_ids" and agent is by_endpoint):  # The endpoint gives out no id twice.
        assert twice == prompt + one_round * 2 + family.answer


@pytest.mark.parametrize(
    ("name", "reply", "role", "between"),
    [
        ("glm4_7", "A1<|user|>", "user", "X<|assistant|><think>"),
        ("glm4_7", "A1<|observation|>", "user", "<|user|>X<|assistant|><think>"),
        ("glm4_7", "A1<|user|>", "system", "<|system|>X<|assistant|><think>"),
        ("glm4_7", "A1", "tool", "<|observation|><tool_response>X</tool_response><|assistant|><think>"),
        ("olmo3_instruct", "A1<|endoftext|>", "user", "\n<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\n"),
        ("olmo3_instruct", "A1", "user", "<|im_end|>\n<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\n"),
        ("gemma3", "A1<end_of_turn>", "system", "\n<start_of_turn>user\nX<end_of_turn>\n<start_of_turn>model\n"),
        ("gptoss", f"{FINAL}A1<|return|>", "user", "<|start|>user<|message|>X<|end|><|start|>assistant"),
        ("gptoss", f"{FINAL}A1", "user", "<|end|><|start|>user<|message|>X<|end|><|start|>assistant"),
        (
            "gptoss",
            f"{FINAL}A1<|return|>",
            "tool",
            "<|start|>user<|message|><tool_response>\nX\n</tool_response><|end|><|start|>assistant",
        ),
        (
            "gptoss",
            "<|channel|>commentary to=functions.g<|message|>{<|call|>",
            "tool",
            '<|start|>functions.g to=assistant<|channel|>commentary<|message|>"X"<|end|><|start|>assistant',
        ),
    ],
)
def test_any_role_can_follow_any_ending(name, reply, role, between, play):
    (text,) = play(name, adding((role, "X")), reply, answer := FAMILIES[name].answer)
    assert text.endswith(reply + between + answer)


@each_family
def test_an_edited_history_is_rendered_with_its_calls(name, play):
    async def agent(episode):
        await (talk := Talk(episode)).generate()
        talk.add("tool", "R1")
        talk.messages = [says("system", "S2"), *talk.messages[1:]]
        await talk.generate()

    family = FAMILIES[name]
    texts = play(name, agent, family.call, family.answer)
    assert re.search(f"S2.*{re.escape(family.call.split('</think>')[-1].strip())}.*R1", texts[-1], re.DOTALL)


def test_a_prefill_begins_gpt_oss_final_channel(load, play):
    async def agent(episode):
        await (talk := Talk(episode)).generate()
        talk.add("user", "Q2")
        talk.add("assistant", "It is")
        await talk.generate()

    (text,) = play("gptoss", agent, FAMILIES["gptoss"].answer, " 7<|return|>")
    assert text.endswith(f"Q2<|end|><|start|>assistant{FINAL}It is 7<|return|>")
    prompt, _ = load("gptoss")[0].prompt([says("user", "Q1"), says("assistant", "It is")], ())
    assert prompt.endswith(f"<|start|>assistant{FINAL}It is")
    assert "<|end|>" not in load("gptoss")[0].ends.values()


@each_family
def test_sft_trains_what_the_model_writes_in_an_episode(name, load, play):
    (template, theirs), family, messages = load(name), FAMILIES[name], conversation(name)
    assert trained(template, theirs, messages) == [family.call, family.answer]
    text = render_conversation(template, messages, TOOLS).text.removesuffix("\n")
    assert [text] == play(name, by_talk, family.call, family.answer)
    ends_with_call = family.call.replace("<|im_end|>", family.stops[0])
    assert trained(template, theirs, messages[:3]) == [ends_with_call]


@each_family
def test_sft_trains_an_earlier_answer_with_its_end(name, load):
    template, theirs = load(name)
    messages = [says("user", "Q1"), says("assistant", "A0"), says("user", "Q2"), conversation(name)[-1]]
    earlier = {"gptoss": f"{FINAL}A0<|end|>", "glm4moe": "\n<think></think>\nA0<|user|>"}.get(name)
    if not earlier:
        earlier = re.search(r"(^\s)?A1.*", FAMILIES[name].answer)[0].replace("A1", "A0").replace(*OLMO)
    assert trained(template, theirs, messages) == [earlier, FAMILIES[name].answer]


def test_gpt_oss_takes_reasoning_in_think_tags_and_refuses_to_lose_a_call(load):
    template, theirs = load("gptoss")
    messages = [says("user", "Q1"), says("assistant", "<think>So</think>A1")]
    assert trained(template, theirs, messages) == [FAMILIES["gptoss"].answer]
    with pytest.raises(InputError, match="one tool call per message"):
        render_conversation(template, [messages[0], calling({"n": 1}, {"n": 2})], TOOLS)


def test_parallel_results_become_one_user_message_or_get_their_calls_ids(load):
    calls = calling({"n": 1}, {"n": 2})
    calls["tool_calls"] = [call | {"id": f"call_{at}"} for at, call in enumerate(calls["tool_calls"])]
    messages = [says("user", "Q1"), calls, says("tool", "R1", tool_call_id="call_1"), says("tool", "R1")]
    assert f"user\n{RESULT}\n\n{RESULT}<end_of_turn>" in load("gemma3")[0].prompt(messages, TOOLS)[0]
    text = load("mistral_with_ids")[0].prompt(messages, TOOLS)[0]
    first, second = re.findall(r'"id": "(\w{9})"', text)
    assert re.findall(r"(\w{9}):R1", text) == [second, first]
