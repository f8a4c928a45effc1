"""The `math` reward. This module finds the final answers, and math-verify says whether they are equal."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tandem.rewards import answers
from tandem.rewards.answers import NUMBER, SCIENTIFIC, as_number, final_answer, without_markup
from tandem.sample import Sample

LATEX_WORDS = re.compile(r"\\(?:text|mathrm|mbox|begin|end)\w*\{[^{}]*\}|\\[A-Za-z]+")
A_WORD = re.compile(r"\b[A-Za-z]{3,}\b|\bis\b|\n")
WITH_UNIT = re.compile(rf"({NUMBER.pattern})(?: (?!hundred|thousand|[a-z]+illion|squared|cubed)[a-z]{{4,}})+")
LAST_FORMULA = re.compile(r"(?<!\S)(\S{0,40}\\[A-Za-z]\S{0,40}?)\.?$")
ALONE = re.compile(rf"(?:^|(?<=[=(\[,$-])|(?<=[a-z]{{2}} )|(?<=[=,] )){SCIENTIFIC.pattern}(?![\d^!])")
WITH_E = re.compile(r"(?<![\w.^])(?:\d+\.\d+[eE][-+]?\d+|\d+[eE][-+]?\d\d+|\d+[eE]\d)\b")
"""Matches e-notation inside a formula. It leaves out forms like 2e-3, which there mean 2e minus 3."""
WITH_SYMBOLS = re.compile(
    rf"(?P<number>-?(?:{SCIENTIFIC.pattern}|[\d.]+[eE][-+]?\d+)) (?:[A-Z][a-z]?|[a-z]?[mgs]|mol|[keM]*eV)"
    r"(?:[/\u00b7 ][A-Za-z]{1,3}|\^-?\d|[\u00b2\u00b3])*"
)
"""Matches a number in scientific notation that is followed by a unit."""
POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
IN_WORDS = re.compile(rf"({NUMBER.pattern}) ?({'|'.join(POWERS)})(?: [a-z]+)*")
VULGAR = re.compile("[\u00bc-\u00be\u2150-\u215e]")
MIXED = re.compile(r"(-)?(?:(\d+) )?(\d+)/(\d+)(?: [a-z]{4,})*")
REPEATING = re.compile(r"(\d+)\.(\d{0,40})\\(?:overline|bar)\{(\d{1,40})\}")
TWO_WORDS = re.compile(r"\b[A-Za-z]{2,} [A-Za-z]{2,}\b")


def math(sample: Sample) -> float:
    """Gives 1 if the response's final answer equals the label's, else 0."""
    return float(any(_equal(label, answers.response_of(sample)) for label in answers.alternatives(sample.label)))


def exactly_equal(first: str, second: str) -> bool:
    """Says whether two LaTeX formulas are equal, without rounding."""
    from math_verify import parse

    return _verify_exactly(*(parse(rf"\boxed{{{each}}}", parsing_timeout=None) for each in (first, second)))


def warm_up() -> None:
    """Loads math-verify. Its imports and first parse take seconds, which shouldn't count against a sample's timeout."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its timeout is off.
    _equal(r"\frac{1}{2}", "So it is 0.5.")


def _equal(label: str, response: str) -> bool:
    expected, given = (_bare(final_answer(text)) for text in (label, response))
    if not given or (given.startswith("not ") and not expected.startswith("not ")):
        return False
    if None not in (numbers := [as_number(each) for each in (expected, given)]):
        return numbers[0] == numbers[1]
    if re.fullmatch(r"[A-Za-z]{4,}", word := without_markup(expected)):  # LaTeX reads a word as a product.
        return word.casefold() == without_markup(given).casefold()
    gold, answer = _parse(label, TWO_WORDS), _parse(response, A_WORD)
    if not gold:
        raise ValueError(f"math-verify finds no answer in the label {label!r:.200}")
    return _verify_exactly(gold, answer) or _verify_rounded(gold, answer)


def _verify_exactly(gold: list[Any], answer: list[Any]) -> bool:
    """Compares decimals as fractions. Otherwise math-verify rounds to six places, and ignores gaps under 1e-15."""
    import sympy
    from math_verify import verify

    def exact(parsed: Any) -> Any:
        if isinstance(parsed, str):
            return parsed
        with sympy.evaluate(False):
            return parsed.xreplace({each: sympy.Rational(str(each)) for each in parsed.atoms(sympy.Float)})

    # math-verify's timeout would silently score 0, and can't interrupt one long integer operation.
    gold, answer = [*map(exact, gold)], [*map(exact, answer)]
    return verify(gold, answer, numeric_precision=200, allow_set_relation_comp=True, timeout_seconds=None)


