"""Brings the trainer's weights to the servers, and checks them there. A server may die at any point of it."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from actors.cluster.waiting import Meanwhile
from actors.controller.rollout_client import RolloutClient
from actors.controller.trainer_group import TrainerGroup
from actors.rollout.session import Target
from actors.servers.client import ServedWeights, ServerClient
from actors.servers.fleet import Action
from actors.servers.monitor import Version
from actors.weights.buckets import buckets_of
from tandem.models.served import name_mismatch
from tandem.plan import Plan
from tandem.system.errors import RunError
from tandem.system.messages import say

MAX_TRIES = 5
CHECKED_PUSHES = 2
"""At the first, a server may hold the same weights already. By the second they have moved."""


class SyncInterrupted(Exception):
    """A sync broke off, and can begin again."""


class WeightSync:
    def __init__(self, plan: Plan, trainer: TrainerGroup, rollout: RolloutClient, meanwhile: Meanwhile) -> None:
        self._plan, self._trainer, self._rollout, self._meanwhile = plan, trainer, rollout, meanwhile
        self._buckets = buckets_of(plan.architecture, plan.layout.dtype, plan.layout.bucket_bytes)
        self._targets: list[Target] = []
        self._num_pushes = 0

    def push(self, version: Version) -> None:
        for _ in range(MAX_TRIES):
            try:
                if targets := self._rollout.call("wanting", version, meanwhile=self._meanwhile):
                    self._push_to(targets, version)
                return
            except SyncInterrupted as error:
                self._targets, problem = [], str(error)
            say(f"The weights did not arrive, and are sent again: {problem.splitlines()[0]}")
        hint = " If they can't reach the trainer, try --rollout.sync disk." * (self._plan.layout.sync == "broadcast")
        raise RunError(f"The weights did not reach the servers in {MAX_TRIES} tries.{hint}\n{problem}")

    def _push_to(self, targets: list[Target], version: Version) -> None:
        layout = self._plan.layout
        if targets != self._targets:
            self._targets, self._num_pushes = targets, 0
            self._join() if layout.sync == "broadcast" else self._on_all(ServerClient.leave_link)
        {"broadcast": self._broadcast, "handles": self._hand_over, "disk": self._through_disk}[layout.sync]()
        self._on_all(ServerClient.end_update, str(version))

        if self._num_pushes < CHECKED_PUSHES and self._plan.config.rollout.check_weights:
            self._compare_tensors()
        agreed = [target.id for target in targets] if self._num_pushes else self._compare_logprobs(version)
        self._rollout.call("admit", agreed, version)
        self._num_pushes += 1

    def _join(self) -> None:
        *first_ranks, size = accumulate((target.size for target in self._targets), initial=1)
        link = self._trainer.open_link(size)
        self._together("join", ServerClient.join, lambda at: (link, first_ranks[at]))

    def _broadcast(self) -> None:
        self._begin()
        self._together("broadcast", ServerClient.receive_broadcast, lambda _: (self._buckets, self._plan.layout.dtype))

    def _hand_over(self) -> None:
        """Each GPU of a server gets its handle from the rank on that GPU, which meanwhile fills the next bucket."""
        seats = [self._rollout.seats[target.index] for target in self._targets]
        takers = [[(slot, device) for seat in own for device, slot in enumerate(seat.slots)] for own in seats]
        coming = self._trainer.stage(0, takers)
        self._begin()
        for number in range(1, len(self._buckets) + 1):
            handles = coming()
            coming = self._trainer.stage(number, takers) if number < len(self._buckets) else list
            self._on_each(ServerClient.take_handles, lambda at: (handles[at],))  # noqa: B023 (it is called at once)
        self._trainer.unstage()

    def _through_disk(self) -> None:
        with self._trainer.on_disk() as folder:
            self._begin()
            self._on_all(ServerClient.load_folder, folder)

    def _begin(self) -> None:
        self._on_all(ServerClient.begin_update, self._plan.layout.colocated)

    def _compare_tensors(self) -> None:
        """SGLang takes a tensor that it has no place for, and says that all went well."""
        model = self._plan.architecture
        held: list[ServedWeights] = self._on_all(ServerClient.holding, model)
        expected = self._trainer.checksums({each.sharding for each in held if each.checksums})
        for target, each in zip(self._targets, held, strict=True):
            if problem := name_mismatch(model, each.names) or each.differs_from(expected):
                raise self._wrong(
                    target.url,
                    f"it {problem}. If an SGLang option rearranges its tensors, add --rollout.check_weights false",
                )

    def _compare_logprobs(self, version: Version) -> list[str]:
        """A server that is new to this trainer samples a few tokens, and serves only if the trainer agrees on them."""
        urls, limit = {target.id: target.url for target in self._targets}, self._plan.max_logprob_gap
        probes = self._rollout.call("probe", list(urls), version, meanwhile=self._trainer.tend)
        for server, gap in zip(probes, self._trainer.measure(list(probes.values())), strict=True):
            if not gap <= limit:
                raise self._wrong(
                    urls[server],
                    f"its log-probs are {gap:.3g} from the trainer's, and trainer.max_logprob_gap is {limit:g}",
                )
        return list(probes)

    def _wrong(self, url: str, how: str) -> RunError:
        return RunError(f"The server at {url} doesn't hold the weights that it was sent: {how}. It got no request.")

    def _together(self, trainer_side: str, action: Action, arguments: Callable[[int], tuple[Any, ...]]) -> None:
        self._trainer.begin_on_link(trainer_side)
        try:
            self._on_each(action, arguments)
        except SyncInterrupted:
            self._trainer.finish_on_link()
            raise
        if problem := self._trainer.finish_on_link():
            raise SyncInterrupted(problem)

    def _on_all(self, action: Action, *arguments: object) -> list[Any]:
        return self._on_each(action, lambda _: arguments)

    def _on_each(self, action: Action, arguments: Callable[[int], tuple[Any, ...]]) -> list[Any]:
        """If the session was replaced, the new one knows none of these servers, and says so."""
        by_id = {target.id: arguments(at) for at, target in enumerate(self._targets)}
        if isinstance(results := self._rollout.call("update", action, by_id, meanwhile=self._trainer.tend), str):
            raise SyncInterrupted(results)
        return results
