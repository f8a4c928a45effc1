"""Numbers in every notation and of every size, letters in every phrase, and slime's values for slime's names."""

import random
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import pytest

from tandem.rewards.builtin import REWARDS


def score(name, response, label, **metadata):
    found = REWARDS[name](SimpleNamespace(prompt="", response=response, label=label, metadata=metadata))
    return found["score"] if isinstance(found, dict) else found


RAISED = str.maketrans("-0123456789", "\u207b\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079")
NOTATIONS = [
    lambda m, e: f"{m}e{e}",
    lambda m, e: f"{m}E{e:+03d}",
    lambda m, e: f"{m.scaleb(e):f}",
    lambda m, e: f"{m.scaleb(e):,f}" if e > 0 else f"{m.scaleb(e):f}",
    lambda m, e: rf"{m} \times 10^{{{e}}}",
    lambda m, e: rf"{m}\cdot10^{{{e}}}",
    lambda m, e: f"{m} x 10^{e}",
    lambda m, e: f"{m}*10**({e})",
    lambda m, e: f"{m} \u00d7 10{str(e).translate(RAISED)}",
    lambda m, e: rf"\frac{{{Fraction(m.scaleb(e)).numerator}}}{{{Fraction(m.scaleb(e)).denominator}}}",
    lambda m, e: rf"\frac{{{m}}}{{10^{{{-e}}}}}",
    lambda m, e: rf"x = {m} \times 10^{{{e}}}",
    lambda m, e: rf"{m} \times 10^{{{e}}} \text{{ kg}}",
]
FRAMES = ["So \\boxed{{{}}}.", "The answer is ${}$.", "<answer>{}</answer>"]


@pytest.mark.parametrize("exponent", range(-40, 41, 4))
def test_a_number_equals_itself_in_any_notation_and_no_other(exponent):
    chance = random.Random(exponent)
    for given in NOTATIONS:
        mantissa = Decimal(chance.choice([1, 1, -1]) * chance.randrange(100, 990)) / 100
        label, frame = chance.choice(NOTATIONS)(mantissa, exponent), chance.choice(FRAMES)
        for factor, right in (("1", 1), (chance.choice(["1.01", "0.99"]), 0)):
            response = frame.format(given(mantissa * Decimal(factor), exponent))
            assert score("math", response, label) == right, (response, label)


@pytest.mark.parametrize(
    ("response", "label", "right"),
    [
        (r"\boxed{9.1e-31}", "6.6e-34", 0),
        (r"\boxed{3 \times 10^{-99}}", "4.5e-33", 0),
        (r"\boxed{0}", r"\frac{1}{2^{60}}", 0),
        (r"\boxed{\frac{1}{2^{61}}}", r"\frac{1}{2^{60}}", 0),
        (r"\boxed{(1e-20, 2.0e-20)}", "(1e-20, 3.0e-20)", 0),
        (r"\boxed{(1e-20, 3 \times 10^{-20})}", "(1e-20, 3.0e-20)", 1),
        (r"\boxed{2.5 \times 10^{-20} x}", r"2.6 \times 10^{-20} x", 0),
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{0.33}", r"\frac13", 0),
        (r"\boxed{(0.333333, 1)}", r"(\frac13, 1)", 1),
        (r"\boxed{1.414214 \times 10^{-20}}", r"\sqrt{2} \cdot 10^{-20}", 1),
        (r"\boxed{1000001}", r"10^6", 0),
        ("The answer is 3 x 10^8 m/s.", "3e8", 1),
        ("The answer is 1.6 \u00d7 10\u207b\u00b9\u2079 C.", "1.6e-19", 1),
        ("The answer is 2 1/2 cups.", "2.5", 1),
        ("The answer is -2\u00bd.", "-2.5", 1),
        ("The answer is \u00bd.", "0.5", 1),
        ("The answer is $1.5 million.", "1500000", 1),
        (r"\boxed{1.5 \text{ million}}", "1.5", 0),
        ("The answer is not 5.", "5", 0),
        (r"\boxed{0.1\overline{6}}", "1/6", 1),
        (r"\boxed{x \le 3}", r"(-\infty,3]", 1),
        (r"\boxed{x < 3}", r"(-\infty,3]", 0),
        (r"\boxed{2e-3x}", "2e - 3x", 1),
        ("The mass comes to 9.1e-31 in these units.", r"9.1 \times 10^{-31}", 1),
        (r"$\boxed{2}$ and $\boxed{5}$", "5, 2", 1),
        (r"$x = \boxed{2}$ or $x = \boxed{5}$", "5", 0),
        (r"\boxed{2, 5}", r"They are \boxed{2} and \boxed{5}.", 1),
        (r"First \boxed{2}. That was a slip, so \boxed{5}.", "5", 1),
        ("\\[\\boxed{5}\\]\n\\[\\boxed{5}\\]", "5", 1),
    ],
)
def test_math_by_hand(response, label, right):
    assert score("math", response, label) == right


