"""Why no request stalls the others: what runs where, and what is checked first. The times are a benchmark's."""

import asyncio
import contextlib
import json
import threading

import grpc
import httpx
import pytest
import xgrammar

import outrider
from outrider.api import background, limits, tokenizing
from outrider.api.chat.template import ChatTemplate
from outrider.api.engine import EngineSlot
from outrider.api.generation import Generation
from outrider.api.grpc_service import serving_grpc
from outrider.api.guard import Guard
from outrider.api.http import receiving
from outrider.api.http.server import serving_http
from outrider.api.served_model import ServedModel
from outrider.cluster.requests.decoder import DecoderState
from outrider.wire.inference_pb2 import GenerateRequest
from tests.support.local import intercept, local_engine, random_tokens, until
from tests.support.tiny import save_model

CONTEXT = 40_000
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


class Front:
    """Both front ends on the test's own event loop, with a tokenizer that tells what it was given, and where."""

    def __init__(self, local, http, client, grpc_address):
        self.local, self.engine, self.http, self.client, self.grpc = local, local.engine, http, client, grpc_address
        self.encoded, self.threads, self.gate = [], set(), threading.Event()
        self.gate.set()

    def spy(self, encode):
        def spied(text, *arguments, **options):
            self.encoded.append(len(text))
            self.threads.add(threading.current_thread())
            if "wait" in text:
                assert self.gate.wait(60)
            return encode(text, *arguments, **options)

        return spied

    async def post(self, **fields):
        return await self.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("m"), num_hidden_layers=1, max_position_embeddings=CONTEXT)


@pytest.fixture
async def front(model, monkeypatch):
    async with local_engine(model, pages=CONTEXT // 16, max_num_seqs=4, max_waiting=3) as local:
        slot = EngineSlot(local.engine)
        async with (
            serving_http(slot, Guard(), "127.0.0.1", 0) as http_port,
            serving_grpc(slot, Guard(), "127.0.0.1", 0) as grpc_port,
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{http_port.port}", timeout=120, trust_env=False) as http,
            outrider.AsyncClient(address := f"127.0.0.1:{grpc_port.port}") as client,
        ):
            front = Front(local, http, client, address)
            front.listeners = http_port, grpc_port
            tokenizer, in_backend = local.engine.model.tokenizer, tokenizing._encode_in_backend
            tokenizer.encode = front.spy(tokenizer.encode)
            spied = front.spy(lambda text, special: in_backend(tokenizer, text, special))
            monkeypatch.setattr(tokenizing, "_encode_in_backend", lambda _, *rest: spied(*rest))
            try:
                yield front
            finally:
                front.gate.set()


async def test_a_body_that_would_be_large_in_memory_is_never_parsed(front, monkeypatch):
    monkeypatch.setattr(receiving, "_decode", lambda _: pytest.fail("parsed"))
    monkeypatch.setattr("outrider.api.grpc_service.parse_request", lambda _: pytest.fail("parsed"))
    for prompt, words in (("a" * 9_000_000, "bytes of text"), ([5] * 1_100_000, "ids"), ([[]] * 300_000, "arrays")):
        reply = await front.post(prompt=prompt)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True)
    assert (await front.post(prompt="a" * (17 << 20))).status_code == 413
    with pytest.raises(outrider.InvalidRequestError, match="token ids"):
        await front.client.generate([5] * 1_100_000)
    assert front.engine.background._held_bytes == 0


async def test_json_inside_strings_is_measured_too_and_together(front):
    tools = [json.dumps({"function": {"name": f"f{i}", "parameters": {"enum": [[]] * 100_000}}}) for i in range(3)]
    with pytest.raises(outrider.InvalidRequestError, match="the JSON in the request's strings"):
        await front.client.generate(messages=[{"role": "user", "content": "a"}], tools=tools)


