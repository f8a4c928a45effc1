"""gpt-oss's harmony format, in which a turn is several messages, each on a channel: analysis, commentary or final."""

import re
from dataclasses import dataclass

END, CALL = "<|end|>", "<|call|>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
ASSISTANT = "<|start|>assistant"
HEADER = re.compile(r"(?:\A|<\|start\|>assistant)(?: ?to=[^\s<]+ ?)?<\|channel\|>")
BOUNDARY = re.compile(r"<\|(?:start|end|call|return)\|>")
CHANNEL, RECIPIENT = re.compile(r"<\|channel\|>\s*(\w+)"), re.compile(r"\bto=([^\s<]+)")
AUTHOR = re.compile(r"(?!to=)[^\s<]*")


@dataclass(frozen=True)
class HarmonyMessage:
    channel: str
    recipient: str
    """The tool that the message calls, if any."""
    text: str


def is_harmony(reply: str) -> bool:
    return "<|channel|>" in reply and bool(HEADER.search(reply))


def read_messages(reply: str) -> list[HarmonyMessage]:
    """Splits a reply into its messages. The prompt has the first one's author, and the last may lack its end token."""
    messages = []
    for at, piece in enumerate(BOUNDARY.split(reply)):
        header, has_text, text = piece.partition("<|message|>")
        channel, recipient, author = CHANNEL.search(header), RECIPIENT.search(header), AUTHOR.match(header)
        if not (at or has_text or channel) and piece:  # The prompt opened this message, and a later one answers.
            messages.append(HarmonyMessage("analysis", "", piece))
        elif has_text and (not author or author[0] in ("", "assistant")):
            tool = recipient[1].removeprefix("functions.") if recipient else ""
            messages.append(HarmonyMessage(channel[1] if channel else "", tool, text))
    return messages


def final_channel(reply: str) -> str:
    """Returns the answer, which is empty if the model never got to it."""
    answers = [each.text for each in read_messages(reply) if each.channel == "final" and not each.recipient]
    return answers[-1] if answers else ""


def write_reply(reasoning: str, content: str) -> str:
    """Returns a reply as the model would write it, without its end token."""
    return f"{ANALYSIS}{reasoning}{END}{ASSISTANT}" * bool(reasoning) + FINAL + content


def is_in_analysis(text: str, offset: int) -> bool:
    return text.startswith(ASSISTANT + ANALYSIS, max(0, text.rfind("<|start|>", 0, offset)))
