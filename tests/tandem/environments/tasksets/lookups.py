"""An endless verifiers taskset with a tool server."""

import itertools

import verifiers.v1 as vf

__all__ = ["LookupsTaskset"]


class Codes(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "codes"

    @vf.tool
    def find(self, door: int) -> str:
        """Finds a door's code."""
        return f"code-{7 * door}"


class LookupData(vf.TaskData):
    door: int


class LookupConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()


class LookupTask(vf.Task[LookupData, vf.State, LookupConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Codes(config.tools)]

    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == f"code-{7 * self.data.door}")


class LookupsConfig(vf.TasksetConfig):
    task: LookupConfig = LookupConfig()


class LookupsTaskset(vf.Taskset[LookupTask, LookupsConfig]):
    INFINITE = True

    def load(self):
        return (
            LookupTask(LookupData(prompt=f"Door {door}?", door=door), self.config.task) for door in itertools.count()
        )


if __name__ == "__main__":
    Codes.run()
