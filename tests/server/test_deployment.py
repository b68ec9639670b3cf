"""One server as it would be deployed: pools, a key and TLS everywhere, all from a config file."""

import contextlib
import json
import re
import signal
import ssl
import subprocess
from pathlib import Path

import grpc
import httpx
import openai
import promql_parser
import psutil
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import outrider
from outrider.wire import inference_pb2, inference_pb2_grpc
from tests.support.browser import browser_page
from tests.support.server import OUTRIDER, Server, alive, ray_folder, wait_until
from tests.support.shared import Shared

KEY = "sk-0123"
FIELDS = {"max_tokens": 600, "ignore_eos": True, "seed": 1, "speculation": {"draft_len": 2}}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    file = tmp_path_factory.mktemp("tls") / "server.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", "-", "-out", "-"]
    file.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return file


@contextlib.contextmanager
def deployed(long_model, certificate):
    config = {"model": long_model, "draft": long_model, "served_model_name": "tiny", "kv_cache_tokens": 16384}
    config |= {"data_parallel_size": 2, "draft_replicas": 2, "draft_ahead": True, "worker_timeout": 4}
    config |= {"api_key": KEY, "ssl_certfile": str(certificate), "worker_tls": True}
    certificate.with_name("c.yaml").write_text(yaml.safe_dump(config))
    with Server("--config", certificate.with_name("c.yaml")) as server:
        yield server.wait_ready(KEY, ssl.create_default_context(cafile=certificate))


@pytest.fixture(scope="module")
def shared(long_model, certificate):
    with contextlib.closing(Shared(lambda: deployed(long_model, certificate))) as shared:
        yield shared


@pytest.fixture
def server(shared):
    shared.get().wait_idle()
    return shared.get()


@pytest.fixture
def client(server, certificate):
    with outrider.Client(server.grpc, api_key=KEY, tls=certificate) as client:
        yield client


@pytest.fixture
def channel(server, certificate):
    with grpc.secure_channel(server.grpc, grpc.ssl_channel_credentials(certificate.read_bytes())) as channel:
        yield channel


def metrics(server):
    """By name, summed over labels but `position`."""
    found = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            assert sample.labels["model_name"] == "tiny"
            name = sample.name.removeprefix("outrider:") + sample.labels.get("position", "")
            found[name] = found.get(name, 0) + sample.value
    return found


def test_every_http_route_but_three_needs_the_key(server):
    routes = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/tokenize", "/detokenize", "/speculation"]
    for header in ("", "Bearer", "Bearer wrong", f"Basic {KEY}", KEY):
        headers = {"Authorization": header}
        replies = [server.http.post(route, json={}, headers=headers) for route in routes]
        replies += [server.http.get(route, headers=headers) for route in ("/v1/models", "/v1/models/tiny", "/status")]
        assert {(reply.status_code, reply.json()["error"]["code"]) for reply in replies} == {(401, "invalid_api_key")}
        assert {server.http.get(route, headers=headers).status_code for route in ("/", "/health", "/metrics")} == {200}
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()


def test_every_grpc_method_but_health_needs_the_key(server, channel, certificate):
    for method in inference_pb2.DESCRIPTOR.services_by_name["Inference"].methods:
        with pytest.raises(grpc.RpcError) as error:
            list(channel.unary_stream(f"/outrider.v1.Inference/{method.name}")(b""))
        assert error.value.code() is grpc.StatusCode.UNAUTHENTICATED
    with (
        outrider.Client(server.grpc, api_key="no", tls=certificate) as client,
        pytest.raises(outrider.AuthenticationError),
    ):
        client.generate("a")
    assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1


def test_neither_port_speaks_in_the_clear(server):
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http") + "/health", trust_env=False)
    with outrider.Client(server.grpc, api_key=KEY) as client, pytest.raises(outrider.UnavailableError):
        client.status()


