"""Writes a preview for the terminal: some of its groups, and then its figures."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tandem.report import excerpts
from tandem.run.folder import RunFolder
from tandem.system.messages import count, duration

LIMITS = excerpts.ExcerptLimits(groups=4, responses=4, characters=400)


def describe(folder: RunFolder, figures: Mapping[str, Any]) -> str:
    groups = [line for group in excerpts.of_step(folder.rollouts, 1, LIMITS) for line in _group(group)]
    parts = {key.removeprefix("reward/"): each for key, each in figures.items() if key.startswith("reward/")}
    reward = f"mean {figures['reward']:.3g}, accuracy {figures['accuracy']:.0%}{_parts(parts)}"
    rows = {
        "Sampled": f"{count(figures['samples'], 'response')} to {count(figures['groups'], 'prompt')}",
        "Reward": reward + f"; it failed on {figures['reward_failures']}" * bool(figures["reward_failures"]),
        "Signal": f"{figures['groups_with_signal']:.0%} of the groups have rewards that differ",
        "Length": f"median {figures['median_length']:,g} tokens, mean {figures['response_length']:,.0f}, longest "
        f"{figures['longest_length']:,}; {figures['truncated']:.0%} cut off",
        "A step": f"about {_span(figures['step_seconds'])}: generating {_span(figures['generate_seconds'])}, training "
        f"{_span([figures['train_seconds']])}, the weight sync {_span([figures['sync_seconds']])}",
    }
    if (draws := figures["draws"]) > 1:
        rows["A step"] += (
            f"\n{'':9}That has {draws:.2g} times the prompts, for dynamic sampling, if this signal is typical."
        )
    if steps := figures["steps"]:
        rows["The run"] = (
            f"about {_span([steps * each for each in figures['step_seconds']])} for {count(steps, 'step')}"
        )
    rows["More"] = str(folder.report)
    return "\n".join([*groups, *(f"{name:<9}{text}" for name, text in rows.items())])


def _group(group: excerpts.GroupExcerpt) -> Iterator[str]:
    yield f"Row {group.row}{f' of {group.source}' * bool(group.source)}, with the label {group.label}:"
    yield textwrap.indent(group.prompt.rstrip(), "  | ", lambda _: True)
    for each in group.responses:
        reward = "failed" if each.reward is None else f"reward {each.reward:.3g}"
        parts = _parts({name: value for name, value in each.parts.items() if name != "accuracy"})
        yield f"  {reward}{parts}, {count(each.tokens, 'token')}{', cut off' * (each.ending == 'length')}:"
        yield textwrap.indent(each.transcript, "    | ", lambda _: True)
    yield ""


def _parts(parts: Mapping[str, float]) -> str:
    return f" ({', '.join(f'{name} {value:.3g}' for name, value in parts.items())})" * bool(parts)


def _span(seconds: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:.1f} s" if each < 10 else duration(each) for each in seconds))
