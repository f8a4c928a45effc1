"""The rewards of slime's `--rm-type`, with the same values. docs/slime.md lists where they differ on purpose."""

import re
import string
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from tandem.chat import harmony
from tandem.rewards import mathematics
from tandem.rewards.answers import alternatives, as_number, box_at
from tandem.sample import Sample

Score = float | dict[str, float]

IN_TEXT = re.compile(r"^\\text\{(.+)\}$")
LAYOUT = re.compile(r"\n|\\!|\\left|\\right|\^\{\\circ\}|\^\\circ|\\[$%]|\\text\{ .*")
UNITS = re.compile(
    r"(?:degree|cm|(?:centi)?meter|mile|second|minute|hour|day|week|month|year|foot|feet|inch|yard)(?:es)?s?"
    r" *(?:\^\d+)?|\\?[$%]|\^ *\\circ|\\left|\\right|\\[,;! ]"
)
FRACTION, THOUSANDS = re.compile(r"-?\d+/\d+"), re.compile(r"(?<=\d),(?:\\! *)?(?=\d{3}(?!\d))")
ANSWER_LINE = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
DAPO_NOISE = re.compile(
    r"square|ways|integers|dollars|mph|inches|hours|km|units|points|feet|minutes|digits|cents|degrees|cm|gm|pounds"
    r"|meters|meals|edges|students|multiples|\\l?dots|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|\""
)


def reward(kind: str) -> Callable[[Sample], Score]:
    """Returns the reward for one `--rm-type`. A row may choose another with `rm_type` in its metadata."""

    def score(sample: Sample) -> Score:
        grade = KINDS[kind_of(sample.metadata) or kind]
        scores = [grade(sample.response, label) for label in alternatives(sample.label)]
        return max(scores, key=lambda each: each["score"] if isinstance(each, dict) else each)

    return score


def kind_of(metadata: dict[str, Any]) -> str:
    if (kind := str(metadata.get("rm_type") or "").strip()) and kind not in KINDS:
        raise ValueError(f"has no rm_type {kind!r:.40}, only {', '.join(KINDS)}")
    return kind


def in_box(response: str, label: str) -> float:
    given, wanted = _last_box(response), _last_box(label) if "\\boxed" in label else label
    if given is None or wanted is None:
        return 0.0
    return float(_normalized(given) == _normalized(wanted) or _same_values(_formula(given), _formula(wanted)))


def deepscaler(response: str, label: str) -> float:
    if harmony.is_harmony(response):
        return in_box(harmony.final_channel(response), label)
    if "</think>" in response:
        return in_box(response.rpartition("</think>")[2], label)
    return in_box([*response.split("###Response"), ""][1], label)


def dapo(response: str, label: str) -> dict[str, float]:
    given, wanted = _dapo_answer([*ANSWER_LINE.findall(response[-300:])][-1:]), _dapo_answer([label])
    if (number := as_number(wanted)) is not None and number == number.to_integral_value():
        wanted = f"{number.to_integral_value():f}"
    return {"score": 1.0 if given == wanted else -1.0, "acc": float(given == wanted)}


def squad_f1(response: str, label: str) -> float:
    given, wanted = _squad_words(response), _squad_words(label)
    if any(each in (["yes"], ["no"], ["noanswer"]) for each in (given, wanted)):
        return float(given == wanted)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted) or 1)


KINDS: dict[str, Callable[[str, str], Score]] = {"math": in_box, "deepscaler": deepscaler, "dapo": dapo, "f1": squad_f1}
KINDS["boxed_f1"] = lambda response, label: squad_f1(_last_box(response) or "", label)
RM_TYPES = {"math": "boxed", "deepscaler": "deepscaler", "dapo": "dapo", "f1": "squad_f1", "boxed_f1": "boxed_f1"}
"""This maps each `--rm-type` to its `reward.name`."""
REWARDS = {name: reward(kind) for kind, name in RM_TYPES.items()}


def _last_box(text: str) -> str | None:
    at = text.rfind("\\boxed")
    found = box_at(text, at + 7) if at >= 0 and text.startswith("{", at + 6) else None
    return found[0] if found else None


