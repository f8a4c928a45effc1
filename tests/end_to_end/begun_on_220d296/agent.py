"""A three-turn agent that uses only what the docs of 220d296 describe."""

import asyncio
from pathlib import Path

from tandem.agents.talk import Talk

HERE = Path(__file__).parent


async def solve(talk: Talk) -> None:
    with (HERE / "agent.log").open("a") as log:
        log.write(f"{talk.label}\n")
    talk.metadata["turns"] = []
    for role in ("tool", "user", None):
        turn = await talk.generate(max_tokens=4)
        talk.metadata["turns"].append([turn.text, turn.finish_reason, len(turn.tool_calls)])
        if role:
            talk.add(role, f"{talk.metadata['hint']}{len(talk.messages)}")
    while (HERE / f"hold-{talk.label}").exists():  # make.py kills the run while a group waits here.
        await asyncio.sleep(0.05)
