"""Finds the letter that a response chooses."""

import re

from tandem.rewards.answers import HASHED, TAGGED, after_thinking, boxed, without_markup

ANNOUNCEMENTS = [
    re.compile(words, re.IGNORECASE)
    for words in (
        r"""(?<!other )(?<!wrong )\banswer(?:[*"]*:| is\b|[* ]*(?=\n))|\u7b54\u6848[\u662f\u4e3a\uff1a:]""",
        r"(?<!other )(?<!wrong )\b(?:option|choice) is\b",
        r"(?=\b(?:option|choice) \W*[A-J]\W* is (?:the )?(?:correct|right)\b)",
    )
]
SMALL_LETTER = re.compile(r"\W*([a-j])[^\w\n]*(?:\n|$)")
LETTER = re.compile(r"\W*(?i:option |choice )?\W*([A-J])\b")
LEADING = re.compile(r"[*($]*([A-J])(?=[*).:$]| *$)", re.MULTILINE)
LISTED = re.compile(r"[*( ]*A[*).:]+ .*\n[*( ]*B[*).:]+ ")
ANOTHER = re.compile(
    r"[^\w\n.:]*(?:\b(?:or|and)\b(?: (?:maybe|perhaps|possibly|also))?[^\w\n]*[A-J]\b"
    r"|(?<!- )[A-J]\b(?!'| (?!or\b|and\b)[a-z]))"
)
"""Matches a second letter after the first, which means that the response chose several."""
FORMULA = re.compile(r"'|\s*(?:[=+/^_<>]|\\(?![)\] ,;]|q?quad)|-\w|\*\s*\w+\s*$)|\(")
A_WORD = re.compile(r" (?!(?:because|since|as|which|is|and|but|so|given|due|for|with|based|here|in|by|from)\b)[a-z]")
"""Matches a word after A or I, which makes those an article and a pronoun, not a choice."""


def chosen(response: str) -> str | None:
    """Returns the last letter that is marked as the answer, or None if there is none or several are chosen."""
    text = after_thinking(response)
    in_box = without_markup(boxed(text) or "")  # In a box, a lower-case letter is a variable.
    marked = [in_box, *TAGGED.findall(text)[-1:], *HASHED.findall(text)[-1:]]
    for words in ANNOUNCEMENTS:
        marked += [text[found.end() : found.end() + 200] for found in words.finditer(text)][::-1]
    for answer, pattern in [*((without_markup(each), LETTER) for each in marked), (text, LEADING)]:
        if pattern is LETTER and (small := SMALL_LETTER.match(answer)) and answer != in_box:
            return small[1].upper()
        if not (found := pattern.match(answer)):
            continue
        if pattern is LEADING and LISTED.match(text):  # The response only lists the options.
            return None
        rest = answer[found.end() :]
        if ANOTHER.match(rest):
            return None
        if not (FORMULA.match(rest) or (found[1] in "AI" and A_WORD.match(rest))):
            return found[1]
    return None
