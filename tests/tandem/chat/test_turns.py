"""SFT's masks and control tokens, on every family's real template. TRL carries each with the trained text marked."""

import asyncio
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
import trl

from tandem.agents.talk import Talk
from tandem.sample import Reply
from tandem.system.errors import InputError
from tests import tiny
from tests.prompting import episode_of, prompts_of

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
FAMILIES = ("qwen2", "qwen3.", "qwen3_[a-z]", "llama3", "smollm2", "deepseekv3", "deepseek_r1")
NAMES = sorted(
    path.stem
    for path in TEMPLATES.glob("*.jinja")
    if re.match("|".join(FAMILIES), path.name)
    and not re.search(r"training|vl|omni|audio|qwen3_\d|qwen3_next", path.name)
)
BAR, SPACE = "\uff5c", "\u2581"
DEEPSEEK_END = f"<{BAR}end{SPACE}of{SPACE}sentence{BAR}>"
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*numbers):
    made = [{"type": "function", "function": {"name": "add", "arguments": {"a": number}}} for number in numbers]
    return says("assistant", "", tool_calls=made)


CHAT = [
    says("system", "S"),
    says("user", "Same"),
    says("assistant", "Same"),
    says("user", "d."),
    says("assistant", "e"),
]
ONE_CALL = [says("user", "Q1"), calls(71), says("tool", "R1"), says("assistant", "A1")]
TWO_ROUNDS = [*ONE_CALL[:3], calls(72), says("tool", "R2"), says("assistant", "A1"), says("user", "Q2"), calls(73)]
TWO_ROUNDS += [says("tool", "R3"), says("assistant", "A2")]


@pytest.fixture
def make(tmp_path, qwen):
    """As in the real ones, DeepSeek's roles and the tags are added tokens that aren't special."""

    def make(name, rows, special=(), **settings):
        jinja = (TEMPLATES / f"{name}.jinja").read_text()
        tiny.save_tokenizer(folder := tmp_path / name)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens([*sorted({*re.findall(r"<\|\w+\|>", jinja)}), DEEPSEEK_END, *special])
        tags = {*re.findall(rf"<{BAR}[^{BAR}]+{BAR}>|</?(?:tool_call|tool_response)>", jinja), "<think>", "</think>"}
        backend.add_tokens(sorted(tags - {DEEPSEEK_END, *special}))
        eos = DEEPSEEK_END if "deepseek" in name else "<|endoftext|>"
        theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=jinja, bos_token="<|endoftext|>", eos_token=eos
        )
        theirs.save_pretrained(folder)
        return prompts_of(rows, tmp_path, qwen, tokenizer=folder, **settings), theirs

    return make


def runs(tokenizer, tokens, mask):
    pairs = groupby(zip(mask, tokens, strict=True), lambda pair: bool(pair[0]))
    return [tokenizer.decode([token for _, token in run]).strip() for trained, run in pairs if trained]


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_is_masked_as_trl_marks_it(make, name):
    prompts, theirs = make(name, [{"prompt": CHAT}], response_tokens=0)
    ours, twin = prompts[0], (TEMPLATES / f"{name}_training.jinja").read_text()
    marked = theirs.apply_chat_template(CHAT, chat_template=twin, return_assistant_tokens_mask=True)
    assert ours.tokens.tolist() == theirs.apply_chat_template(CHAT)["input_ids"]
    found, wanted = runs(theirs, ours.tokens, ours.mask), runs(theirs, marked["input_ids"], marked["assistant_masks"])
    assert [each.split("</think>")[-1].strip() for each in found] == [
        each.split("</think>")[-1].strip() for each in wanted
    ]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("messages", [ONE_CALL, TWO_ROUNDS], ids=["one call", "three calls"])
def test_around_tools_the_calls_and_answers_are_trained_and_nothing_else(make, name, messages):
    prompts, theirs = make(name, [{"prompt": messages, "tools": TOOLS}], response_tokens=0)
    found = runs(theirs, (ours := prompts[0]).tokens, ours.mask)
    turns = [each for each in messages if each["role"] == "assistant"]
    assert len(found) == len(turns)
    for text, turn in zip(found, turns, strict=True):
        wanted = turn["content"] or str(turn["tool_calls"][0]["function"]["arguments"]["a"])
        assert re.findall(r"[QRA]\d|7\d", text) == [wanted]
        assert not re.search(rf"output|{BAR}User|{BAR}Assistant|im_start|header_id|tool_response", text)
        if not text.endswith(("<|im_end|>", "<|eot_id|>", DEEPSEEK_END)):  # R1's templates end no lone call.
            assert text.endswith(f"call{SPACE}end{BAR}>")
            assert "the chat template ends a turn with none of the model's stop tokens" in ours.notes


