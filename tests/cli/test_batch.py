"""`outrider batch`: its files, resuming and retries, against a stand-in that echoes each request."""

import asyncio
import gzip
import json
import random
import tracemalloc
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner

from outrider.cli import main
from outrider.cli.batch import rows, servers
from outrider.cli.batch.results import ResultsFile


class EchoServer:
    """Answers a request with itself, and out of order."""

    def __init__(self):
        self.asked, self.healthy, self.reply = [], True, lambda body: None
        self._random = random.Random(0)

    def models(self):
        return ["tiny"]

    def connect(self):
        return httpx.AsyncClient(transport=httpx.MockTransport(self._handle), base_url="http://localhost/v1/")

    async def _handle(self, request):
        if request.url.path == "/health":
            return httpx.Response(200 if self.healthy else 503)
        self.asked.append(body := json.loads(request.content))
        for _ in range(self._random.randrange(20)):
            await asyncio.sleep(0)
        return self.reply(body) or httpx.Response(200, json={"route": request.url.path, **body})


@pytest.fixture(autouse=True)
def echo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(servers, "RETRY_PAUSES", (0, 0, 0))
    echo = EchoServer()
    monkeypatch.setattr(servers.RunningServer, "models", echo.models)
    monkeypatch.setattr(servers.RunningServer, "connect", echo.connect)
    return echo


IN, OUT, ASIDE = Path("in.jsonl"), Path("out.jsonl"), Path("out.jsonl.resuming")


def run(lines=None, *flags):
    if lines is not None:
        IN.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return CliRunner().invoke(
        main, ["batch", "-i", str(IN), "-o", str(OUT), "--concurrency", "4", *flags], catch_exceptions=False
    )


def results():
    return [json.loads(line) for line in OUT.read_text().splitlines()]


def prompts(numbers):
    return [{"prompt": f"{number} é"} for number in numbers]


def number_of(body):
    return int(body["messages"][0]["content"].split()[0])


def refusal(status):
    return httpx.Response(status, json={"error": {"message": "no", "type": "some_error", "code": None}})


def test_each_form_of_row_becomes_its_request():
    user = [{"role": "user", "content": "a"}]
    done = run(
        [
            {"custom_id": "x", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "model": "gpt-4o"}},
            {"url": "/v1/responses", "body": {"input": "a", "stream": True}},
            {"id": 0, "prompt": "a", "max_tokens": 1, "messages": None, "body": "b", "prompt_id": 7},
            {"messages": user, "request": {"n": 2}, "max_tokens": None, "temprature": 0},
        ],
        *("--max-tokens", "9"),
    )
    assert [result["response"]["body"] for result in results()] == [
        {"route": "/v1/completions", "model": "tiny", "max_tokens": 9, "prompt": "a"},
        {"route": "/v1/responses", "model": "tiny", "max_output_tokens": 9, "input": "a"},
        {"route": "/v1/chat/completions", "model": "tiny", "max_tokens": 1, "messages": user},
        {"route": "/v1/chat/completions", "model": "tiny", "max_tokens": 9, "messages": user, "n": 2, "temprature": 0},
    ]
    labels = [(result["custom_id"], result.get("columns")) for result in results()]
    assert labels == [("x", None), (None, None), (0, {"body": "b", "prompt_id": 7}), (None, None)]
    assert "gpt-4o are answered by tiny" in done.stderr
    assert '"prompt_id" is not a request field' in done.stderr
    run([{"prompt": [5, 6]}], "--raw", "--overwrite")
    assert [result["response"]["body"]["route"] for result in results()] == ["/v1/completions"]


def test_a_rows_own_length_holds_under_any_name():
    lines = [{"prompt": "a", "max_tokens": 3}, {"prompt": "a", "max_completion_tokens": 4}, {"prompt": "a"}]
    run(lines, "--max-tokens", "8", "--extra-body", '{"max_completion_tokens": 9}')
    bodies = [result["response"]["body"] for result in results()]
    assert [(body.get("max_tokens"), body.get("max_completion_tokens")) for body in bodies] == [
        (3, None),
        (None, 4),
        (8, 9),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_gives_the_same_results_however_it_was_saved(encoding, newline):
    lines = ['{"prompt": "é\u2028\x85"}', "", " \t", '{"prompt": "b"}', '{"prompt": "c"}']
    run(lines)
    expected = results()
    IN.write_bytes((newline.join(lines[:4]) + newline).encode(encoding) + lines[4].encode(encoding))
    assert run(None, "--overwrite").exit_code == 0
    assert (results(), [result["line"] for result in expected]) == (expected, [1, 4, 5])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n{"prompt": "b"}\n'.encode("utf-16"), "line 1: it is not UTF-8"),
        (gzip.compress(b'{"prompt": "a"}', mtime=0), "line 1: it is not UTF-8"),
        (json.dumps([{"prompt": "a"}], indent=2).encode(), "line 1: it is not JSON"),
        (b'[{"prompt": "a"}]', "line 1: it must be one JSON object"),
        (b"\n\n", "has no line that is a request"),
    ],
    ids=["utf-16", "gzip", "indented", "array", "empty"],
)
def test_a_file_of_another_kind_is_refused_with_the_cause(content, cause):
    IN.write_bytes(content)
    done = run()
    assert (done.exit_code, cause in done.stderr) == (1, True), done.stderr