PHRASES = [
    *("{0}", "{0}.", "({0})", "**{0}**", "{0}) the second", "Answer: {0}", "**Answer:** {0}", "The answer is ({0})."),
    *("The answer is {0} because {1} is too big.", "\\boxed{{{0}}}", "\\boxed{{\\text{{({0}) }} 42}}"),
    *("Answer: {0}\n\nThe other choice is wrong.", "\\boxed{{{1} = 3}}, so the answer is {0}", "<answer>{0}</answer>"),
    *("Answer: {0}, {1} is wrong.", "The correct option is {0}, I think.", "The answer is {1}. No: the answer is {0}."),
]
PHRASES += ["Answer: {0}\nThe other answer is {1}.", "### Answer\n\n**{0}**", "Option {0} is correct."]
NO_CHOICE = [
    *("The answer is {0}, or maybe {1}.", "A. 1\nB. 2\nC. 3", "\\boxed{{c}}"),
    *("Answer: {0}, {1}", "Answer: {0} or {1}", "The answer is ({0}) and ({1}).", "Answer: {0}/{1}", "Answer: {0} {1}"),
    *("\\boxed{{{0}}} or \\boxed{{{1}}}", "\\boxed{{{0} = mc^2}}", "\\boxed{{{0}_2}}", "\\boxed{{{0} \\cup x}}"),
    *("({0}), ({1})", "\\boxed{{{0}(x)}}"),
]


@pytest.mark.parametrize("phrase", PHRASES + NO_CHOICE)
def test_a_letter_scores_against_itself_and_no_other(phrase):
    chance = random.Random(phrase)
    for letter in "ABCDEFGHIJ":
        response = phrase.format(letter, chance.choice([each for each in "ABCDEFGHIJ" if each != letter]))
        scoring = [label for label in "ABCDEFGHIJ" if score("multiple_choice", response, label)]
        assert scoring == [letter] * (phrase in PHRASES), response


SLIME = [  # Each value is what slime's own function returns.
    ("boxed", r"\boxed{2} and \boxed{5}", "5", 1),
    ("boxed", r"<think>\boxed{5}", r"So \boxed{5}.", 1),
    ("boxed", r"\fbox{5}", "5", 0),
    ("boxed", r"\boxed{5} \boxed{", "5", 0),
    ("boxed", "Answer: 5", "5", 0),
    ("boxed", r"\boxed{\dfrac12}", "0.5", 1),
    ("boxed", r"\boxed{\frac{2}{4}}", r"\frac{1}{2}", 0),
    ("boxed", r"\boxed{\frac{10}{2}}", "5", 0),
    ("boxed", r"\boxed{0.333333}", r"\frac{1}{3}", 0),
    ("boxed", r"\boxed{0.25}", r"\frac{1}{4}", 1),
    ("boxed", r"\boxed{x = 5}", "5", 1),
    ("boxed", r"\boxed{50\%}", "50", 1),
    ("boxed", r"\boxed{50\%}", "0.5", 0),
    ("boxed", r"\boxed{5 \text{ apples}}", "5", 1),
    ("boxed", r"\boxed{1,000.0}", "1000", 1),
    ("boxed", r"\boxed{5, 2}", "2, 5", 0),
    ("boxed", r"\boxed{(0.5, 2]}", r"(\frac12, 2]", 1),
    ("boxed", r"\boxed{(1, 2]}", "(1, 2)", 0),
    ("boxed", r"\boxed{1 + x}", "x+1", 1),
    ("boxed", r"\boxed{c+b+a}", "a+b+c", 0),
    ("boxed", r"\boxed{\text{East}}", "east", 1),
    ("deepscaler", r"\boxed{5}", "5", 0),
    ("deepscaler", r"\boxed{5}</think>So.", "5", 0),
    ("deepscaler", r"</think>\boxed{5}", 5, 1),
    ("deepscaler", r"###Response \boxed{5}", "5", 1),
    ("dapo", "Answer: 5", "5", 1),
    ("dapo", r"answer : $\boxed{1,000}$ dollars", 1000.0, 1),
    ("dapo", "Answer: x = 5", "5", 1),
    ("dapo", r"\boxed{5}", "5", -1),
    ("dapo", "The answer is 5", "5", -1),
    ("dapo", "Answer: 5.", "5", -1),
    ("dapo", "Answer: 5.0", "5", -1),
    ("dapo", "Answer: 5\n" + "x" * 300, "5", -1),
    ("squad_f1", "Answer: the red fox", "Red fox!", 0.8),
    ("squad_f1", "yes it is", "yes", 0),
    ("boxed_f1", r"It is \boxed{a fox}", "red fox", 2 / 3),
]


@pytest.mark.parametrize(("name", "response", "label", "value"), SLIME)
def test_slimes_names_give_slimes_values(name, response, label, value):
    assert score(name, response, label) == pytest.approx(value)


def test_slimes_faults_are_left_out_and_a_row_may_name_its_kind():
    assert score("boxed", r"\boxed{0}", 0) == 1
    assert score("boxed", r"\boxed{0}", "0.00000001") == 0
    assert score("boxed", r"\boxed{x + 1/2}", r"\frac{x+1}{2}") == 0
    assert (score("dapo", "Answer: 2", "2.5"), score("dapo", "Answer: 2.5", "2.5")) == (-1, 1)
    assert score("boxed", "Answer: 5", "5", rm_type="dapo") == 1
    with pytest.raises(ValueError, match="no rm_type 'ifbench'"):
        score("boxed", "", "5", rm_type="ifbench")