def test_logs_have_request_ids_and_no_prompts(server, client, channel):
    secret = "the_rider_rides_at_dawn"
    bodies = [
        {"prompt": secret},
        {"prompt": secret, secret: 1},
        {"prompt": "a", "structured_outputs": {"regex": f"({secret}"}},
    ]
    replies = [server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "a b"}) for body in bodies]
    replies.append(server.http.get(f"/{secret}?q={secret}", headers={"X-Request-Id": "mine-1"}))
    ids = [reply.headers["X-Request-Id"] for reply in replies]
    assert ([reply.status_code for reply in replies], len(set(ids)), ids[-1]) == ([200, 400, 400, 404], 4, "mine-1")
    metadata = [("authorization", f"Bearer {KEY}"), ("x-request-id", "mine-2")]
    call = inference_pb2_grpc.InferenceStub(channel).Generate(
        inference_pb2.GenerateRequest(prompt=secret, max_tokens=2), metadata=metadata
    )
    assert (dict(call.initial_metadata())["x-request-id"], bool(list(call))) == ("mine-2", True)
    wait_until(lambda: f"{ids[0]} POST /v1/completions 200" in server.log and "mine-2 gRPC Generate OK" in server.log)
    logs = [file.read_text(errors="replace") for file in ray_folder(server.family()).glob("**/logs/*.*")]
    assert len(logs) > 8
    assert not any(word in log for log in (server.log, *logs) for word in (secret, KEY))