BAD_ROWS = {
    b'{"prompt": "a"': "it is not JSON (Expecting ',' delimiter at column 15)",
    b'{"prompt": "caf\xe9"}': "it is not UTF-8 text",
    b'{"text": "a"}': 'exactly one of "prompt", "messages" and "body"',
    b'{"prompt": "a", "messages": []}': "exactly one of",
    b'{"prompt": ["a", "b"]}': '"prompt" must be a string',
    b'{"prompt": "a", "request": 1}': '"request" must be an object',
    b'{"url": "/v1/embeddings", "body": {}}': '"url" must be one of /v1/chat/completions',
    b'{"url": "/speculation", "body": {}}': '"url" must be one of',
    b'{"url": "/v1/completions", "body": "a"}': '"body" must be an object',
    b'{"url": "/v1/completions", "method": "GET", "body": {}}': '"method" must be POST',
    b'{"url": "/v1/completions", "customId": "a", "body": {}}': "the nearest is custom_id",
    b'{"prompt": "a", "custom_id": ' + b"[" * 300 + b"]" * 300 + b"}": "nested more than 256 deep",
    b"[" * 5000: "nested more than 256 deep",
    b'{"prompt": "' + b"a" * 30_000 + b'"}': "it is larger than",
}


def test_a_bad_row_fails_alone_and_is_named_by_its_line(monkeypatch):
    monkeypatch.setattr(rows, "MAX_REQUEST_BYTES", 10_000)
    IN.write_bytes(b"".join(bad + b'\n{"prompt": "a"}\n' for bad in BAD_ROWS))
    done = run()
    assert (done.exit_code, [result["error"] for result in results()[1::2]]) == (3, [None] * len(BAD_ROWS))
    for index, (result, cause) in enumerate(zip(results()[::2], BAD_ROWS.values(), strict=True)):
        message = result["error"]["message"]
        assert (message.startswith(f"line {2 * index + 1}: "), cause in message) == (True, True), message
        assert message in done.stderr


def test_a_run_that_is_killed_at_any_byte_resumes_and_asks_only_for_the_rest(echo):
    """The kill may come during a first run, or during one that has moved an earlier output aside."""
    numbers, rng = [0, 1, 1, 2, 3, 1, 4, 5], random.Random(0)
    run(prompts(numbers))
    whole = OUT.read_bytes()
    for cut in [0, 3, len(whole) - 1, len(whole), *rng.sample(range(len(whole)), 40)]:
        OUT.write_bytes(whole[:cut])
        earlier = whole[: rng.choice([0, rng.randrange(len(whole))])]
        if earlier:
            ASIDE.write_bytes(earlier)
        echo.asked.clear()
        assert (run().exit_code, OUT.read_bytes(), ASIDE.exists()) == (0, whole, False)
        assert [*map(number_of, echo.asked)] == numbers[max(whole[:cut].count(b"\n"), earlier.count(b"\n")) :]


def test_rows_that_failed_are_mended_removed_or_tried_again(echo):
    echo.reply = lambda body: number_of(body) in (1, 3, 4) and refusal(400)
    done = run(prompts(range(6)))
    assert (done.exit_code, "line 2: no" in done.stderr, "3 of 6 rows answered, 3 failed" in done.stderr) == (3, 1, 1)
    OUT.chmod(0o600)
    echo.asked, echo.reply = [], lambda body: None
    assert run(prompts(mended := [9, 8, 0, 7, 2, 4, 5, 6])).exit_code == 0
    assert [*map(number_of, echo.asked)] == [9, 8, 7, 4, 6]
    assert [(each["line"], number_of(each["response"]["body"])) for each in results()] == [*enumerate(mended, 1)]
    assert OUT.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("numbers", "flags"), [([0, 9, 2], []), ([0, 2], []), ([0, 1, 2], ["--seed", "1"])])
def test_answers_to_other_requests_are_neither_kept_nor_lost(numbers, flags):
    run(prompts(range(3)))
    before, done = OUT.read_bytes(), run(prompts(numbers), *flags)
    assert (done.exit_code, OUT.read_bytes()) == (1, before)
    assert f"its answer to line {1 if flags else 2} is for another row" in done.stderr