async def test_an_upload_that_stalls_holds_only_its_bytes_and_not_for_ever(front, monkeypatch):
    monkeypatch.setattr(receiving, "_IDLE_SECONDS", 0.5)
    reader, writer = await asyncio.open_connection("127.0.0.1", front.listeners[0].port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n" + b"[[]," * 1000)
    await until(lambda: front.engine.background._held_bytes)
    assert front.engine.background._held_bytes <= 4000
    assert b" 408 " in await reader.readline()
    assert front.engine.background._held_bytes == 0
    writer.close()


async def test_a_request_whose_reply_cannot_be_written_is_cancelled(front, monkeypatch):
    monkeypatch.setattr("outrider.api.served_model.max_text_bytes", lambda _: 9)
    reply = await front.post(**ENDLESS | {"prompt": [70] * 10, "echo": True})
    assert (reply.status_code, "spell more than 9 bytes" in reply.text) == (400, True)
    await front.local.assert_idle()
    registry, labels = front.engine.coordinator.metrics.registry, {"model_name": front.engine.model.name}
    assert registry.get_sample_value("outrider:generation_tokens_total", labels) < ENDLESS["max_tokens"]


async def test_one_long_prompt_in_a_list_counts_once(front, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGPROBS", 300)
    assert (await front.post(prompt=[[5] * 100, *[[5]] * 9], echo=True, logprobs=1)).status_code == 200
    assert (await front.post(prompt=[[5] * 100] * 2, echo=True, logprobs=1)).status_code == 400


async def test_bytes_that_are_no_message_are_refused(front):
    async with grpc.aio.insecure_channel(front.grpc) as channel:
        for data in (b"\xff", b"\x1a\x05ab", GenerateRequest(prompt="é").SerializeToString()[:-1] + b"\xff"):
            with pytest.raises(grpc.aio.AioRpcError, match="not a valid protobuf message"):
                await channel.unary_stream("/outrider.v1.Inference/Generate")(data).read()


@pytest.mark.parametrize("prompt", ["x" * 1_000_000, [*["x" * 20_000] * 20, "x" * 600_000]], ids=["one", "list"])
async def test_tokenising_is_bounded_by_the_context_and_leaves_the_loop(front, prompt):
    reply = await front.post(prompt=prompt)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert CONTEXT < sum(front.encoded) < 2 * CONTEXT
    assert threading.current_thread() not in front.threads


async def test_a_long_text_that_fits_has_the_tokens_of_the_whole(front):
    text = "the rider rides ahead of the herd, " * 3000
    expected = front.engine.model.tokenizer.encode(text)
    assert len(expected) < CONTEXT < len(text)
    front.engine.model.tokenizer.backend_tokenizer.enable_padding(length=CONTEXT)  # as some are saved
    assert front.engine.model._encode(text, "prompt") == expected
    counted = (await front.http.post("/tokenize", json={"prompt": text * 3})).json()
    assert counted["count"] > CONTEXT
    assert counted["tokens"] == front.engine.model.tokenizer.encode(text * 3)
    assert (await front.http.post("/detokenize", json={"tokens": counted["tokens"]})).json() == {"prompt": text * 3}


async def test_small_requests_pass_large_ones_and_admission_comes_before_tokenising(front):
    front.gate.clear()
    large = [asyncio.create_task(front.post(prompt="wait" * 200_000))]
    await until(lambda: front.encoded)
    large += [asyncio.create_task(front.post(prompt="wait" * 200_000)) for _ in range(5)]
    assert (await front.post()).status_code == 200
    assert len((await front.client.generate("a", max_tokens=1)).token_ids) == 1

    front.gate.set()
    assert {reply.status_code for reply in await asyncio.gather(*large)} == {400}

    with contextlib.ExitStack() as places:
        for _ in range(7):
            places.enter_context(front.engine.coordinator.reserve())
        front.encoded.clear()
        assert (await front.post()).status_code == 429
        with pytest.raises(outrider.OverloadedError):
            await front.local.start("a")
        assert not front.encoded


async def test_large_bodies_that_wait_are_bounded_in_memory(front, monkeypatch):
    monkeypatch.setattr(background, "_MAX_HELD_BYTES", 100_000)
    front.gate.clear()
    first = asyncio.create_task(front.post(prompt="wait" * 200_000))
    await until(lambda: front.encoded)
    assert (await front.post(prompt="x" * 200_000)).status_code == 429
    assert (await front.post()).status_code == 200
    front.gate.set()
    assert (await first).status_code == 400
    assert front.engine.background._held_bytes == 0


@pytest.mark.parametrize(
    ("fields", "param", "product"),
    [
        ({"prompt": ["a"] * 512, "n": 128}, "n", "prompts * n is 65,536"),
        ({"prompt": [5] * 9000, "n": 128}, "n", "n * tokens of prompt"),
        ({"external_draft": {"token_ids": [5] * 9000}, "n": 128}, "n", "and prediction"),
        ({"use_beam_search": True, "n": 64, "stop_token_ids": [*range(200)]}, "stop_token_ids", "n * stop_token_ids"),
        ({"prompt": [5] * 20000, "use_beam_search": True, "beam_width": [2, 64]}, "beam_width", "* tokens of prompt"),
        ({"prompt": [[5] * 8000] * 17, "n": 128}, "prompt", "n * tokens of all prompts"),
        ({"prompt": [5] * 11000, "prompt_logprobs": 100}, "prompt_logprobs", "prompt tokens * (1 + alternatives)"),
        ({"prompt": [5] * 500, "echo": True, "logprobs": 100, "n": 128}, "logprobs", "n * scored tokens"),
        ({"max_tokens": 30000, "logprobs": 100, "n": 2}, "logprobs", "n * scored tokens"),
    ],
)
async def test_a_product_of_sizes_is_limited(front, fields, param, product):
    error = (await front.post(**fields)).json()["error"]
    assert (error["param"], error["code"]) == (param, "request_too_large")
    assert product in error["message"]
    assert not front.engine.coordinator.metrics.prefix_queries._value.get()


async def test_settings_are_limited_over_all_prompts(front, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SETTINGS_BYTES", 10_000)
    for fields in ({"logit_bias": dict.fromkeys(range(300), 1)}, {"structured_outputs": {"regex": "a+"}}):
        assert (await front.post(**fields)).status_code == 200
        assert "bytes of grammar" in (await front.post(prompt=["a"] * 50, **fields)).text


async def test_the_default_length_is_lowered_to_the_limit_on_log_probabilities(front, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGPROBS", 60)
    result = await front.client.generate("a", logprobs=2, n=2, ignore_eos=True)
    assert [(len(choice.logprobs), choice.finish_reason) for choice in result.choices] == [(10, "length")] * 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_list_far_longer_than_the_queue_is_served_and_leaves_it_room(front, stream):
    loads, status = [], front.engine.status
    intercept(front.local.hosts["target"], "verify", lambda *_: loads.append(status().running + status().waiting))
    prompts = [random_tokens(3, seed) for seed in range(40)]
    fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = await front.post(prompt=prompts, n=2, max_tokens=3, ignore_eos=True, **fields)
    last = json.loads(reply.text.split("data: ")[-2]) if stream else reply.json()
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (120, 240)
    assert max(loads) == 4


async def test_a_list_ends_whole_when_it_times_out_or_its_client_leaves(front):
    reply = await front.post(**ENDLESS | {"prompt": ["a"] * 30, "n": 2, "timeout": 0.05})
    assert [choice["stop_reason"] for choice in reply.json()["choices"]] == ["timeout"] * 60
    fields = ENDLESS | {"prompt": ["a"] * 30, "stream": True}
    async with front.http.stream("POST", "/v1/completions", json=fields) as reply:
        await anext(reply.aiter_raw())
    await front.local.assert_idle()


async def test_a_round_admits_only_so_much_however_much_is_cached(front):
    calls = intercept(front.local.hosts["target"], "verify", lambda *_: None)
    guess = {"token_ids": [300] * CONTEXT}
    await front.post(prompt=["a"] * 4, external_draft=guess, bad_words=[f"{i:x>200}" for i in range(500)])
    assert [len(call.tasks) for call in calls] == [1] * 4


async def test_a_call_brings_a_drafter_only_so_many_large_sequences(front):
    calls = intercept(front.local.hosts["draft"], "propose", lambda *_: None)
    fields = {"external_draft": {"token_ids": [300] * CONTEXT}, "bad_words": [f"{i:x>200}" for i in range(500)]}
    reply = await front.post(n=4, max_tokens=4, ignore_eos=True, speculation={"draft_len": 1}, **fields)
    new = [sum(task.sequence.HasField("settings") for task in call.tasks) for call in calls]
    assert (reply.status_code, max(new), sum(new)) == (200, 1, 4)


async def test_a_step_of_beam_search_forks_no_more_beams_than_it_keeps(front, monkeypatch):
    forked, fork = [], DecoderState.fork
    monkeypatch.setattr(DecoderState, "fork", lambda state: forked.append(state) or fork(state))
    reply = await front.post(use_beam_search=True, n=4, max_tokens=3, stop_token_ids=[*range(2, 40)])
    assert (len(reply.json()["choices"]), len(forked) <= 3 * 2 * 4) == (4, True)


async def test_rounds_go_on_while_a_worker_loads_a_grammar(front, monkeypatch):
    loads, deserialize = [], xgrammar.CompiledGrammar.deserialize_json

    def slowly(*arguments):
        loads.append(arguments)
        assert front.gate.wait(60)
        return deserialize(*arguments)

    monkeypatch.setattr(xgrammar.CompiledGrammar, "deserialize_json", slowly)
    front.gate.clear()
    guided = asyncio.create_task(front.post(structured_outputs={"choice": ["x"]}))
    await until(lambda: loads)
    assert (await front.post()).status_code == 200
    assert not guided.done()
    front.gate.set()
    assert ((await guided).json()["choices"][0]["text"], len(loads)) == ("x", 1)


async def test_a_grammar_does_not_wait_for_a_drafter_that_has_hung(target):
    async with local_engine(target, target) as local:
        hung = threading.Event()
        local.hosts["draft"].worker.pipeline.matchers.load = lambda _: hung.wait(60)
        try:
            fields = {"structured_outputs": {"choice": ["x"]}, "speculation": {"max_draft_len": 0}}
            assert (await local.complete("a", **fields)).text == "x"
            assert local.engine.coordinator.drafters.members[0].client._grammar_loads._value == 1  # still under way
        finally:
            hung.set()


@pytest.mark.parametrize("protocol", ["whole", "stream", "echo", "grpc"])
async def test_log_probabilities_are_written_in_slices(front, monkeypatch, protocol):
    """With slices of no length, anything else on the loop gets a turn after every few entries."""
    monkeypatch.setattr(background, "_SLICE", -1)
    monkeypatch.setattr(background, "_REST", 0)
    written, logprobs, most = [0], Generation.logprobs, 0

    def counted(*arguments):
        for entry in logprobs(*arguments):
            written[0] += len(entry.top)
            yield entry

    monkeypatch.setattr(Generation, "logprobs", counted)
    prompt, fields = random_tokens(200), {"n": 2, "max_tokens": 1, "prompt_logprobs": 20}
    fields = {"n": 2, "echo": True, "logprobs": 20} if protocol == "echo" else fields
    work = asyncio.create_task(
        front.client.generate(prompt, **fields)
        if protocol == "grpc"
        else front.post(prompt=prompt, stream=protocol == "stream", **fields)
    )
    while not work.done():
        before = written[0]
        await asyncio.sleep(0)
        most = max(most, written[0] - before)
    assert written[0] >= 2 * 199 * 20
    assert most <= 10 * 20
    if protocol == "grpc":
        assert [len(choice.prompt_logprobs) for choice in work.result().choices] == [200, 200]
    elif protocol == "whole":
        assert [len(choice["prompt_logprobs"]) for choice in work.result().json()["choices"]] == [200, 200]


async def test_a_job_pauses_only_when_it_has_kept_the_loop_for_a_slice(monkeypatch):
    pacer, turns, now = background.BackgroundExecutor().pacer(), [], [0.0]
    monkeypatch.setattr(background, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    for busy, waited in ((0.001, False), (0.001, False), (1, True), (1, False)):
        if busy == 1 and not waited:
            await asyncio.sleep(0)  # as a stream does, while it waits for its next token
        now[0] += busy
        asyncio.get_running_loop().call_soon(turns.append, mark := object())
        await pacer.step()
        assert (mark in turns) == waited


async def test_jobs_that_share_an_iteration_of_the_loop_are_timed_apart(monkeypatch):
    executor, turns, now = background.BackgroundExecutor(), [], [0.0]
    monkeypatch.setattr(background, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    long_job, short_job = executor.pacer(), executor.pacer()
    await long_job.step()
    now[0] += 1
    asyncio.get_running_loop().call_soon(turns.append, "other work")
    await short_job.step()
    await short_job.step()
    assert not turns
    await long_job.step()
    assert turns


async def test_a_long_output_is_read_in_bounded_updates(front, monkeypatch):
    monkeypatch.setattr("outrider.cluster.requests.sequence_group._DELTA_TOKENS", 8)
    generation = await front.local.start("a", max_tokens=20, ignore_eos=True, logprobs=0)
    await generation.finished()
    responses = [response async for response in generation]
    sizes = [(len(r.token_ids), len(r.logprobs), r.HasField("summary")) for r in responses]
    assert sizes == [
        (8, 8, False),
        (8, 8, False),
        (4, 4, True),
    ]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_draining_waits_for_a_slow_reader(front, protocol):
    prompt, fields = random_tokens(1500), {"prompt_logprobs": 100, "max_tokens": 1, "n": 2}
    async with contextlib.AsyncExitStack() as stack:
        if protocol == "http":
            posted = front.http.stream("POST", "/v1/completions", json={"prompt": prompt} | fields)
            parts = (await stack.enter_async_context(posted)).aiter_raw()
        else:
            parts = front.client.stream(prompt, **fields | {"n": 4})
        first = await anext(parts)
        await front.engine.coordinator.drain()
        draining = asyncio.gather(*(listener.drain() for listener in front.listeners))
        assert not (await asyncio.wait([draining], timeout=0.5))[0]
        received = [first, *[part async for part in parts]]
        await draining
    if protocol == "http":
        assert [len(c["prompt_logprobs"]) for c in json.loads(b"".join(received))["choices"]] == [1500, 1500]
    else:
        assert sum(len(chunk.prompt_logprobs) for chunk in received) == 4 * 1500


async def test_our_own_failures_are_not_the_requests(front, monkeypatch):
    model = front.engine.model
    model.tokenizer.chat_template = "{% broken"
    monkeypatch.setitem(vars(model), "template", ChatTemplate(model.tokenizer))
    reply = await front.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}]})
    assert (reply.status_code, "chat template is broken" in reply.text) == (500, True)

    monkeypatch.setattr(ServedModel, "requests", lambda *_: 1 / 0)
    reply = await front.post()
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    with pytest.raises(outrider.RequestError, match="no fault of the request"):
        await front.client.generate("a")
    assert front.engine.coordinator._reserved == 0
