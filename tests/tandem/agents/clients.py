"""One agent, written for each real client. It answers a question with the help of a tool."""

import json

import agents
import anthropic
import openai

SYSTEM = "Be brief."
ADD = {"name": "add", "description": "Adds."}
SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "integer"}}}
MAX_TURNS = 3


def add(arguments):
    return str(sum(each for each in arguments.values() if isinstance(each, int)))


def reordered(text):
    """Arguments as a client might store them: parsed, and written again in another way."""
    return json.dumps(json.loads(text), sort_keys=True, separators=(",", ":"))


def chat(talk):
    client = openai.OpenAI(base_url=talk.base_url, api_key=talk.api_key)
    messages = [{"role": "developer", "content": SYSTEM}, *talk.messages]
    request = {
        "model": "any",
        "messages": messages,
        "tools": [{"type": "function", "function": ADD | {"parameters": SCHEMA}}],
    }
    for _ in range(MAX_TURNS):
        if talk.metadata["stream"]:
            with client.chat.completions.stream(**request) as stream:
                message = stream.until_done().current_completion_snapshot.choices[0].message
        else:
            message = client.chat.completions.create(**request).choices[0].message
        if not message.tool_calls:
            break
        functions = [each.function for each in message.tool_calls]
        calls = [{"id": "other", "function": {"name": f.name, "arguments": reordered(f.arguments)}} for f in functions]
        messages.append({"role": "assistant", "content": message.content, "tool_calls": calls})
        messages += [
            {"role": "tool", "tool_call_id": "other", "content": add(json.loads(f.arguments))} for f in functions
        ]
    talk.metadata["answer"] = message.content
    if talk.metadata.get("summarize"):
        summary = [messages[0], {"role": "user", "content": f"So far: {message.content}"}]
        client.chat.completions.create(model="any", messages=summary, max_tokens=5)
    return len(message.content or "") / 10


async def responses(talk):
    client = openai.AsyncOpenAI(base_url=talk.base_url, api_key=talk.api_key)
    request = {"model": "any", "instructions": SYSTEM, "tools": [{"type": "function", **ADD, "parameters": SCHEMA}]}
    request["input"] = talk.messages[0]["content"]
    for _ in range(MAX_TURNS):
        if talk.metadata["stream"]:
            async with client.responses.stream(**request) as stream:
                response = [event async for event in stream][-1].response
        else:
            response = await client.responses.create(**request)
        if not (calls := [each for each in response.output if each.type == "function_call"]):
            break
        results = [{"call_id": each.call_id, "output": add(json.loads(each.arguments))} for each in calls]
        request |= {
            "previous_response_id": response.id,
            "input": [{"type": "function_call_output"} | r for r in results],
        }
    await client.close()
    talk.metadata["answer"] = response.output_text
    return len(response.output_text) / 10


async def agents_sdk(talk, kind=agents.OpenAIResponsesModel):
    async def invoke(_, arguments):
        return add(json.loads(arguments))

    model = kind("any", client := openai.AsyncOpenAI(base_url=talk.base_url, api_key=talk.api_key))
    tool = agents.FunctionTool(**ADD, params_json_schema=SCHEMA, on_invoke_tool=invoke, strict_json_schema=False)
    agent, question = agents.Agent("adder", instructions=SYSTEM, tools=[tool], model=model), talk.messages[0]["content"]
    if talk.metadata["stream"]:
        async for _ in (result := agents.Runner.run_streamed(agent, question)).stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, question)
    await client.close()
    talk.metadata["answer"] = result.final_output
    return len(result.final_output) / 10


async def agents_sdk_on_chat(talk):
    return await agents_sdk(talk, agents.OpenAIChatCompletionsModel)


async def claude(talk):
    client, messages = anthropic.AsyncAnthropic(base_url=talk.base_url, api_key=talk.api_key), talk.messages
    request = {"model": "any", "max_tokens": 2000, "system": SYSTEM, "messages": messages}
    request |= {"tools": [ADD | {"input_schema": SCHEMA}], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    for _ in range(MAX_TURNS):
        if talk.metadata["stream"]:
            async with client.messages.stream(**request) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await client.messages.create(**request)
        if reply.stop_reason != "tool_use":
            break
        uses = [each for each in reply.content if each.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": add(each.input)} for each in uses]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    await client.close()
    talk.metadata["answer"] = "".join(each.text for each in reply.content if each.type == "text")
    return len(talk.metadata["answer"]) / 10


NAMES = ["chat", "responses", "agents_sdk", "agents_sdk_on_chat", "claude"]
