"""A verifiers taskset whose author put its tool server in a hosted sandbox. It is only ever refused."""

import verifiers.v1 as vf

__all__ = ["HostedTaskset"]


class HostedConfig(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig(runtime=vf.PrimeConfig())


class HostedTaskset(vf.Taskset[vf.Task, HostedConfig]):
    def load(self):
        return []
