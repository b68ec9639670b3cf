"""Serving through Ray and gRPC, written once for every placement of target and drafter."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import outrider
from tests.support.gpu import slow_without_gpu
from tests.support.local import random_tokens
from tests.support.requests import SCHEMA
from tests.support.server import OUTRIDER, Server, alive, is_loopback, wait_until

PLACEMENTS = {  # GPUs needed, --device, --tensor-parallel-size, --draft-device
    "two CPU ranks": (0, "cpu", 2, "cpu"),
    "drafter on the CPU": (1, "cuda", 1, "cpu"),
    "one shared GPU": (1, "cuda", 1, "shared"),
    "a GPU each": (2, "cuda", 1, "cuda"),
    "two ranks, one shared": (2, "cuda", 2, "shared"),
    "two ranks and a drafter": (3, "cuda", 2, "cuda"),
}
CHEAPEST = "two CPU ranks"
PROMPT, FIELDS = random_tokens(20), {"max_tokens": 60, "temperature": 0, "ignore_eos": True}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[] if name == CHEAPEST else slow_without_gpu) for name in PLACEMENTS],
)
def placement(request):
    gpus, *placement = PLACEMENTS[request.param]
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs, and there are {torch.cuda.device_count()}")
    return placement


@pytest.fixture(scope="module")
def server(placement, target, draft):
    device, ranks, draft_device = placement
    flags = ["--device", device, "--tensor-parallel-size", ranks, "--draft-device", draft_device, "--deterministic"]
    with Server(target, "--draft", draft, *flags, "--max-num-seqs", 8, "--kv-cache-tokens", 4096) as server:
        yield server.wait_ready()
        family = server.family()
    wait_until(lambda: not alive(family))


@pytest.fixture
def client(server):
    with outrider.Client(server.grpc) as client:
        yield client
    server.wait_idle()


def test_status_shows_what_is_in_use(server, placement):
    device, ranks, draft_device = placement
    assert "failed the check" not in server.log
    for worker, place in zip(server.status()["workers"], (device, draft_device), strict=True):
        assert worker["device"] == ("cpu" if place == "cpu" else "cuda:0")
        assert worker["kernels"].startswith("cpu-") if place == "cpu" else worker["kernels"].endswith("+graphs")
    assert len(set(server.worker("target")["rank_pids"])) == (ranks if ranks > 1 else 0)
    sockets = [connection for process in server.family() for connection in process.net_connections()]
    assert [connection for connection in sockets if not is_loopback(connection.laddr.ip)] == []


def test_greedy_tokens_are_those_of_transformers(client, target):
    model = AutoModelForCausalLM.from_pretrained(target)
    completion = client.generate(PROMPT, speculation={"draft_len": 4, "draft_width": 3}, **FIELDS)
    logits = model(torch.tensor([[*PROMPT, *completion.token_ids]])).logits[0, len(PROMPT) - 1 : -1]
    chosen = logits.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() < 0.01  # a near-tie may go either way
    assert 0 < completion.speculation.accepted < completion.speculation.drafted


@slow_without_gpu
def test_a_guided_batch_gives_the_same_tokens_at_every_draft_length(client):
    def generate(length):
        fields = {"structured_outputs": {"json": SCHEMA}, "temperature": 0.5, "seed": 4, "max_tokens": 300}
        return client.generate(PROMPT, speculation={"draft_len": length}, logit_bias={62: 4}, logprobs=1, **fields)

    plain = generate(0)
    with ThreadPoolExecutor(9) as pool:
        drafted = list(pool.map(generate, range(9)))
    jsonschema.validate(json.loads(plain.text), SCHEMA)
    assert [completion.logprobs for completion in drafted] == [plain.logprobs] * 9
    assert all(completion.speculation.accepted for completion in drafted[1:])


@slow_without_gpu
def test_a_stream_outlives_the_last_rank(server, client):
    fields = FIELDS | {"max_tokens": 400}
    worker, expected, stream = server.worker("target"), client.generate("a", **fields), client.stream("a", **fields)
    pids, chunks = worker["rank_pids"] or [worker["pid"]], [next(stream)]
    group = [*map(psutil.Process, pids)]
    group[-1].send_signal(signal.SIGKILL)
    assert [token for chunk in [*chunks, *stream] for token in chunk.token_ids] == expected.token_ids
    assert server.worker("target")["pid"] not in pids
    wait_until(lambda: not alive(group))


@pytest.mark.slow
def test_more_gpus_than_there_are_stop_the_start(target, draft):
    if (gpus := torch.cuda.device_count()) > 4:
        pytest.skip("the tiny model cannot be split among more GPUs than there are")
    flags = ["--device", "cuda", "--tensor-parallel-size", "4", "--draft", draft, "--draft-device", "cuda"]
    done = subprocess.run([*OUTRIDER, "generate", target, "--prompt", "a", *flags], capture_output=True, text=True)
    *phases, line = done.stderr.splitlines()
    assert (done.returncode, done.stdout, phases[-1].startswith("placing the workers")) == (1, "", True)
    assert f"needs 5 GPUs, but there {f'are {gpus}' if gpus else 'is none'}" in line
