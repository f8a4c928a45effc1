"""Runs verifiers' environments against an episode's endpoint, on this machine unless the options name another place."""

import json
import os
import re
import sys
from contextlib import AsyncExitStack
from functools import cache
from statistics import fmean
from typing import Any

import openai
import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import is_context_overflow
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from tandem.agents.talk import Talk
from tandem.environments.listing import Item, Items
from tandem.system.errors import InputError

__all__ = ["InProcessHarness"]  # verifiers finds a harness by this list, in a module that has a top-level name.
HARNESS = "tandem_chat"
sys.modules[HARNESS] = sys.modules[__name__]

NO_URL = "no-base-url-was-given"
"""It replaces the hosted endpoint that a judge would otherwise use. It is no URL, so nothing is sent."""
NO_PROMPT = "(The environment writes the first message.)"


class InProcessHarness(vf.Harness[vf.HarnessConfig]):
    """A chat with the task's tools. verifiers' own installs packages with uv, and starts a process for each turn."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=_http(), timeout=None)
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            tools, names, connections = await connect_mcp({"mcpServers": servers}, stack)
            messages = _messages_of(data)
            while reply := await _next_turn(client, messages, tools):
                messages.append(reply.model_dump(exclude_none=True))
                for call in reply.tool_calls or ():
                    name, arguments = call.function.name, json.loads(call.function.arguments)
                    content = await call_mcp(connections, names, name, arguments) if name in names else "No such tool."
                    messages.append({"role": "tool", "tool_call_id": call.id, "name": name, "content": content})
                if not reply.tool_calls:
                    break
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


def items(name: str, options: dict[str, Any]) -> Items:
    try:
        taskset = load_environment(_config(name, json.dumps(options))[0]).taskset
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(re.sub(r"\n *For further information.*", "", str(error))) from None

    def item(task: Any) -> Item:
        identity = json.dumps(task.data.model_dump(mode="json", exclude={"idx", "name"}), sort_keys=True)
        facts = {"taskset": name, "options": json.dumps(options), "task": task.data.model_dump_json()}
        return identity, {"prompt": _messages_of(task.data) or NO_PROMPT, "label": None, "verifiers": facts}

    return Items(map(item, taskset), is_endless=not taskset.bounded)


async def play(talk: Talk) -> dict[str, float]:
    """Returns the environment's reward, with its parts and metrics. Several runs of the agent give their mean."""
    facts = talk.metadata["verifiers"]
    config, role = _config(facts["taskset"], facts["options"])
    # One for each episode, because an environment keeps a client for each API key as long as it serves.
    environment = load_environment(config)
    task_type = environment.taskset.task_type()
    task = task_type(task_type.data_type().model_validate_json(facts["task"]), config.taskset.task)
    headers = {"Authorization": f"Bearer {talk.api_key}", "X-Api-Key": talk.api_key}  # verifiers replaces one of them.
    client = EvalClientConfig(base_url=talk.base_url, api_key_var="", headers=headers)
    async with environment.serving():
        episode = await environment.run_episode(task, vf.ModelContext("policy", client))
    traces = [each for each in episode.traces if each.agent.name == role]
    if not (environment.complete(episode) and traces):
        errors = [*episode.errors, *(error for each in episode.traces for error in each.errors)]
        raise RuntimeError("\n".join(each.traceback or each.message for each in errors) or "The episode has no result.")
    parts = traces[-1].metrics | {name: each.score for name, each in traces[-1].rewards.items() if each}
    return parts | {"reward": fmean(each.reward for each in traces)}


@cache
def _config(name: str, options: str) -> tuple[Any, str]:
    """Returns the environment's config without its hosted defaults, and the role that the policy plays."""
    os.environ.setdefault("PRIME_INFERENCE_URL", NO_URL)
    given, settings = json.loads(options), {"taskset": {"id": name}}
    for key, value in given.items():
        *outer, last = key.split(".")
        section: Any = settings
        for word in outer:
            section = section.setdefault(word, {})
        section[last] = value
    config = resolve_env_config(settings)
    roles = agent_config_fields(config)
    if len(policies := [role for role, agent in roles.items() if not agent.client]) != 1:
        raise InputError(
            f"The policy has to play exactly one of the roles {', '.join(roles)}. Give each other role its own model, "
            "with the options ROLE.client.type=eval, ROLE.client.base_url and ROLE.model."
        )
    local = {role: _on_this_machine(config, role, given) for role in roles}
    config = config.model_copy(update=local)
    if NO_URL in config.model_dump_json(serialize_as_any=True):
        raise InputError("A judge or a role has no base_url, and Tandem doesn't let verifiers use its hosted default.")
    if (hosted := re.search(r'"runtime":\{[^{}]*"type":"(prime|modal|e2b)"', config.taskset.model_dump_json())) and (
        hosted[1] not in options
    ):
        raise InputError(
            f"A tool server would run on {hosted[1]}, a hosted service. Give its runtime.type as an option."
        )
    return config, policies[0]


def _on_this_machine(config: Any, role: str, options: dict[str, Any]) -> Any:
    agent, harness = getattr(config, role), config.agent_harnesses()[role]
    is_chosen = any(key == f"{role}.runtime" or key.startswith(f"{role}.runtime.") for key in options)
    runtime = agent.runtime if is_chosen or runtime_is_local(agent.runtime) else vf.SubprocessConfig()
    if runtime.type == "subprocess":
        # `bash` is the default of a taskset that names no harness. Here it would give the model this machine's shell.
        if harness.id == "null" or (harness.id == "bash" and not agent.harness):
            harness = vf.HarnessConfig(id=HARNESS, tool_timeout=harness.tool_timeout)
        needs_container = vf.load_taskset(config.taskset).task_type().NEEDS_CONTAINER
        if needs_container or (not is_chosen and vf.load_harness(harness).EXECUTES_CODE):
            raise InputError(f"It runs the model's commands, so it needs a sandbox. Add ?{role}.runtime.type=docker.")
    return agent.model_copy(update={"runtime": runtime, "harness": harness})


def _messages_of(data: Any) -> list[Any]:
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, str):
        return [*system, {"role": "user", "content": data.prompt}]
    return [*system, *map(message_to_wire, data.prompt or ())]


async def _next_turn(client: Any, messages: list[Any], tools: list[Any]) -> Any:
    """Returns None once the episode is out of tokens, so that what it has done is scored."""
    try:
        completion = await client.chat.completions.create(model="policy", messages=messages, tools=tools or openai.omit)
    except openai.APIStatusError as error:
        if is_context_overflow(error):
            return None
        raise
    return completion.choices[0].message


@cache
def _http() -> Any:
    return openai.DefaultAsyncHttpxClient(trust_env=False)  # It only calls verifiers' server in this process.
