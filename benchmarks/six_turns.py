"""The agent of the step benchmark. Each of its turns has the full length, and counts as a call of the same tool."""

from typing import Any

TURNS, TURN_TOKENS = 6, 16


def search() -> str:
    """Searches the notes."""
    return "Found three notes: Amy went out and bought 41 pens, Ben bought 17 cups, and Eva bought 63 hats."


async def agent(talk: Any) -> None:
    for turn in range(TURNS):
        if turn:
            talk.add("tool", search())
        await talk.generate(TURN_TOKENS)