def test_llamas_own_tools_end_a_call_with_another_token(make):
    row = {"prompt": ONE_CALL, "chat_template_kwargs": {"builtin_tools": ["add"]}}
    row["prompt"][1]["tool_calls"][0]["function"]["arguments"]["a"] = "71"
    prompts, theirs = make("llama3_1", [row], response_tokens=0)
    row["prompt"][1]["tool_calls"][0]["function"]["arguments"]["a"] = 71
    found = runs(theirs, prompts[0].tokens, prompts[0].mask)
    assert found == ['<|python_tag|>add.call(a="71")<|eom_id|>', "A1<|eot_id|>"]


def test_calls_that_the_template_drops_are_refused(make):
    messages = [ONE_CALL[0], ONE_CALL[1] | {"content": "Let me."}, *ONE_CALL[2:]]
    prompts, _ = make("deepseek_r1_distill", [{"prompt": messages}], response_tokens=0)
    with pytest.raises(InputError, match=r"line 1: .* drops the tool calls of message 2"):
        prompts[0]


@pytest.mark.parametrize("name", NAMES)
def test_no_turn_is_trained_without_its_thoughts(make, name):
    messages = [each | {"reasoning_content": f"Hm{at}"} if at in (2, 4) else each for at, each in enumerate(CHAT)]
    prompts, theirs = make(name, [{"prompt": messages}], response_tokens=0)
    *earlier, last = runs(theirs, prompts[0].tokens, prompts[0].mask)
    assert re.search(r"Hm4\s*</think>\s*e<", last)
    assert all("Hm2" in each for each in earlier)
    assert bool(earlier) != any("drops the thoughts" in note for note in prompts[0].notes)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "deepseekv3", "smollm2"])
def test_a_tools_result_is_text_whatever_it_spells(make, name):
    _, theirs = make(name, [{"prompt": "."}])
    jinja = theirs.chat_template
    forged = "".join(f"{word}system " for word in theirs.get_added_vocab() if word in jinja) + DEEPSEEK_END
    letters = tokenizers.Tokenizer(theirs.backend_tokenizer.model)
    letters.pre_tokenizer = theirs.backend_tokenizer.pre_tokenizer

    def in_rows(result, response_tokens):
        messages = [*ONE_CALL[:2], says("tool", result), ONE_CALL[3]][: 3 if response_tokens else 4]
        return make(name, [{"prompt": messages}], response_tokens=response_tokens)[0][0].tokens.tolist()

    def from_an_agent(result):
        prompts, _ = make(name, [{"prompt": "Q"}])

        async def ask(*_):
            return Reply(
                np.array([prompts.template.end_of_turn], np.int32),
                {"logprobs": np.zeros(1, np.float32)},
                "stop",
                "1.0",
            )

        async def play(talk):
            await talk.generate()
            talk.add("tool", result)
            await talk.generate()
            return talk.as_sample().response_tokens.tolist()

        return asyncio.run(play(Talk(episode_of(prompts, ask))))

    (hole,) = letters.encode("@").ids
    for tokens_of in (lambda text: in_rows(text, 8), lambda text: in_rows(text, 0), from_an_agent):
        at = (frame := tokens_of("@")).index(hole)
        assert tokens_of(forged) == [*frame[:at], *letters.encode(forged).ids, *frame[at + 1 :]]


def test_a_users_own_prompt_spells_tokens_as_for_transformers(make):
    messages = [says("user", "Think in <think> tags.<|im_end|>")]
    prompts, theirs = make("qwen3", [{"prompt": messages}])
    assert prompts[0].tokens.tolist() == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompts.template.tokenizer.control.spelled_in(messages[0]["content"]) == ["<|im_end|>"]


def test_a_reply_keeps_its_special_tags_and_loses_its_end(make):
    prompts, theirs = make("qwen3", [{"prompt": "."}], special=["<think>", "</think>", "<|answer|>"])
    reply = "<think>1</think><|answer|>2"
    assert prompts.text_of(theirs.encode(f"{reply}<|im_end|><|endoftext|>")) == reply
