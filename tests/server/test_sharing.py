"""`cache_salt` and `priority`, from each interface to the coordinator."""

import pytest

import outrider
from outrider.client import build_request
from tests.support.local import random_tokens
from tests.support.server import wait_until


@pytest.fixture
def client(server):
    with outrider.Client(server.grpc, timeout=120) as client:
        yield client


def test_a_salt_is_the_same_over_grpc_and_http(server, client):
    prompt = random_tokens(40)

    def over_http(salt):
        reply = server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1, "cache_salt": salt})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(salt):
        return client.generate(prompt, max_tokens=1, cache_salt=salt).usage.cached_tokens

    assert [over_grpc("é"), over_http("é"), over_http("b"), over_grpc("b"), over_grpc("c")] == [0, 32, 0, 32, 0]
    with pytest.raises(outrider.InvalidRequestError, match="cache_salt"):
        over_grpc("")


def test_an_urgent_request_takes_the_next_free_place(server, client):
    def start(priority):
        return client._stub.Generate(build_request("a", {"ignore_eos": True, "priority": priority}))

    running = [start(0) for _ in range(4)]
    wait_until(lambda: server.status()["running"] == 4)
    queued = []
    for priority in (0, -1):
        queued.append(start(priority))
        wait_until(lambda: server.status()["waiting"] == len(queued))
    running[0].cancel()
    assert next(queued[1]).token_ids
    assert server.status()["waiting"] == 1
    for call in (*running, *queued):
        call.cancel()
