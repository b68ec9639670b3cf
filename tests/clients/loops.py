"""A tool loop through each Python SDK, as its own manual writes one, with default settings.

`python loops.py URL MODEL NAME...` runs in the clients' environment, and prints a line of JSON for each loop.
"""

import asyncio
import functools
import json
import os
import sys

URL, MODEL, *NAMES = sys.argv[1:]
KEY = os.environ["OUTRIDER_API_KEY"]
QUESTION = "Find the city that Ada lives in, and then its temperature."
ASK = [{"role": "user", "content": QUESTION}]
MAX_TURNS = 6


def find_city(person: str) -> str:
    """Gives the city that a person lives in."""
    return "Tromsø" if person == "Ada" else "unknown"


def temperature(city: str) -> str:
    """Gives the temperature in a city."""
    return "19 degrees" if city == "Tromsø" else "unknown"


FUNCTIONS = {function.__name__: function for function in (find_city, temperature)}


def described(function):
    [argument, _] = function.__annotations__
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"name": function.__name__, "description": function.__doc__, "parameters": parameters}


DESCRIPTIONS = [*map(described, FUNCTIONS.values())]
CHAT_TOOLS = [{"type": "function", "function": description} for description in DESCRIPTIONS]


def run(function):
    return FUNCTIONS[function.name](**json.loads(function.arguments))


def chat_loop(reply_to):
    messages = list(ASK)
    for _ in range(MAX_TURNS):
        messages.append(message := reply_to(messages))
        if not message.tool_calls:
            return message.content
        messages += [{"role": "tool", "tool_call_id": c.id, "content": run(c.function)} for c in message.tool_calls]
    return None


def openai_chat(stream):
    import openai

    completions = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).chat.completions

    def reply_to(messages):
        if not stream:
            return completions.create(model=MODEL, messages=messages, tools=CHAT_TOOLS).choices[0].message
        with completions.stream(model=MODEL, messages=messages, tools=CHAT_TOOLS) as events:
            return events.get_final_completion().choices[0].message

    return chat_loop(reply_to)


def openai_responses(stream):
    import openai

    responses = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).responses
    fields = {"model": MODEL, "input": QUESTION, "tools": [{"type": "function"} | each for each in DESCRIPTIONS]}
    for _ in range(MAX_TURNS):
        if stream:
            with responses.stream(**fields) as events:
                response = events.get_final_response()
        else:
            response = responses.create(**fields)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": run(call)} for call in calls]
        fields |= {"previous_response_id": response.id, "input": results}
    return None


def anthropic_messages(stream):
    import anthropic

    tools = [anthropic.beta_tool(function) for function in FUNCTIONS.values()]
    runner = anthropic.Anthropic(base_url=URL, api_key=KEY).beta.messages.tool_runner(
        model=MODEL, max_tokens=16000, messages=ASK, tools=tools, stream=stream, max_iterations=MAX_TURNS
    )
    return runner.until_done().content[-1].text


def with_litellm(provider, base, stream):
    import litellm

    def reply_to(messages):
        fields = {"model": f"{provider}/{MODEL}", "api_base": base, "api_key": KEY}
        reply = litellm.completion(messages=messages, tools=CHAT_TOOLS, stream=stream, **fields)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    return chat_loop(reply_to)


def with_langchain(provider, base, stream, **settings):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(MODEL, model_provider=provider, base_url=base, api_key=KEY, **settings)
    agent = create_agent(model, list(FUNCTIONS.values()))
    if not stream:
        return agent.invoke({"messages": ASK})["messages"][-1].text
    events = agent.stream({"messages": ASK}, stream_mode=["messages", "values"])
    return [event for mode, event in events if mode == "values"][-1]["messages"][-1].text


def with_agents(model_class, stream):
    import agents
    import openai

    async def answer():
        model = getattr(agents, model_class)(MODEL, openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY))
        tools = [agents.function_tool(function) for function in FUNCTIONS.values()]
        agent = agents.Agent(name="Guide", instructions="Use the tools.", model=model, tools=tools)
        if not stream:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(answer())


LOOPS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_messages,
    "litellm-openai": functools.partial(with_litellm, "openai", f"{URL}/v1"),
    "litellm-anthropic": functools.partial(with_litellm, "anthropic", URL),
    "langchain-chat": functools.partial(with_langchain, "openai", f"{URL}/v1"),
    "langchain-responses": functools.partial(with_langchain, "openai", f"{URL}/v1", use_responses_api=True),
    "langchain-anthropic": functools.partial(with_langchain, "anthropic", URL),
    "agents-responses": functools.partial(with_agents, "OpenAIResponsesModel"),
    "agents-chat": functools.partial(with_agents, "OpenAIChatCompletionsModel"),
}

for name in NAMES:
    for stream in (False, True):
        print(json.dumps({"stream": stream, "answer": LOOPS[name](stream)}), flush=True)