def _verify_rounded(gold: list[Any], answer: list[Any]) -> bool:
    """Accepts a decimal for an exact value that it matches to six digits, such as 0.333333 for 1/3."""
    import sympy
    from math_verify import verify

    formulas = [each for each in (*gold[:1], *answer[:1]) if not isinstance(each, str)]
    if len(formulas) < 2 or not any(each.atoms(sympy.Float) for each in formulas):
        return False
    if all(getattr(each, "is_number", False) for each in formulas):
        first, second = (each.doit().evalf(30) for each in formulas)
        if (difference := abs(first - second)).is_comparable and difference < abs(first) * 5e-6:
            has_fraction = any(each.is_Rational and each.q > 1 for each in formulas)
            return has_fraction or not all(each.is_Number for each in formulas)
    small = (each for formula in formulas for each in _magnitudes(formula) if each.is_comparable and 0 < each < 0.01)
    return not any(small) and verify(gold, answer, timeout_seconds=None)


def _magnitudes(formula: Any) -> Iterator[Any]:
    """Yields the absolute values of the numbers in a formula."""
    if getattr(formula, "is_number", False):
        yield abs(formula.doit().evalf(30))
    else:
        for part in formula if getattr(formula, "is_Matrix", False) else getattr(formula, "args", ()):
            yield from _magnitudes(part)


def _parse(text: str, prose: re.Pattern[str]) -> list[Any]:
    from math_verify import parse

    answer = final_answer(text)
    if isinstance(number := as_number(_bare(answer)), Decimal) and abs(number.adjusted()) < 100:
        return parse(rf"\boxed{{{number:f}}}", parsing_timeout=None)
    if (bare := _bare(answer)).count("\\frac") > answer.count("\\frac"):
        return parse(rf"\boxed{{{bare}}}", parsing_timeout=None)
    answer = WITH_E.sub(lambda found: _written_out(found[0]), ALONE.sub(lambda found: _written_out(found[0]), answer))
    is_prose = answers.boxed(answers.after_thinking(text)) is None and prose.search(LATEX_WORDS.sub("", answer))
    in_prose = None
    if is_prose:
        sentence = answer if re.search(r"\$|\\[(\[]", answer) else LAST_FORMULA.sub(r"$\1$", answer)
        in_prose = parse("The answer is " * (answers.marked_answer(text) is not None) + sentence, parsing_timeout=None)
    return in_prose or (parse(rf"\boxed{{{_bare(answer)}}}", parsing_timeout=None) if len(answer) < 1000 else [])


def _written_out(text: str) -> str:
    number = as_number(text)
    return f"{number:f}" if number is not None and abs(number.adjusted()) < 100 else text


def _bare(answer: str) -> str:
    """Strips delimiters and units from an answer, and rewrites mixed numbers, repeating decimals and "3 million"."""
    answer = re.sub(r"\\?\$|^\\[(\[]|\\[)\]]$", "", answer.strip("* ").removesuffix(".").strip("* ")).strip()
    answer = re.sub(r"(?<=\d)(?:\\,|\{,\}|,\\!)(?=\d{3})", ",", answer)
    if found := WITH_SYMBOLS.fullmatch(answer):
        return found["number"]
    plain = VULGAR.sub(lambda found: " " + unicodedata.normalize("NFKC", found[0]).replace("\u2044", "/"), answer)
    plain = " ".join(without_markup(plain).replace("\\ ", " ").split())
    if found := IN_WORDS.fullmatch(plain):
        return f"{Decimal(found[1].replace(',', '')).scaleb(POWERS[found[2]]):f}"
    if found := MIXED.fullmatch(plain):
        return rf"{found[1] or ''}{found[2] or ''}\frac{{{found[3]}}}{{{found[4]}}}"
    if found := REPEATING.fullmatch(answer):
        whole, once, again = found.groups()
        value = Fraction(f"{whole}.{once}0") + Fraction(int(again), (10 ** len(again) - 1) * 10 ** len(once))
        return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    return number[1] if (number := WITH_UNIT.fullmatch(answer)) else answer
