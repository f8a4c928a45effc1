"""The fields of a chat message that both the data readers and the templates use."""

from tandem.sample import Message

REASONING = "reasoning_content"
WEIGHTS = ("weight", "step_loss_mask", "loss", "loss_scale")


def is_trained(message: Message) -> bool:
    """Whether SFT trains on this message."""
    if message["role"] != "assistant":
        return False
    weights = {name: message[name] for name in WEIGHTS if name in message}
    if invalid := [f"`{name}` {value!r:.20}" for name, value in weights.items() if value not in (0, 1)]:
        raise ValueError(f"has a message with {invalid[0]}, but a turn is trained or not: give 1 or 0")
    return all(weights.values())


def refuse_image(_: object) -> str:
    raise ValueError("has an image where only text can be")