def test_answers_from_another_adapter_are_not_resumed(echo, monkeypatch):
    monkeypatch.setattr(servers.LocalEngine, "connect", echo.connect)
    run(prompts([0]), "model", "--lora", "a")
    assert (run(prompts([0, 1]), "model", "--lora", "a").exit_code, len(echo.asked)) == (0, 2)
    for flags in ([], ["--lora", "b"]):
        assert "is for another row, model or flags" in run(None, "model", *flags).stderr


@pytest.mark.parametrize("content", ["my notes", "my notes\n", '{"id": "batch_req_1", "custom_id": "a"}\n'])
def test_a_file_that_is_not_our_output_is_left_alone(content):
    OUT.write_text(content)
    done = run(prompts([0]))
    assert (done.exit_code, "line 1 is not a result" in done.stderr, OUT.read_text()) == (1, True, content)


def test_an_output_of_version_1_is_resumed_and_a_later_one_is_refused(echo):
    stored = (Path(__file__).parents[1] / "data" / "batch-version-1.jsonl").read_text()
    OUT.write_text(stored)
    assert (run([{"id": "a", "prompt": "0 é", "split": "test"}, *prompts([1])]).exit_code, len(echo.asked)) == (0, 1)
    OUT.write_text(stored.replace('"version": 1', '"version": 2'))
    assert "this release reads version 1, not 2" in run().stderr


def test_the_output_is_neither_the_input_nor_another_runs():
    with ResultsFile(OUT, overwrite=False):
        assert "another `outrider batch` is writing" in run(prompts([0])).stderr
    assert "another file than the input" in run(None, "-o", str(IN), "--overwrite").stderr
    assert IN.read_text()
    assert ("must be regular files" in run(None, "-o", "-").stderr, Path("-").exists()) == (True, False)


def test_an_engines_flags_need_a_model():
    assert "--draft needs MODEL" in run(prompts([0]), "--draft", "ngram").stderr
    assert "MODEL or --url, not both" in run(None, "model", "--url", "127.0.0.1:1").stderr


def test_a_full_queue_and_a_short_outage_are_waited_out(echo):
    statuses = iter([429, 503, 429, 502, 429, 503])
    echo.reply = lambda body: (status := next(statuses, None)) and refusal(status)
    assert (run(prompts([0])).exit_code, len(echo.asked)) == (0, 7)


@pytest.mark.parametrize("healthy", [False, True])
def test_a_lasting_outage_ends_the_run_unless_it_is_one_rows(echo, healthy):
    echo.healthy, echo.reply = healthy, lambda body: number_of(body) == 2 and refusal(503)
    done = run(prompts(range(100)))
    failed = [result["line"] for result in results() if result["error"]]
    assert (done.exit_code, failed) == ((3, [3]) if healthy else (1, []))
    assert results()[3]["line"] > 3  # what was finished behind that row is kept
    answered, echo.asked, echo.reply = len(results()) - len(failed), [], lambda body: None
    assert (run().exit_code, len(echo.asked)) == (0, 100 - answered)
    assert [number_of(result["response"]["body"]) for result in results()] == [*range(100)]


@pytest.mark.parametrize("cut", [{"choices": [{"stop_reason": None}, {"stop_reason": "timeout"}]}, {"timed_out": True}])
def test_a_row_that_timed_out_is_a_failure_and_is_tried_again(echo, cut):
    echo.reply = lambda body: number_of(body) == 1 and httpx.Response(200, json=cut)
    assert run(prompts(range(3))).exit_code == 3
    assert (results()[1]["error"]["code"], results()[1]["response"]["body"]) == ("timeout", cut)
    echo.asked, echo.reply = [], lambda body: None
    assert (run().exit_code, [*map(number_of, echo.asked)]) == (0, [1])


def test_each_warning_is_shown_once(echo):
    echo.reply = lambda body: httpx.Response(200, json={"warnings": ["uniqueItems\nis not enforced"]})
    assert run(prompts(range(3))).stderr.count("warning: uniqueItems\\nis not enforced") == 1


def test_memory_does_not_grow_with_the_file(echo):
    echo.reply = lambda body: echo.asked.clear()
    line = json.dumps({"prompt": "a" * 50_000})
    run([line])
    for count in (400, 401):  # the second run copies the answers of the first
        IN.write_text(f"{line}\n" * count)
        tracemalloc.start()
        exit_code, peak = run(None, "--concurrency", "1").exit_code, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (exit_code, peak < IN.stat().st_size / 2) == (0, True), peak
