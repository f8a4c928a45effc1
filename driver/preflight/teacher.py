"""Checks that a teacher reads token ids as the student does. Another vocabulary would give no error, only nonsense."""

from contextlib import suppress
from pathlib import Path

from driver.preflight.servers import ServerProbe
from tandem.chat.tokenizer import Tokenizer
from tandem.system.environment import TEACHER_KEY
from tandem.system.errors import InputError

PROBE_TOKENS = 48
REMEDY = "Distillation needs a teacher with the student's tokenizer"


def check_vocabulary(student: Path, teacher: Path, vocab_size: int, name: str) -> None:
    """An id that only one of them has a word for is allowed: a family's larger models pad the vocabulary more."""
    ours, theirs = Tokenizer(student), Tokenizer(teacher)
    for token in range(vocab_size):
        if (word := ours.word_of(token)) is not None and word != (other := theirs.word_of(token)):
            raise InputError(f"{name} has another vocabulary: its token {token} is {other!r}, not {word!r}. {REMEDY}.")


def check_remote_teacher(url: str, key: str, student: Path, vocab_size: int) -> None:
    """Has the server score a text made of words from all over the vocabulary, and compares the ids that it reports."""
    probe, ours = ServerProbe(url, key, "teacher.url", TEACHER_KEY), Tokenizer(student)
    folder = Path(probe.request("model_info").get("tokenizer_path") or "")
    with suppress(OSError):  # Its files may lie on another machine.
        if folder.is_absolute() and (folder / "config.json").is_file():
            check_vocabulary(student, folder, vocab_size, f"teacher.url: the server at {url}")
    words = ours.decode(range(0, vocab_size, max(1, vocab_size // PROBE_TOKENS))).replace(
        "\N{REPLACEMENT CHARACTER}", ""
    )
    text = f"A {words}{ours.word_of(ours.end_token)}"
    scoring = {"sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 0}
    entries = probe.request("generate", text=text, **scoring).get("meta_info", {}).get("input_token_logprobs")
    if not entries:
        raise probe.error("doesn't give the log-probs of a prompt")
    expected = ours.encode(text, rendered=True)
    if [token for _, token, *_ in entries][-len(expected) :] != expected:
        raise probe.error(f"has another vocabulary: it gives a text other token ids. {REMEDY}")
