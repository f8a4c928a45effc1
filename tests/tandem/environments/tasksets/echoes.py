"""A verifiers environment that plays the user, and pays for each word that the model repeats."""

import verifiers.v1 as vf

__all__ = ["EchoesEnv", "EchoesTaskset"]


class EchoData(vf.TaskData):
    words: list[str]


class EchoTask(vf.Task[EchoData]):
    pass


class EchoesConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class EchoesEnv(vf.Env[EchoesConfig]):
    async def run(self, task, agents):
        repeated = 0
        async with agents.player.interaction(task) as interaction:
            for word in task.data.words:
                if (segment := await interaction.turn(word)).terminated:
                    break
                repeated += segment.last_reply == word
        interaction.trace.record_reward("repeated", repeated)


class EchoesTaskset(vf.Taskset[EchoTask, vf.TasksetConfig]):
    def load(self):
        return [EchoTask(EchoData(words=["red", "green", "blue"]), self.config.task)]