def _braced(text: str) -> str:
    text = re.sub(r"\\[dt]?frac *(?:(\w)|\{([^{}]*)\}) *(?:(\w)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}", text)
    return re.sub(r"\\sqrt *(\w)", r"\\sqrt{\1}", re.sub(r"\\[dt]frac", r"\\frac", text))


def _normalized(answer: str) -> str:
    """Normalizes LaTeX, so that answers that only look different become the same text."""
    text = LAYOUT.sub("", IN_TEXT.sub(r"\1", answer.strip()).strip().replace("\\\\", "\\"))
    text = _braced(re.sub(r"(^|[ {])\.", r"\g<1>0.", re.sub(r"^[^=]{0,2}=(?!.*=)", "", text))).replace(" ", "")
    return re.sub(r"^(-?\d+)/(\d+)$", r"\\frac{\1}{\2}", "1/2" if text == "0.5" else text)


def _formula(answer: str) -> str:
    """Strips units, case and spaces from an answer, and writes simple fractions as a/b."""
    text = THOUSANDS.sub("", re.sub(r" (?:or|and) ", ", ", IN_TEXT.sub(r"\1", answer.strip())).replace("{,}", ","))
    for word, power in (("million", "6"), ("billion", "9"), ("trillion", "{12}")):
        text = text.replace(word, f"*10^{power}")
    text = re.sub(r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]*)\}", r"\1", UNITS.sub("", _braced(text)))
    if re.fullmatch(r"(?:[-\d\s,()\[\]{}]|\\frac)+", text):
        text = re.sub(r"\\frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2", text)
    text = re.sub(r"(?<=\d) +(?=\d)", "+", re.sub(r"^\{(.*)\}$", r"\1", text.strip()))
    return re.sub(r"(\\[a-z]+)? +", lambda found: f"{found[1]} " if found[1] else "", text.lower()).strip()


def _same_values(given: str, wanted: str) -> bool:
    if re.sub(r"\\?[{}]| ", "", given) == re.sub(r"\\?[{}]| ", "", wanted):
        return bool(given)
    ours, theirs = _entries(given), _entries(wanted)
    if len(ours) != len(theirs) or (len(theirs) > 1 and (given[0], given[-1]) != (wanted[0], wanted[-1])):
        return False
    return all(map(_same_value, ours, theirs))


def _entries(formula: str) -> list[str]:
    return formula[1:-1].split(",") if re.fullmatch(r"[(\[][^()\[\]]+[)\]]", formula) else [formula]


def _same_value(given: str, wanted: str) -> bool:
    """Compares values. A fraction must be reduced as far as the label is, and a whole number must be worked out."""
    if given == wanted or (FRACTION.fullmatch(given) and FRACTION.fullmatch(wanted)):
        return given == wanted
    numbers = [None if "10^" in each else as_number(each) for each in (given, wanted)]
    if any(isinstance(each, Decimal) and each == each.to_integral_value() for each in numbers):
        return numbers[0] == numbers[1]
    both = re.sub(r"\\(?:sqrt|frac|cdot|times)", "", given + wanted)
    if not given or len({*filter(str.isalpha, both)}) > 2 or re.search(r"\^\{?\d\d|[=,]", both):
        return False
    return mathematics.exactly_equal(given, wanted)


def _dapo_answer(lines: list[str]) -> str | None:
    """Strips units and markup from an answer, which in DAPO's data is a whole number."""
    if not lines:
        return None
    text = re.sub(r"an? |\\\$|\\? ", "", lines[0].rpartition("=")[2]).replace(".$", "$").replace("mbox", "text")
    text = re.sub(r"\\text\{[ms.]?\}(?:\^[23])?", "", DAPO_NOISE.sub("", text))
    text = text.split("$")[1] if text.count("$") > 1 else text.replace("$", "")
    for _ in range(2):
        text = re.sub(r"\\(?:text|textbf|overline|boxed)\{([^{}]*)\}", r"\1", text)
    return text.replace(",", "").strip() if text.replace(",", "").isdigit() else text.strip()


def _squad_words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))).split()
