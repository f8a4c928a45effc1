"""Hooks written for slime, and the names that docs/slime.md tells them to import."""

import asyncio
from argparse import Namespace

import numpy as np
import transformers

from tandem.agents.talk import Talk
from tandem.sample import Reply
from tandem.slime import GenerateState, Sample, hooks
from tests.end_to_end.slime_style.hooks import generate
from tests.prompting import episode_of, prompts_of


def test_a_sample_has_slimes_status():
    sample = Sample(prompt="a")
    assert sample.status is Sample.Status.PENDING
    sample.update_from_meta_info(Namespace(), {"finish_reason": {"type": "length"}})
    assert (sample.status, sample.status.value) == (Sample.Status.TRUNCATED, "truncated")


def test_a_reward_gets_the_models_tokenizer_from_generate_state(qwen):
    ours, theirs = GenerateState(Namespace(hf_checkpoint=str(qwen))).tokenizer, transformers.AutoTokenizer
    messages = [{"role": "user", "content": "Hello"}]
    assert ours.apply_chat_template(messages) == theirs.from_pretrained(qwen).apply_chat_template(messages)


def test_a_generate_function_gives_its_tokens_and_mask_and_the_servers_logprobs(tmp_path, qwen):
    async def ask(context, limit, *_):
        return Reply(np.array([5, 6, 7], np.int32), {"logprobs": np.array([-1, -2, -3], np.float32)}, "length", "1.0")

    prompts = prompts_of([{"prompt": "Hello"}], tmp_path, qwen)
    agent = hooks.FORMS["agent"][1](generate, hooks.namespace({"observation": "ok"}))
    sample = asyncio.run(agent(Talk(episode_of(prompts, ask, 32))))
    seen = transformers.AutoTokenizer.from_pretrained(qwen).encode("ok", add_special_tokens=False)
    assert sample.response_tokens.tolist() == [5, 6, 7, *seen, 5, 6, 7]
    assert sample.mask.tolist() == [True] * 3 + [False] * len(seen) + [True] * 3
    assert sample.logprobs.tolist() == [-1, -2, -3, *[0] * len(seen), -1, -2, -3]
