import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.chats import TOOLS
from tests.support.schemas import SCHEMAS, Person
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct".format


def test_thirty_schemas():
    def answer(subject):
        reply = server.openai.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": f"Make up {subject}. Answer briefly, in JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMAS[subject]}},
            temperature=0,
            max_tokens=256,
        )
        if reply.choices[0].finish_reason == "stop":
            value = json.loads(reply.choices[0].message.content)
            jsonschema.validate(value, SCHEMAS[subject], jsonschema.Draft202012Validator)
        return reply.choices[0].finish_reason

    with (
        Server(SMOL("360M"), "--draft", SMOL("135M"), "--quantization", "int8") as server,
        ThreadPoolExecutor(4) as pool,
    ):
        server.wait_ready()
        reasons = dict(zip(SCHEMAS, pool.map(answer, SCHEMAS), strict=True))
    print("cut short:", [subject for subject, reason in reasons.items() if reason != "stop"])
    assert len(reasons) == 30
    assert list(reasons.values()).count("stop") >= 27


def test_smollm3_thinks_within_a_budget_and_then_keeps_to_a_schema_or_calls_a_tool():
    with Server("HuggingFaceTB/SmolLM3-3B", "--quantization", "int8", "--max-model-len", 2048) as server:
        chat = server.wait_ready().openai.chat.completions
        fields = {
            "model": server.model,
            "temperature": 0,
            "max_tokens": 200,
            "extra_body": {"thinking_token_budget": 24},
        }
        reply = chat.parse(messages=[{"role": "user", "content": "Invent a person."}], response_format=Person, **fields)
        print(reply.choices[0].message)
        assert isinstance(reply.choices[0].message.parsed, Person)
        assert reply.usage.completion_tokens_details.reasoning_tokens == 24
        assert "think>" not in reply.choices[0].message.reasoning

        fields["extra_body"]["reasoning_config"] = {"answer_tags": ["<tool_call>"]}
        messages = [{"role": "user", "content": "What is the weather in Lima?"}]
        reply = chat.create(messages=messages, tools=TOOLS, **fields)
        print(reply.choices[0].message)
        [call] = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Lima"})
        assert reply.choices[0].message.reasoning

        messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 19}'}]
        reply = chat.create(messages=messages, tools=TOOLS, reasoning_effort="none", **fields | {"extra_body": {}})
        assert "19" in reply.choices[0].message.content


QUESTIONS = [
    ("The capital of France is", ["Paris", "Madrid", "Rome"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "north"]),
    ("A spider has", ["eight legs", "six legs", "two wings"]),
    ("Seventeen times three is", ["fifty-one", "forty-one", "twenty"]),
    ("The opposite of scarce is", ["abundant", "rare", "small"]),
    ("The heaviest of these metals is", ["osmium", "iron", "gold"]),
    ("Bees make", ["honey", "milk", "silk"]),
    ("The fourth planet from the Sun is", ["Mars", "Earth", "Jupiter"]),
]


@pytest.mark.skipif(
    "LM_EVAL" not in os.environ, reason="set LM_EVAL to the command of lm-eval[api,hf], installed apart"
)
def test_lm_eval_scores_the_same_as_through_transformers(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"q": q, "options": o}) for q, o in QUESTIONS))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def evaluate(kind, arguments):
        flags = [
            "--tasks",
            "local",
            "--include_path",
            tmp_path,
            "--device",
            "cpu",
            "--batch_size",
            "4",
            "--log_samples",
        ]
        command = [
            os.environ["LM_EVAL"],
            "--model",
            kind,
            "--model_args",
            arguments,
            *flags,
            "--output_path",
            tmp_path / kind,
        ]
        subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1"})
        rows = [json.loads(line) for line in next((tmp_path / kind).rglob("samples*")).read_text().splitlines()]
        return [row["acc"] for row in rows], [float(pair[0]) for row in rows for pair in row["filtered_resps"]]

    with Server(SMOL("135M")) as server:
        ours = evaluate("local-completions", f"model={SMOL('135M')},base_url={server.wait_ready().url}/v1/completions")
    theirs = evaluate("hf", f"pretrained={SMOL('135M')},dtype=float32")
    print(
        "accuracy:",
        sum(ours[0]),
        sum(theirs[0]),
        "gap:",
        max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)),
    )
    assert ours[0] == theirs[0]
    assert ours[1] == pytest.approx(theirs[1], abs=0.02)
