"""A verifiers taskset of one turn, with two weighted rewards and a metric."""

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]


class SumData(vf.TaskData):
    answer: int


class SumTask(vf.Task[SumData]):
    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == str(self.data.answer))

    @vf.reward(weight=0.5)
    async def brief(self, trace: vf.Trace) -> float:
        return 1 / (1 + len(trace.last_reply))

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class SumsConfig(vf.TasksetConfig):
    size: int = 60


class SumsTaskset(vf.Taskset[SumTask, SumsConfig]):
    def load(self):
        for number in range(self.config.size):
            yield SumTask(SumData(prompt=f"{number}+1", system_prompt="Add.", answer=number + 1), self.config.task)
