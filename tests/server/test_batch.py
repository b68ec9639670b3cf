"""`outrider batch` with a real server, and with an engine of its own."""

import json
import re
import signal
import subprocess

import pytest
from click.testing import CliRunner
from openai.types.chat import ChatCompletion

from outrider.cli import main
from tests.support.server import OUTRIDER, wait_until

MESSAGES = [{"role": "user", "content": "the herd"}]
NOT_ENFORCED = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
ROWS = [
    {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "gpt-4o", "messages": MESSAGES},
    },
    {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": "the herd"}},
    {"custom_id": "c", "method": "POST", "url": "/v1/responses", "body": {"input": "the herd"}},
    {"prompt": "the herd", "temprature": 1},
    {"prompt": "the herd", "guided_json": {}},
    {"prompt": "the herd \ud800"},
    {"url": "/v1/messages", "body": {"messages": MESSAGES}},
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": NOT_ENFORCED}}},
    *[{"prompt": "the herd"}] * 12,  # more than the queue holds
]


@pytest.fixture
def files(tmp_path):
    return ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]


def write(tmp_path, rows):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))


def read(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("own_engine", [False, True])
def test_a_batch_gives_what_the_routes_give(server, long_model, tmp_path, files, own_engine):
    write(tmp_path, ROWS)
    where = [long_model, "--max-num-seqs", "4", "--kv-cache-tokens", "4096"] if own_engine else ["--url", server.url]
    command = [*OUTRIDER, "batch", *where, *files, "--max-tokens", "8", "--temperature", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert (done.returncode, "Traceback" in done.stderr) == (3, False), done.stderr
    assert "17 of 20 rows answered, 3 failed" in done.stderr
    assert "line 4: temprature" in done.stderr
    assert re.search(r"^warning: .*uniqueItems", done.stderr, re.MULTILINE)

    results = read(tmp_path)
    assert [result["response"]["status_code"] for result in results] == [200] * 3 + [400] * 3 + [200] * 14
    chat, completion, response, _, _, _, message, _, *plain = (result["response"]["body"] for result in results)
    fields = {"model": "tiny", "max_tokens": 8, "temperature": 0}
    expected = server.openai.chat.completions.create(messages=MESSAGES, **fields).choices[0].message.content
    assert {ChatCompletion(**body).choices[0].message.content for body in (chat, *plain)} == {expected}
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == expected
    assert (
        completion["choices"][0]["text"]
        == server.openai.completions.create(prompt="the herd", **fields).choices[0].text
    )


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_a_batch_that_is_stopped_goes_on_where_it_was(server, tmp_path, files, sent):
    write(tmp_path, [{"id": number, "prompt": "a", "max_tokens": 30, "ignore_eos": True} for number in range(40)])
    arguments, output = ["batch", "--url", server.url, *files, "--concurrency", "2"], tmp_path / "out.jsonl"
    with subprocess.Popen([*OUTRIDER, *arguments], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > 1)
        process.send_signal(sent)
        assert ("again to resume" in process.stderr.read()) == (sent == signal.SIGINT)
    earlier = output.read_text().split("\n")[:-1]
    done = CliRunner().invoke(main, arguments)
    assert (done.exit_code, f"40 of 40 rows answered ({len(earlier)} of them earlier); " in done.stderr) == (0, True)
    assert set(earlier) < set(output.read_text().split("\n"))
    assert [result["custom_id"] for result in read(tmp_path)] == [*range(40)]
