"""The names that docs/slime.md tells a hook to import."""

from argparse import Namespace

import transformers

from tandem.slime import GenerateState, Sample


def test_a_sample_has_slimes_status():
    sample = Sample(prompt="a")
    assert sample.status is Sample.Status.PENDING
    sample.update_from_meta_info(Namespace(), {"finish_reason": {"type": "length"}})
    assert (sample.status, sample.status.value) == (Sample.Status.TRUNCATED, "truncated")


def test_a_reward_gets_the_models_tokenizer_from_generate_state(qwen):
    ours, theirs = GenerateState(Namespace(hf_checkpoint=str(qwen))).tokenizer, transformers.AutoTokenizer
    messages = [{"role": "user", "content": "Hello"}]
    assert ours.apply_chat_template(messages) == theirs.from_pretrained(qwen).apply_chat_template(messages)
