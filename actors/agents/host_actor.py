"""Spreads the agents' workers over the cluster's other nodes. Their actors end with the session that started them."""

from dataclasses import dataclass

import ray

from actors.agents.host import AgentHost, LocalHost
from actors.agents.protocol import AgentSetup, HostAddress
from actors.cluster import placement
from actors.cluster.node import enter_node
from actors.cluster.remote import Actor
from tandem.plan import Plan


class AgentHostActor:
    def __init__(self, plan: Plan, setup: AgentSetup, number: int) -> None:
        self._plan, self._setup, self._number = plan, setup, number
        self._host: LocalHost | None = None

    async def address(self, failed: HostAddress | None = None) -> HostAddress:
        self._host = self._host or LocalHost(self._setup, enter_node(self._plan, f"agents-{self._number}")[0])
        return await self._host.address(failed)


@dataclass(frozen=True)
class RemoteHost:
    actor: Actor[AgentHostActor]

    async def address(self, failed: HostAddress | None = None) -> HostAddress:
        return await self.actor.submit(AgentHostActor.address, failed)


def other_hosts(plan: Plan, setup: AgentSetup) -> list[tuple[AgentHost, int]]:
    """Returns a host on each other node, with its number of CPUs. More nodes than the run has need a worker count."""
    here, config = ray.get_runtime_context().get_node_id(), plan.config
    nodes = [each for each in ray.nodes() if each["Alive"] and each["NodeID"] != here and each["Resources"].get("CPU")]
    nodes.sort(key=lambda node: (-node["Resources"]["CPU"], node["NodeID"]))
    hosts: list[tuple[AgentHost, int]] = []
    for number, node in enumerate(nodes[: (config.rollout.agent_workers or config.cluster.nodes) - 1], start=1):
        options = placement.options(plan) | {"scheduling_strategy": placement.on_node(node["NodeID"])}
        actor = Actor.start(options, AgentHostActor, plan, setup, number)
        hosts.append((RemoteHost(actor), int(node["Resources"]["CPU"])))
    return hosts
