"""Warns of batches from which little can be learned, and names the cause that the samples show."""

from collections import Counter
from collections.abc import Callable

from tandem.algorithms.advantages import is_informative
from tandem.algorithms.presets import Algorithm
from tandem.batch.statistics import has_failed, rewards_differ
from tandem.config.schema import Config
from tandem.sample import FAILED, Limit, Sample

FLAT_BATCHES = 3
"""So many batches in a row must have equal rewards in every group before a warning, since one may be chance."""
LOW_TEMPERATURE, FEW_TOKENS = 0.5, 4
COLLAPSED = "the model has collapsed, which `entropy` shows and a lower optimizer.lr may prevent"
CUT_BY: dict[Limit, str] = {
    "max_tokens": "{} is too low, or the model loops or never writes its end token, as a base model under a chat "
    "template does.",
    "turn": "The agent's own limit on a turn's tokens is too low. They were within {}.",
    "tool_results": "Tools' results and other messages took most of {}. Shorten them, or raise it.",
    "context": "The agent's prompts and turns have filled data.max_tokens or the model's context.",
    "max_sequences": "The episodes have reached rollout.max_sequences, since each rewritten history starts one.",
}


class Warner:
    def __init__(self, algorithm: Algorithm, config: Config, notify: Callable[[str], None]) -> None:
        self._algorithm, self._config, self._notify = algorithm, config, notify
        self._num_unrewarded = self._num_flat = self._num_cut = self._num_short = 0
        self._has_varied = False
        """Whether an earlier batch's responses differed. If they no longer do, the settings are not the cause."""

    def check(self, groups: list[list[Sample]]) -> None:
        scored, muted = [each for group in groups for each in group if each.reward is not None], self._config.run.mute
        if "equal_rewards" not in muted and not self._algorithm.distill:
            self._warn_if_unrewarded(scored)
            self._warn_if_flat(groups, scored)
        if not ("cut_off" in muted or self._config.rollout.ignore_eos or self._num_unrewarded):
            self._warn_if_cut_off(scored)
        self._has_varied = self._has_varied or not all(map(_are_the_same, groups))

    def check_kept(self, num_kept: int, groups: list[list[Sample]]) -> None:
        """Warns if dynamic sampling has run out of draws."""
        wanted = self._config.rollout.prompts
        self._num_short = (self._num_short + 1) * (num_kept < wanted)
        if self._num_short.bit_count() != 1:
            return
        num_failed = sum(sum(not has_failed(each) for each in group) < min(2, len(group)) for group in groups)
        if 2 * num_failed >= len(groups) - num_kept:
            cause = f"In {num_failed}, the reward or the agent failed: see logs/session.log."
        elif self._config.algorithm.filter:
            cause = "algorithm.filter refuses too many, or algorithm.max_draws is too low."
        else:
            flat = [group for group in groups if not is_informative(group)]
            why = self._why_equal(flat)
            cause = (
                f"In the {len(flat)} skipped, {why[0].lower()}{why[1:]} A higher algorithm.max_draws would draw more."
            )
        problem = f"Dynamic sampling kept only {num_kept} of {len(groups)} groups, and a step wants {wanted}."
        self._notify(f"WARNING: {problem}{' It trains on those.' * bool(num_kept)} {cause}")

    def _warn_if_unrewarded(self, scored: list[Sample]) -> None:
        first = scored[0]
        unrewarded = all(sample.reward == first.reward for sample in scored) and (first.reward or 0) <= 0
        self._num_unrewarded = (self._num_unrewarded + 1) * unrewarded
        if (number := self._num_unrewarded).bit_count() != 1:
            return
        if not (cause := self._of_the_reward(scored)):
            if cause := self._cut_off(scored):
                cause += " Or the reward wants a form that the model never writes."
            elif not any(each.response.strip() for each in scored):
                cause = "All responses are empty: check the prompt's end with `tandem data`, and rollout.stop."
            else:
                cause = "The task may be too hard, or the reward may want a form that the model never writes."
        batches = "this whole batch" if number == 1 else f"{number} whole batches in a row"
        self._notify(
            f"WARNING: Every sample of {batches} scored {first.reward:g}, so nothing is learned. {cause} For the label "
            f"{_abridged(first.label, 60)}, one response was:\n  {_abridged(first.response, 300)}"
        )

    def _warn_if_flat(self, groups: list[list[Sample]], scored: list[Sample]) -> None:
        flat = self._algorithm.compares_samples and not (self._num_unrewarded or any(map(rewards_differ, groups)))
        has_pair = any(sum(each.reward is not None for each in group) > 1 for group in groups)  # The rest failed.
        self._num_flat = (self._num_flat + 1) * (flat and has_pair)
        if self._num_flat % FLAT_BATCHES == 0 and (self._num_flat // FLAT_BATCHES).bit_count() == 1:
            problem = f"In {self._num_flat} batches, no group's rewards differed, so nothing is learned."
            self._notify(f"WARNING: {problem} {self._of_the_reward(scored) or self._why_equal(groups)}")

    def _warn_if_cut_off(self, scored: list[Sample]) -> None:
        if problem := self._cut_off(scored):
            self._num_cut += 1
            if self._num_cut in (1, 10, 100, 1000):
                self._notify(f"WARNING: {problem}")

    def _of_the_reward(self, scored: list[Sample]) -> str | None:
        """Finds a cause of equal rewards that has nothing to do with the responses."""
        if 2 * sum(FAILED in each.parts for each in scored) > len(scored):
            return "The reward failed, and they got reward.on_failure: see logs/session.log."
        return None if self._config.reward.weight or self._config.reward.add else "reward.weight is 0."

    def _why_equal(self, groups: list[list[Sample]]) -> str:
        rollout, scored = self._config.rollout, [each for group in groups for each in group if each.reward is not None]
        rewards, solved = {each.reward or 0 for each in scored}, {each.parts.get("accuracy", 0) >= 1 for each in scored}
        if len(rewards) == 1 and solved == {True}:
            return "All samples scored the same: the task is solved, or the reward doesn't look at the response."
        if all(map(_are_the_same, groups)):
            causes = {
                "rollout.temperature is too low": rollout.temperature < LOW_TEMPERATURE,
                "rollout.top_p or rollout.top_k leaves too little choice": rollout.mask_size,
                "they are too short to differ": max(each.num_trained for each in scored) <= FEW_TOKENS,
            }
            named = [each for each, holds in causes.items() if holds and not self._has_varied]
            return f"A prompt's responses are all the same: {', or '.join([*named, COLLAPSED])}."
        if len(rewards) > 2:
            return "The reward differs between prompts and not between responses: check that it looks at the response."
        if len(rewards) == 2:
            return "Each prompt is always solved or never: try more rollout.samples, or prompts of medium difficulty."
        return f"All samples scored {min(rewards):g}: the task is too hard, or the reward doesn't look at the response."

    def _cut_off(self, scored: list[Sample]) -> str | None:
        """Describes the cut-off responses, if they are over half, with the limit that cut most of them."""
        cut, tasks = [each for each in scored if each.finish_reason == "length"], self._config.sources

        def limit_of(sample: Sample) -> Limit | None:
            if sample.cut_by or sample.messages:
                return sample.cut_by  # An episode from the journal has none.
            return "max_tokens" if len(sample.response_tokens) >= tasks[sample.source].max_tokens else "turn"

        limits = Counter((limit, each.source) for each in cut if (limit := limit_of(each)))
        if 2 * len(cut) <= len(scored) or not limits:
            return None
        [((limit, name), number)] = limits.most_common(1)
        own = self._config.data.sources.get(name)
        key = f"data.sources.{name}.max_tokens" if own and own.max_tokens else "rollout.max_tokens"
        setting = f"{key} ({tasks[name].max_tokens})"
        some = f" That is the cause for {number / len(cut):.0%} of them." * (number < len(cut))
        return f"{len(cut) / len(scored):.0%} of the responses were cut off. {CUT_BY[limit].format(setting)}{some}"


def _are_the_same(group: list[Sample]) -> bool:
    return len({each.response_tokens.tobytes() for each in group}) == 1


def _abridged(value: object, each_end: int) -> str:
    """Cuts out the middle of a long text, since the answer is usually at the end."""
    text = repr(value)
    return text if len(text) <= 2 * each_end else f"{text[:each_end]} [...] {text[-each_end:]}"
