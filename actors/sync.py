"""Brings the trainer's weights to the servers, and checks them there. A server may die at any point of it."""

from actors.rollout.fleet import Version
from actors.rollout.serving import Rollout
from actors.trainer.ranks import Ranks
from actors.waiting import Meanwhile
from tandem.errors import RunError
from tandem.messages import say
from tandem.plan import Plan

MAX_TRIES = 5


class WeightSync:
    def __init__(self, plan: Plan, trainer: Ranks, rollout: Rollout, meanwhile: Meanwhile) -> None:
        self._plan, self._trainer, self._rollout, self._meanwhile = plan, trainer, rollout, meanwhile
        self._linked: list[str] = []

    def push(self, version: Version) -> None:
        for _ in range(MAX_TRIES):
            servers = self._rollout.call("wanting", version, meanwhile=self._meanwhile)
            if not servers or not (problem := self._push_to(servers, version)):
                return
            self._linked = []
            say(f"The weights did not arrive, and are sent again: {problem.splitlines()[0]}")
        raise RunError(f"The weights did not reach the servers in {MAX_TRIES} tries. {problem}")

    def _push_to(self, servers: list[str], version: Version) -> str | None:
        """Returns what went wrong."""
        is_new = servers != self._linked
        if is_new:
            self._link = self._trainer.offer_link(len(servers))
            if problem := self._together("join", "join", self._link, servers):
                return problem
            self._linked = servers
        if problem := self._together("send_weights", "receive_weights", self._link, servers, version, not is_new):
            return problem
        if is_new:
            self._check(servers)
        return None

    def _together(self, trainer_side: str, session_side: str, *arguments: object) -> str | None:
        self._trainer.begin_on_link(trainer_side)
        # If the session was replaced, the new one knows none of these servers, and says so.
        problem = self._rollout.call(session_side, *arguments, meanwhile=self._trainer.tend)
        ours = self._trainer.finish_on_link()
        return problem or ours

    def _check(self, servers: list[str]) -> None:
        """A server that is new to this trainer samples a few tokens, and serves only if the trainer agrees on them."""
        probes = self._rollout.call("probe", servers, meanwhile=self._trainer.tend)
        gaps = self._trainer.measure([sample for _, sample in probes.values()])
        for (url, _), gap in zip(probes.values(), gaps, strict=True):
            if not gap <= self._plan.max_logprob_gap:
                raise RunError(
                    f"The server at {url} doesn't hold the weights that it was sent: its log-probs are {gap:.3g} from "
                    f"the trainer's, and trainer.max_logprob_gap is {self._plan.max_logprob_gap:g}. It got no request."
                )
        self._rollout.call("admit", list(probes))
