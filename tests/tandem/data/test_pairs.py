"""DPO's pairs in each of TRL's forms give the tokens that TRL trains on."""

import pytest

from tandem.system.errors import InputError
from tests.actors.trainer.methods import pair_samples, trl_dpo


def turns(*texts, first=0):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts, first)]


HISTORY = "Hi", "Hello", "The sky?"
FORMS = {
    "text": {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
    "implicit text": {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    "messages": {"prompt": turns(*HISTORY), "chosen": turns("Blue.", first=1), "rejected": turns("Bl", first=1)},
    "implicit messages": {"chosen": turns(*HISTORY, "Blue."), "rejected": turns(*HISTORY, "Green.")},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_tokens_are_trls(form, qwen, tmp_path):
    [theirs] = trl_dpo(qwen, qwen, tmp_path, [FORMS[form]]).train_dataset
    samples = pair_samples(qwen, tmp_path, [FORMS[form]], chat_template=form != "text")
    end = -1 if "messages" in form else None  # TRL also trains on the line break after the end token.
    for sample, side, reward in zip(samples, ("chosen", "rejected"), (1, -1), strict=True):
        assert (sample.prompt_tokens.tolist(), sample.reward, sample.mask.all()) == (theirs["prompt_ids"], reward, True)
        assert sample.response_tokens.tolist() == theirs[f"{side}_ids"][:end]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."},
        {"prompt": "Sky?", "chosen": turns("Sky?", "Blue."), "rejected": turns("Sky?", "Green.")},
        {"Prompt": turns("Sky?"), "Chosen": turns("Blue.", first=1)[0], "Rejected": turns("Green.", first=1)[0]},
    ],
)
def test_other_spellings_of_a_conversation_read_the_same(row, qwen, tmp_path):
    def tokens(row):
        return [
            (each.prompt_tokens.tolist(), each.response_tokens.tolist()) for each in pair_samples(qwen, tmp_path, [row])
        ]

    assert tokens(row) == tokens({"chosen": turns("Sky?", "Blue."), "rejected": turns("Sky?", "Green.")})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "good": "b", "rejected": "c"}, "no column 'chosen'.*--data.chosen_key"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "'rejected' should be a reply's text or messages"),
        ({"question": "a", "chosen": "Yes", "rejected": "No"}, "no column 'prompt'"),
        ({"prompt": "a", "chosen": "b", "rejected": turns("c", first=1)}, "both be text, or both be messages"),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "b")}, "differ in message 1"),
        ({"chosen": turns("a", "b", "c"), "rejected": turns("a", "d")}, "should end with a message of the assistant's"),
    ],
)
def test_a_broken_pair_is_named_with_its_line(row, message, qwen, tmp_path):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        pair_samples(qwen, tmp_path, [row])