def test_the_metrics_count_what_replies_report(server, client):
    server.wait_idle()
    before = metrics(server)
    completion = client.generate([5] * 40, **FIELDS | {"max_tokens": 31})
    cached = client.generate([5] * 40, max_tokens=1).usage.cached_tokens
    server.wait_idle()
    rise = {name: value - before.get(name, 0) for name, value in metrics(server).items()}
    expected = {"spec_decode_num_drafts_total": 10, "spec_decode_num_draft_tokens_total": 20}
    expected |= {"spec_decode_num_accepted_tokens_total": 20, "spec_decode_num_accepted_tokens_per_pos_total1": 10}
    expected |= {"prompt_tokens_total": 80, "generation_tokens_total": 32, "prefix_cache_hits_total": 32}
    expected |= {"target_passes_total": 12, "forced_tokens_total": 0}
    expected |= {"time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 10}
    expected |= {"request_success_total": 2, "round_phase_seconds_count": pytest.approx(4 * 12, abs=20)}
    assert {name: rise[name] for name in expected} == expected
    assert (completion.speculation.accepted, cached) == (20, 32)
    assert rise["request_decode_time_seconds_sum"] == pytest.approx(completion.timings.decode)

    stream = client.stream("a", max_tokens=16000, ignore_eos=True)
    next(stream)
    now = metrics(server)
    stream.close()
    assert (now["num_requests_running"], now["worker_up"], 0 < now["kv_cache_usage_perc"] < 1) == (1, 4, True)


def test_the_dashboard_asks_for_metrics_that_exist(server, client):
    client.generate("a", **FIELDS | {"max_tokens": 9})
    panels = json.loads((Path(__file__).parents[2] / "deploy" / "grafana.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    assert all(map(promql_parser.parse, queries))
    asked = set(re.findall(r"outrider:\w+", " ".join(queries)))
    assert len(asked) > 15
    assert asked <= set(re.findall(r"^outrider:\w+", server.http.get("/metrics").text, re.MULTILINE))


def test_speculation_is_switched_off_and_on_under_a_stream(server, client):
    fields = FIELDS | {"max_tokens": 1500}
    expected, stream = client.generate("a", **fields), client.stream("a", **fields)
    chunks = [next(stream)]
    assert server.http.post("/speculation", json={"enabled": False}).json() == {"enabled": False}
    assert client.generate("a", **FIELDS | {"max_tokens": 40}).speculation.drafted == 0
    assert not server.status()["speculation_enabled"]
    client.set_speculation(True)
    chunks += stream
    assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids
    assert 0 < chunks[-1].speculation.drafted < expected.speculation.drafted
    assert server.http.post("/speculation", json={"enabled": "no"}).status_code == 400


def test_the_status_command_shows_each_worker(server, client, certificate):
    client.generate("a", max_tokens=2)
    server.wait_idle()
    command = [*OUTRIDER, "status", "--address", server.grpc, "--tls-ca", certificate]
    shown = subprocess.run([*command, "--api-key", KEY], capture_output=True, text=True, check=True).stdout
    rows = [line.split()[:3] for line in shown.splitlines()[-4:]]
    assert rows == [[role, index, "ready"] for role in ("target", "draft") for index in "01"]
    stats = server.status()["speculation"]
    assert f"speculation  on; {stats['tokens_per_pass']:.2f} tokens a pass ({stats['tokens']} in " in shown
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, "an API key is needed" in refused.stderr) == (1, True)


def test_the_page_asks_for_the_key_and_shows_each_token_as_text(server, client):
    markup = "<img src=x onerror=alert(1)><b>the herd</b>"
    schema = {"type": "object", "properties": {markup: {"enum": [markup, 1]}}, "required": [markup]}
    client.generate("a", **FIELDS | {"max_tokens": 9})  # so that there is an acceptance rate to show
    with browser_page(server.url) as page:
        page.get_by_label("API key").fill(KEY)
        page.wait_for_selector(".worker")
        assert page.locator(".worker .ready").count() == 4
        page.get_by_label("Prompt").fill(markup)
        page.get_by_text("JSON schema").click()
        page.get_by_label("JSON schema").fill(json.dumps(schema))
        page.get_by_role("button", name="Send").click()
        page.wait_for_selector("#summary:not(:empty)")
        fields = {"structured_outputs": {"json": schema}, "temperature": 0, "max_tokens": 200}
        answer = client.generate(messages=[{"role": "user", "content": markup}], **fields)
        assert page.text_content("#answer") == answer.text
        assert markup in "".join(page.locator("#answer .forced").all_text_contents())
        assert page.locator("img, #answer b").count() == 0
        assert re.match(r"[\d.]+ tokens a pass, or [\d.]+ without the \d+ forced · ", page.text_content("#summary"))
        page.wait_for_selector(".position")
        stats = server.status()["speculation"]
        page.wait_for_selector(f"#passes:has-text('all {stats['passes']} passes')")
        assert float(page.text_content("#per-pass")) == pytest.approx(stats["tokens_per_pass"], abs=0.006)

        schema["properties"][markup] = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
        page.get_by_label("JSON schema").fill(json.dumps(schema))
        page.get_by_role("button", name="Send").click()
        page.wait_for_selector("#summary:not(:empty)")
        loose = {"type": "json_schema", "json_schema": {"schema": schema}}
        [warning] = client.generate("a", response_format=loose, max_tokens=1).warnings
        assert ("uniqueItems" in warning, page.locator("#warnings li").all_text_contents()) == (True, [warning])
        assert page.locator("img, #warnings li *").count() == 0

        page.get_by_label("JSON schema").fill(json.dumps({"type": markup}))
        page.get_by_role("button", name="Send").click()
        page.wait_for_selector("#error:not(:empty)")
        assert page.locator("img, #error *, #answer *, #warnings *").count() == 0


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_stream_goes_on_with_the_same_tokens_on_the_other_replica(server, client, role, sent):
    expected = client.generate("a", **FIELDS)
    server.wait_idle()
    before, stream = metrics(server), client.stream("a", **FIELDS)
    chunks = [next(stream) for _ in range(3)]
    [busy] = [worker for worker in server.status()["workers"] if worker["role"] == role and worker["running"]]
    victim = psutil.Process(busy["pid"])
    victim.send_signal(sent)
    chunks += stream
    assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids
    assert chunks[-1].speculation.accepted > expected.speculation.accepted - 10
    wait_until(lambda: not alive([victim]) and server.http.get("/health").json() == {"status": "ok"})
    rise = [metrics(server)[name] - before[name] for name in ("worker_restarts_total", "num_failovers_total")]
    assert rise == [1, role == "target"]


def test_sigterm_lets_streams_finish_and_turns_new_requests_away(shared, server, client, request):
    request.addfinalizer(shared.close)
    family, stream = server.family(), client.stream("a", **FIELDS | {"max_tokens": 1200})
    chunks = [next(stream)]
    server.process.terminate()
    wait_until(lambda: server.http.get("/health").status_code == 503)
    with pytest.raises(outrider.UnavailableError, match="stopping"):
        client.generate("a")
    assert sum(len(chunk.token_ids) for chunk in [*chunks, *stream]) == 1200
    assert (server.process.wait(60), alive(family), "Traceback" in server.log) == (0, [], False)
