from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.rewards.builtin import LABEL_CHECKS, REWARDS
from tests.tiny import sample

CASES = {
    "first_number": [
        (" 4.", "4", 1),
        ("3 or 4", "4", 0),
        ("four", "4", 0),
        ("0", 0, 1),
        ("0.50", 0.5, 1),
        ("it is .5", "0.5", 1),
        ("$1,250.00", "1250", 1),
        ("1250", "1,250", 1),
        ("1,2500", "1", 1),
        ("is -3", "-3", 1),
        ("is -3", "3", 0),
        ("GPT-3", "3", 1),
        ("9007199254740992", 9007199254740993, 0),
    ],
    "math": [
        ("0.5", "0.5", 1),
        (r"\frac{1}{2}", "0.5", 1),
        ("0", "0.5", 0),
        ("0", 0, 1),
        ("", 0, 0),
        ("9007199254740992", 9007199254740993, 0),
        ("So it is 9007199254740992 in all.", 9007199254740993, 0),
        ("So it is 9007199254740993 in all.", 9007199254740993, 1),
        (r"Not \boxed{3} but $\boxed{\dfrac{\sqrt{2}}{2}}$, by step 7.", r"\frac{1}{\sqrt2}", 1),
        (r"\boxed{\$1,250}", "2 * 625 = 1250\n#### 1,250", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{1{,}000}", "1000", 1),
        ("#### Step 1\n3 + 4 = 7\nSo she has 8 eggs.", r"We get $\boxed{8}$.", 1),
        ("2 and 3 make 5.\n#### 6", "5", 0),
        ("Some work on 3.\n**Answer:** 34", "34", 1),
        ("Answer: $x^2 + 2x + 1$", "(x+1)^2", 1),
        ("x + 2", "2", 0),
        ("The answer is -7.", "The final answer is -7", 1),
        ("The answer is 7.", "-7", 0),
        ("It is 152794.", "152794", 1),
        (r"\boxed{(3, \frac{\pi}{2})}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{[1, 2)}", "[1, 2]", 0),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{25}", "025", 1),
        (r"<think>\boxed{4}</think>I can't tell.", "4", 0),
        (r"<think>Perhaps \boxed{4}, or", "4", 0),
        ("### Final Answer:\n\\[\n18\n\\]\nThat took 3 steps.", "18", 1),
        ("Answer: Let us think.\nShe sells 9.\nSo she makes $18.", "18", 1),
        ("#### 18\n\nHope this helps with all 3 parts!", "18", 1),
        ("The answer is 18 because she has 9 eggs.", "18", 1),
        (r"\boxed{18 dollars}, as asked for in \boxed{}.", "18", 1),
        (r"\boxed{18 million}", "18", 0),
        (r"\boxed{70\,000}", "70000", 1),
        (r"The answer is 2\sqrt{3}.", r"\sqrt{12}", 1),
        (r"And so we get 3\pi", "3", 0),
        (r"\boxed{528}", "52_8", 0),
        (r"\boxed{seat}", "east", 0),
        ("<answer>1/4</answer>", ["3", 0.25], 1),
    ],
    "exact_match": [
        ("the  Eiffel Tower.", "Eiffel tower", 1),
        ("<think>Rome?</think>Answer: Paris", ["Lutetia", "paris"], 1),
        (r"\boxed{\text{Paris}}", "['Paris', 'Lutetia']", 1),
        ("The answer is OBrien, US, 1000.", "O'Brien, U.S., 1,000", 1),
        ("Paris or Rome", "Paris", 0),
        ("1.5", "15", 0),
        ("-3", 3, 0),
        ("", "A", 0),
        ("-", "+", 0),
    ],
    "f1": [("a big red dog", "the red cat", 0.4), ("dog dog", ["cat", "dog"], 2 / 3), ("", "dog", 0)],
    "multiple_choice": [
        ("B", "b", 1),
        ("(B) because", "B", 1),
        ("A cat can't fly, so the answer is (C).", "C", 1),
        ("A cat can't fly.", "A", 0),
        (r"Not A. \boxed{\text{D}}", "(D)", 1),
        ("**Answer:** B. Paris", "B", 1),
        *((f"Answer: {each}", "B", 1) for each in ("$B$", "B - Paris", "B, because", "Option B", "B is right")),
        *((each, "B", 1) for each in ("B\n\nBecause", r"\boxed{\mathrm{B}}", '{"answer": "B"}')),
        ("A. is wrong. B. is right. The answer is B.", "B", 1),
        ("Answer: A cat", "A", 0),
        ("The answer is B or C", "B", 0),
        ("The answer is Berlin", "B", 0),
    ],
}


@pytest.mark.parametrize(("name", "response", "label", "expected"), [(n, *each) for n in CASES for each in CASES[n]])
def test_a_reward_by_hand(name, response, label, expected):
    LABEL_CHECKS[name](label)
    assert REWARDS[name](sample(text=response, label=label)) == pytest.approx(expected)


def test_thoughts_that_the_template_began_have_to_end_too():
    texts = [r"Maybe \boxed{18}. Wait,", r"Maybe.</think>\boxed{18}"]
    samples = [replace(sample(text=text, label=18), prompt="assistant\n<think>\n") for text in texts]
    assert list(map(REWARDS["math"], samples)) == [0, 1]


@pytest.mark.parametrize("name", LABEL_CHECKS)
@pytest.mark.parametrize("label", [None, " ", [], {"a": 1}, float("nan")])
def test_a_label_that_could_never_score_is_refused(name, label):
    with pytest.raises(ValueError, match="as the label"):
        LABEL_CHECKS[name](label)


FORMS = ["{}", "{:,}", "3 + 4 = 7\n#### {}", r"From 12 we get \boxed{{{}}}.", "After 2 days, the answer is {}."]


@given(number=st.integers(-(10**20), 10**20), forms=st.tuples(*[st.sampled_from(FORMS)] * 2), off=st.integers(0, 1))
def test_math_knows_a_number_in_every_form_on_either_side(number, forms, off):
    assert REWARDS["math"](sample(text=forms[0].format(number + off), label=forms[1].format(number))) == 1 - off


@pytest.mark.parametrize("name", ["math", "exact_match", "f1", "deepscaler"])
def test_only_gpt_oss_final_channel_is_graded(name):
    def score(response):
        return REWARDS[name](sample(text=response, label="4"))

    thinking, final = r"<|channel|>analysis<|message|>\boxed{4}", "<|end|><|start|>assistant<|channel|>final<|message|>"
    assert [score(thinking), score(f"{thinking}{final}No idea.")] == [0, 0]
    assert score(thinking.replace("4", "5") + final + r"\boxed{4}") == 1


def test_mistrals_reasoning_is_not_graded():
    responses = [r"[THINK]\boxed{4}", r"[THINK]\boxed{4}[/THINK]No idea.", r"[THINK]\boxed{5}[/THINK]4"]
    assert [REWARDS["math"](sample(text=each, label="4")) for each in responses] == [0, 0, 1]
