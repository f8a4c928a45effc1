"""Syncs a run's weights: picks the servers that need them, tries again if one dies, and verifies them afterwards."""

from collections import Counter
from collections.abc import Container, Sequence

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
        shared = rollout.servers.colocated_gpus
        assigned = [shared[target.index] for target in targets if shared]
        gpus = [[(slot, device) for node in nodes for device, slot in enumerate(node.slots)] for nodes in assigned]
        super().__init__([target.size for target in targets], gpus, plan.layout.colocated)
        self.ids, self._rollout, self._poll = [target.id for target in targets], rollout, poll

    def call_each(self, method: ClientMethod[*Args, R], arguments: Sequence[tuple[*Args]]) -> list[R]:
        return self._rollout.call(Fleet.update, method, dict(zip(self.ids, arguments, strict=True)), poll=self._poll)


class WeightPusher:
    """Only a server's first pushes are verified, so one that joins costs the others no checks."""

    def __init__(self, plan: Plan, trainer: TrainerGroup, rollout: RolloutClient, poll: Poll) -> None:
        self._plan, self._trainer, self._rollout, self._poll = plan, trainer, rollout, poll
        self._connected: list[SyncTarget] = []
        self._num_pushes = Counter[str]()
        self.admitted: dict[str, WeightVersion] = {}
        """The weights that this attempt has left each server with, by its URL."""
        self._last_sent: WeightVersion | None = None

    def push(self, version: WeightVersion) -> None:
        for _ in range(MAX_TRIES):
            try:
                if targets := self._rollout.call(Session.servers_to_update, version, poll=self._poll):
                    self._push_to(targets, version)
                return
            except SyncInterrupted as error:
                self._connected, problem = [], str(error)
            say(f"The weights did not arrive, and are sent again: {problem.splitlines()[0]}")
        hint = " If they can't reach the trainer, try --rollout.sync disk." * (self._plan.layout.sync == "broadcast")
        raise RunError(f"The weights did not reach the servers in {MAX_TRIES} tries.{hint}\n{problem}")

    def _push_to(self, targets: list[SyncTarget], version: WeightVersion) -> None:
        urls, held = {target.url for target in targets}, self.admitted
        up_to_date = {
            each for each in targets if self._num_pushes[each.id] and held.get(each.url, ()) == self._last_sent
        }
        self.admitted = {url: each for url, each in held.items() if url not in urls}
        new = [target for target in targets if not self._num_pushes[target.id]]
        if lora := self._plan.config.lora.adapter if self._plan.layout.sends_adapter else None:
            config, serialize = peft_config(self._plan.architecture, lora), self._trainer.serialize_adapter
            if new:  # The others have the base already.
                self._push_model(new, version)
                weight_sync.push_adapter(config, serialize("test"), self._servers(new), str(version))
                self._compare_logprobs(new, version, "test")
            weight_sync.push_adapter(config, serialize("on"), self._servers(targets), str(version))
        else:
            self._push_model(targets, version, up_to_date)
        if new:
            self._compare_logprobs(new, version)
        self._rollout.call(Fleet.admit, ids := [target.id for target in targets], version)
        self._num_pushes.update(ids)
        self.admitted |= dict.fromkeys(urls, version)

    def _push_model(
        self, targets: list[SyncTarget], version: WeightVersion, up_to_date: Container[SyncTarget] = ()
    ) -> None:
        mode, servers, self._last_sent = self._plan.layout.sync, self._servers(targets), version
        servers.up_to_date = {place for place, target in enumerate(targets) if target in up_to_date}
        if targets != self._connected:
            self._connected = targets
            if mode == "broadcast":
                weight_sync.connect(self._trainer, servers)
            else:
                servers.call_all(ServerClient.leave_group)
        weight_sync.push(self._trainer, servers, mode, str(version))
        unchecked = [target for target in targets if self._num_pushes[target.id] < CHECKED_PUSHES]
        if unchecked and self._plan.config.rollout.check_weights:
            self._compare_tensors(unchecked)

    def _servers(self, targets: list[SyncTarget]) -> RemoteServers:
        return RemoteServers(self._plan, self._rollout, targets, self._trainer.poll)

    def _compare_tensors(self, targets: list[SyncTarget]) -> None:
        """Compares names and checksums, since SGLang reports success for a tensor that it has no place for."""
        model = self._plan.architecture
        held = self._servers(targets).call_all(ServerClient.inspect_weights, model)
        expected = self._trainer.checksums({each.sharding for each in held if each.checksums})
        for target, each in zip(targets, held, strict=True):
            if problem := name_mismatch(model, each.names) or each.differs_from(expected):
                remedy = "If an SGLang option rearranges its tensors, add --rollout.check_weights false"
                raise _wrong_weights(target.url, f"it {problem}. {remedy}")

    def _compare_logprobs(self, targets: list[SyncTarget], version: WeightVersion, variant: Variant = "on") -> None:
        """Has each server sample a few tokens, and checks their log-probs."""
        urls, limit = {target.id: target.url for target in targets}, self._plan.max_logprob_gap
        probes = self._rollout.call(Session.probe, list(urls), version, poll=self._trainer.poll)
        if silent := [url for server, url in urls.items() if server not in probes]:
            raise SyncInterrupted(f"The server at {silent[0]} could not sample from them.")
        gaps = self._trainer.measure(samples := list(probes.values()), variant)
        to_base = self._trainer.measure(samples, "off") if variant == "test" else gaps
        for server, gap, other in zip(probes, gaps, to_base, strict=True):
            if other < gap / 2 and gap > MIN_ADAPTER_GAP * limit:
                raise _wrong_weights(urls[server], "it samples from the base model, without the adapter")
            if not gap <= limit:
                problem = f"its log-probs are {gap:.3g} from the trainer's, and trainer.max_logprob_gap is {limit:g}"
                raise _wrong_weights(urls[server], problem + " (with a test adapter)" * (variant == "test"))


def _wrong_weights(url: str, problem: str) -> RunError:
    return RunError(f"The server at {url} doesn't hold the weights that it was sent: {problem}. It got no request.")
