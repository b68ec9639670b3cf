import json

import pytest

from tests.support.prompts import tool, user
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    tool("get_weather", description="The current weather in a city", parameters=CITY),
    tool("get_population", description="The number of people who live in a city", parameters=CITY),
]


@pytest.mark.parametrize(
    ("model", "flags", "opening"),
    [
        ("HuggingFaceTB/SmolLM3-3B", ["--quantization", "int8"], "<tool_call>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", [], '[{"name"'),
    ],
)
def test_a_tool_loop(model, flags, opening):
    with Server(model, "--draft", "ngram", "--max-model-len", 2048, *flags) as server:
        chat = server.wait_ready().openai.chat.completions
        fields = {"model": server.model, "tools": TOOLS, "temperature": 0, "max_tokens": 200}
        fields["extra_body"] = {"thinking_token_budget": 24, "return_token_ids": True}
        messages = []
        for question, name, result in [
            ("What is the weather in Lima?", "get_weather", "19 degrees and cloudy"),
            ("How many people live in Oslo?", "get_population", "717 thousand people"),
        ]:
            messages.append(user(question))
            [choice] = chat.create(messages=messages, **fields).choices
            written = server.http.post("/detokenize", json={"tokens": choice.token_ids}).json()["prompt"]
            print(written)
            [call] = choice.message.tool_calls
            assert (call.function.name, choice.finish_reason, opening in written) == (name, "tool_calls", True)
            assert json.loads(call.function.arguments)["city"] in question

            messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
            # A thought that is cut short goes on in the answer, so this turn has none.
            chunks = chat.create(messages=messages, stream=True, reasoning_effort="none", **fields)
            deltas = [chunk.choices[0].delta for chunk in chunks]
            text = "".join(delta.content or "" for delta in deltas)
            print(text)
            assert not any(delta.tool_calls for delta in deltas)
            assert result.split()[0] in text
            messages.append({"role": "assistant", "content": text})
