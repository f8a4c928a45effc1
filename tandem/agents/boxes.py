"""An example of an agent that is written for OpenAI's client, and scores its own episode: `tandem run boxes`."""

import re

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from tandem.agents.talk import Talk
from tandem.sample import Messages

HTTP = DefaultAsyncHttpxClient()
"""All episodes share one pool of connections, since making one takes a client far longer than a short turn."""


async def search(talk: Talk) -> float:
    """Opens the box that the model names, and asks for a count in it. Only the right box shows the answer."""
    client = AsyncOpenAI(base_url=talk.base_url, api_key=talk.api_key, http_client=HTTP)
    boxes, thing, messages = talk.metadata["boxes"], talk.metadata["thing"], talk.messages

    colour = re.search("|".join(boxes), await reply(client, messages, "It is the"))
    if not colour or thing not in (contents := boxes[colour[0]]):
        return 0
    messages.append({"role": "user", "content": f"It has {contents}. How many {thing}?"})
    number = re.search(r"\d+", await reply(client, messages, "The answer is"))
    return float(bool(number and int(number[0]) == talk.label))


async def reply(client: AsyncOpenAI, messages: Messages, beginning: str) -> str:
    """Appends the model's turn. A small model needs its beginning, or it mostly learns to be brief."""
    messages.append({"role": "assistant", "content": beginning})
    completion = await client.chat.completions.create(model="policy", messages=messages, max_tokens=3)
    messages[-1]["content"] += (text := completion.choices[0].message.content or "")
    return text
