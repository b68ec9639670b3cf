import asyncio
import subprocess
import sys

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import outrider
from outrider.wire import inference_pb2, inference_pb2_grpc
from tests.support.chats import ENDLESS, MESSAGES, chat
from tests.support.local import random_tokens
from tests.support.server import wait_until

FIELDS = {"messages": MESSAGES, "max_tokens": 21, "ignore_eos": True, "speculation": {"draft_len": 3}}


@pytest.fixture
def client(server):
    with outrider.Client(server.grpc, timeout=120) as client:
        yield client


def test_grpc_gives_what_http_gives(server, client):
    completion, reply = client.generate(temperature=0.7, seed=4, **FIELDS), chat(server, temperature=0.7, seed=4)
    assert (completion.text, completion.token_ids) == (reply.choices[0].message.content, reply.choices[0].token_ids)
    assert vars(completion.speculation) == reply.speculation
    assert (completion.finish_reason, completion.system_fingerprint) == ("length", reply.system_fingerprint)
    server.wait_idle()
    assert client.status() == server.status()


async def test_streams_and_the_async_client_agree(server, client):
    whole = client.generate(temperature=0, **FIELDS)
    async with outrider.AsyncClient(server.grpc) as async_client:
        streams = [
            list(client.stream(temperature=0, **FIELDS)),
            [chunk async for chunk in async_client.stream(temperature=0, **FIELDS)],
        ]
        together = await asyncio.gather(*(async_client.generate(temperature=0, **FIELDS) for _ in range(3)))
        assert (await async_client.status())["model"] == "tiny"
        with pytest.raises(outrider.InvalidRequestError, match="top_p"):
            await async_client.generate("a", top_p=7)
    assert [completion.text for completion in together] == [whole.text] * 3
    for chunks in streams:
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert [chunk.speculation for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.speculation]


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"prompt": "a", "temperature": -1}, "INVALID_ARGUMENT", "temperature"),
        ({"prompt": "a", "max_tokens": 0}, "INVALID_ARGUMENT", "max_tokens"),
        ({"prompt_token_ids": [9999]}, "INVALID_ARGUMENT", "prompt"),
        ({"messages": [{"role": "pirate"}]}, "INVALID_ARGUMENT", "role"),
        ({"prompt": "a", "messages": MESSAGES}, "INVALID_ARGUMENT", "exactly one"),
        ({}, "INVALID_ARGUMENT", "exactly one"),
        ({"prompt": "a", "model": "other"}, "NOT_FOUND", "other"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, code, named):
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as error:
        list(inference_pb2_grpc.InferenceStub(channel).Generate(inference_pb2.GenerateRequest(**fields)))
    assert error.value.code().name == code
    assert named in error.value.details()


def test_the_client_names_a_field_that_it_cannot_send(client):
    with pytest.raises(outrider.InvalidRequestError, match="temprature"):
        client.generate("a", temprature=1)


def test_health_and_reflection(server):
    with grpc.insecure_channel(server.grpc) as channel:
        for service in ("", "outrider.v1.Inference"):
            check = health_pb2.HealthCheckRequest(service=service)
            wait_until(lambda c=check: health_pb2_grpc.HealthStub(channel).Check(c).status == 1, seconds=10)
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        assert pool.FindServiceByName("outrider.v1.Inference").methods_by_name["Generate"].server_streaming


async def test_cancelling_in_the_queue_in_prefill_and_in_decode(server):
    async def count(field, number):
        await asyncio.to_thread(wait_until, lambda: server.status()[field] == number, 10)

    async with outrider.AsyncClient(server.grpc) as client:
        calls = [asyncio.create_task(client.generate(**ENDLESS)) for _ in range(3)]
        await count("running", 3)
        calls.append(asyncio.create_task(client.generate(random_tokens(50000, seed=2), max_tokens=9)))
        await count("running", 4)
        calls += [asyncio.create_task(client.generate(**ENDLESS)) for _ in range(2)]
        await count("waiting", 2)
        with pytest.raises(outrider.OverloadedError):
            await client.generate("a")
        for call in calls:
            assert call.cancel()
        await count("running", 0)
        server.wait_idle()


def test_closing_a_stream_or_timing_out_cancels(server, client):
    stream = client.stream(**ENDLESS)
    next(stream)
    stream.close()
    wait_until(lambda: server.status()["running"] == 0, seconds=10)
    with outrider.Client(server.grpc, timeout=0.2) as hasty, pytest.raises(TimeoutError):
        hasty.generate(**ENDLESS)
    wait_until(lambda: server.status()["running"] == 0, seconds=10)


def test_the_clients_load_neither_torch_nor_ray():
    code = "import sys; from outrider import AsyncClient, Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpc" in modules
    assert not {"torch", "ray", "transformers"} & set(modules)
