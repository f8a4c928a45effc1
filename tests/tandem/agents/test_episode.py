"""However an agent edits its history, each sampled token is trained once, in the context that it was sampled in."""

import asyncio

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tandem.agents.talk import Talk
from tandem.run.fence import Fence
from tandem.run.journal import Journal
from tests.episodes import scripted_model
from tests.prompting import episode_of, prompts_of


@pytest.fixture(scope="module")
def prompts(tmp_path_factory, qwen):
    return prompts_of([{"prompt": "q"}], tmp_path_factory.mktemp("rows"), qwen)


def talk_with(prompts, stop=()):
    """The model's replies are numbered, and so all differ."""
    ask = scripted_model(prompts, lambda _: f"R{len(asked)}. And more", asked := [])
    return Talk(episode_of(prompts, lambda context, limit, *_: ask(context, limit, stop))), asked


def contexts_of_trained_turns(prompts, sample):
    decode = prompts.template.tokenizer._vocabulary.decoder(set())
    for each in sample.sequences:
        whole, mask = (
            np.append(each.prompt_tokens, each.response_tokens),
            np.append(each.prompt_tokens * False, each.mask),
        )
        yield from (decode(whole[:at].tolist()) for at in np.flatnonzero(mask) if decode([whole[at]]) == "R")


EDITS = ["add", "add", "drop first", "drop last", "summarize", "branch", "system", "cut off", "prefill"]


@given(st.lists(st.sampled_from(EDITS), max_size=8))
def test_any_edits(prompts, tmp_path_factory, edits):
    talk, asked = talk_with(prompts)

    async def play():
        await (current := talk).generate()
        for edit in edits:
            messages = current.messages
            current = current.branch() if edit == "branch" else current
            edited = {"drop first": messages[2:], "drop last": messages[:-2], "summarize": []}
            edited["system"] = [{"role": "system", "content": "S"}, *messages]
            current.messages = edited.get(edit, messages)
            current.add("user", edit)
            if edit == "prefill":
                current.add("assistant", "Well, ")
            if (await current.generate(3 if edit == "cut off" else None)).finish_reason == "length":
                await current.generate()

    asyncio.run(play())
    journal = Journal(Fence.take(tmp_path_factory.mktemp("journal")))
    journal.write(1, [talk.as_sample()])
    [sample] = journal.read(1)
    assert sorted(contexts_of_trained_turns(prompts, sample)) == sorted(asked)
    assert sample.num_trained_in_episode == sum(len(turn.reply.tokens) for turn in talk.episode.turns)
    assert sample.response.endswith(f"R{len(asked)}. And more")
    if {*edits} <= {"add", "branch", "cut off", "prefill"}:
        assert not sample.other_sequences


def test_messages_before_the_first_turn_are_rendered_as_transformers_renders_them(prompts, qwen):
    talk, asked = talk_with(prompts)
    talk.messages = [{"role": "system", "content": "S"}, *talk.messages]
    talk.add("assistant", "An example")
    talk.add("user", "Now you")
    render = transformers.AutoTokenizer.from_pretrained(qwen).apply_chat_template
    expected = render(talk.messages, add_generation_prompt=True, tokenize=False)
    asyncio.run(talk.generate())
    assert (asked, talk.as_sample().prompt) == ([expected], expected)


def test_an_agent_can_write_into_a_turn_that_a_stop_string_ended(prompts):
    talk, asked = talk_with(prompts, stop=(".",))
    assert asyncio.run(talk.generate()).text == "R1."
    talk.add("assistant", " [found] ")
    assert asyncio.run(talk.generate()).text == "R1. [found] R2."
    talk.add("user", "u")
    asyncio.run(talk.generate())
    assert asked[2] == f"{asked[0]}R1. [found] R2.<|im_end|>\n<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\n"
    [sample] = talk.as_sample().sequences
    assert prompts.text_of(sample.response_tokens[sample.mask].tolist()) == "R1.R2.R3."
