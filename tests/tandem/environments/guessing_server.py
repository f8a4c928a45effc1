"""Two OpenEnv environments, served by the real package. Usage: guessing_server.py DESCRIPTOR"""

import random
import socket
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    """A wrong guess costs 0.125, the right one earns 1, and there are four."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, highest=8):
        self.secret, self.left = random.Random(seed).randint(1, highest), 4
        return Hint(hint=f"1 to {highest}", metadata={"secret": self.secret})

    def step(self, action):
        if action.number < 0:
            raise ValueError("No negative numbers.")
        self.left -= 1
        if action.number == self.secret:
            return Hint(hint="right", reward=1, done=True)
        return Hint(hint="higher" if action.number < self.secret else "lower", reward=-0.125, done=not self.left)


class Doubling(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("doubling")

        @tools.tool
        def double(number: int) -> int:
            return 2 * number

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation(metadata={"task": "Double 21."})

    def _step_impl(self, action, **options):
        raise ValueError("Call a tool.")


def replay(request: dict):
    """Plays games with the package's own client, and returns their rewards."""
    rewards = []
    for seed, numbers in request["games"]:
        with GenericEnvClient(base_url=request["url"]).sync() as client:
            client.reset(seed=seed, highest=20)
            rewards.append(sum(client.step({"number": each}).reward for each in numbers))
    return rewards


if __name__ == "__main__":
    app = FastAPI()
    app.post("/replay")(replay)
    app.mount("/many", create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=64))
    app.mount("/one", create_fastapi_app(Guessing, Guess, Hint))
    app.mount("/tools", create_fastapi_app(Doubling, CallToolAction, CallToolObservation))
    config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=2)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
