"""A reward for one sample and a reward for a group, which use only what the docs of 220d296 describe."""

from tandem.sample import Sample


def reward(sample: Sample) -> dict:
    return {
        "reward": float((sample.response_tokens % 2 == sample.label % 2).mean()),
        "asked": float(f"Say {sample.label}" in sample.prompt),
        "turns": len(sample.metadata["turns"]),
        "messages": len(sample.messages),
        "last_turn": float(sample.response == sample.metadata["turns"][-1][0]),
        "ended": float(sample.finish_reason in ("stop", "length")),
        "prompt_tokens": len(sample.prompt_tokens),
    }


async def likeliest(samples: list[Sample]) -> list[bool]:
    best = max(each.logprobs.sum() for each in samples)
    return [bool(each.logprobs.sum() == best) for each in samples]
