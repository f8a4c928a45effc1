"""Syncs a run's weights: picks the servers that need them, tries again if one dies, and verifies them afterwards."""

from collections.abc import Sequence

from actors.cluster.remote import Args, Poll, R
from actors.controller.rollout_client import RolloutClient
from actors.controller.trainer_group import TrainerGroup
from actors.rollout.session import Session, SyncTarget
from actors.servers import weight_sync
from actors.servers.client import ServerClient
from actors.servers.fleet import Fleet
from actors.servers.monitor import WeightVersion
from actors.servers.weight_sync import ClientMethod, ServerGroup
from actors.weights.transfer.protocol import SyncInterrupted
from tandem.models.adapters.lora import Variant
from tandem.models.adapters.peft_folder import peft_config
from tandem.models.served import name_mismatch
from tandem.plan import Plan
from tandem.system.errors import RunError
from tandem.system.messages import say

MAX_TRIES = 5
CHECKED_PUSHES = 2
"""How many pushes have their checksums compared. The first may bring the weights that a server holds already."""
MIN_ADAPTER_GAP = 0.2
"""Below this fraction of the allowed gap, being nearer to the base than to the test adapter may be rounding."""


class RemoteServers(ServerGroup):
    """Servers that are reached through the session. A new session knows none of their ids, which interrupts a sync."""

    def __init__(self, plan: Plan, rollout: RolloutClient, targets: list[SyncTarget], poll: Poll) -> None:
        assigned = [rollout.server_gpus[target.index] for target in targets if rollout.server_gpus]
        gpus = [[(slot, device) for node in nodes for device, slot in enumerate(node.slots)] for nodes in assigned]
        super().__init__([target.size for target in targets], gpus, plan.layout.colocated)
        self.ids, self._rollout, self._poll = [target.id for target in targets], rollout, poll

    def call_each(self, method: ClientMethod[*Args, R], arguments: Sequence[tuple[*Args]]) -> list[R]:
        return self._rollout.call(Fleet.update, method, dict(zip(self.ids, arguments, strict=True)), poll=self._poll)


class WeightPusher:
    def __init__(self, plan: Plan, trainer: TrainerGroup, rollout: RolloutClient, poll: Poll) -> None:
        self._plan, self._trainer, self._rollout, self._poll = plan, trainer, rollout, poll
        self._targets: list[SyncTarget] = []
        self._num_pushes = 0

    def push(self, version: WeightVersion) -> None:
        for _ in range(MAX_TRIES):
            try:
                if targets := self._rollout.call(Session.servers_to_update, version, poll=self._poll):
                    self._push_to(targets, version)
                return
            except SyncInterrupted as error:
                self._targets, problem = [], str(error)
            say(f"The weights did not arrive, and are sent again: {problem.splitlines()[0]}")
        hint = " If they can't reach the trainer, try --rollout.sync disk." * (self._plan.layout.sync == "broadcast")
        raise RunError(f"The weights did not reach the servers in {MAX_TRIES} tries.{hint}\n{problem}")

    def _push_to(self, targets: list[SyncTarget], version: WeightVersion) -> None:
        mode, servers = self._plan.layout.sync, RemoteServers(self._plan, self._rollout, targets, self._trainer.poll)
        if targets != self._targets:
            self._targets, self._num_pushes = targets, 0
            if mode == "broadcast":
                weight_sync.connect(self._trainer, servers)
            else:
                servers.call_all(ServerClient.leave_group)
        lora = self._plan.config.lora.adapter if self._plan.layout.sends_adapter else None
        if not (lora and self._num_pushes):  # Under an adapter, the base goes only to servers that are new to us.
            weight_sync.push(self._trainer, servers, mode, str(version))
            if self._num_pushes < CHECKED_PUSHES and self._plan.config.rollout.check_weights:
                self._compare_tensors(servers)
        if lora:
            config = peft_config(self._plan.architecture, lora)
            if not self._num_pushes:
                weight_sync.push_adapter(config, self._trainer.serialize_adapter("test"), servers, str(version))
                self._compare_logprobs(version, "test")
            weight_sync.push_adapter(config, self._trainer.serialize_adapter("on"), servers, str(version))
        verified = servers.ids if self._num_pushes else self._compare_logprobs(version)
        self._rollout.call(Fleet.admit, verified, version)
        self._num_pushes += 1

    def _compare_tensors(self, servers: ServerGroup) -> None:
        """Compares names and checksums, since SGLang reports success for a tensor that it has no place for."""
        model = self._plan.architecture
        held = servers.call_all(ServerClient.inspect_weights, model)
        expected = self._trainer.checksums({each.sharding for each in held if each.checksums})
        for target, each in zip(self._targets, held, strict=True):
            if problem := name_mismatch(model, each.names) or each.differs_from(expected):
                remedy = "If an SGLang option rearranges its tensors, add --rollout.check_weights false"
                raise _wrong_weights(target.url, f"it {problem}. {remedy}")

    def _compare_logprobs(self, version: WeightVersion, variant: Variant = "on") -> list[str]:
        """Has each server sample a few tokens, and checks their log-probs. Returns the ids of those that answered."""
        urls, limit = {target.id: target.url for target in self._targets}, self._plan.max_logprob_gap
        probes = self._rollout.call(Session.probe, list(urls), version, poll=self._trainer.poll)
        gaps = self._trainer.measure(samples := list(probes.values()), variant)
        to_base = self._trainer.measure(samples, "off") if variant == "test" else gaps
        for server, gap, other in zip(probes, gaps, to_base, strict=True):
            if other < gap / 2 and gap > MIN_ADAPTER_GAP * limit:
                raise _wrong_weights(urls[server], "it samples from the base model, without the adapter")
            if not gap <= limit:
                problem = f"its log-probs are {gap:.3g} from the trainer's, and trainer.max_logprob_gap is {limit:g}"
                raise _wrong_weights(urls[server], problem + " (with a test adapter)" * (variant == "test"))
        return list(probes)


def _wrong_weights(url: str, problem: str) -> RunError:
    return RunError(f"The server at {url} doesn't hold the weights that it was sent: {problem}. It got no request.")
