"""The largest requests of each kind that a server with a context of 131,072 takes, and some that it must refuse."""

import json
import random
import string
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from outrider.wire.inference_pb2 import GenerateRequest

CONTEXT = 131072
MIB = 1 << 20
GRPC = "/outrider.v1.Inference/Generate"


class Case(NamedTuple):
    name: str
    route: str
    body: Callable[[], bytes]
    copies: int = 1  # that are sent at once


def _words(characters: int) -> str:
    """About two characters a token, and never the same twice, so that the prefix cache is no help."""
    return "".join(random.choices(string.ascii_lowercase + " " * 6, k=characters))


def _ids(count: int) -> list[int]:
    return random.choices(range(300, 40000), k=count)


def _post(name: str, route: str, fields: Callable[[], dict[str, Any]], copies: int = 1) -> Case:
    return Case(name, route, lambda: json.dumps(fields(), ensure_ascii=False, separators=(",", ":")).encode(), copies)


def _completion(name: str, fields: Callable[[], dict[str, Any]], copies: int = 1) -> Case:
    return _post(name, "/v1/completions", lambda: {"prompt": "a", "max_tokens": 4} | fields(), copies)


def _chat(name: str, fields: Callable[[], dict[str, Any]]) -> Case:
    defaults = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
    return _post(name, "/v1/chat/completions", lambda: defaults | fields())


def _messages(count: int, content: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}] * count}


def _tools(count: int) -> dict[str, Any]:
    def tool(name: str) -> dict[str, Any]:
        properties = {f"{name}_{index}": {"type": kind} for index, kind in enumerate(["string", "string", "integer"])}
        return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}

    return {"tools": [tool(f"f{random.getrandbits(32)}") for _ in range(count)]}


def beyond_the_limits() -> Iterator[Case]:
    yield _completion("16 MiB of text", lambda: {"prompt": _words(16 * MIB - 99)})
    yield _completion("16 MiB of ids", lambda: {"prompt": [5] * (8 * MIB - 99)})
    yield _completion("16 MiB of empty lists", lambda: {"prompt": [[]] * (5 * MIB)})
    yield _completion("17 MiB", lambda: {"prompt": "a " * (17 * MIB // 2)})
    yield Case("16 MiB of ids, gRPC", GRPC, GenerateRequest(prompt_token_ids=[5] * (16 * MIB - 99)).SerializeToString)
    yield Case("16 MiB of empty messages, gRPC", GRPC, lambda: b"\x12\x00" * (8 * MIB - 99))
    yield _completion("1 MiB of text", lambda: {"prompt": _words(MIB)})
    yield _completion("2 MiB of one letter", lambda: {"prompt": "x" * (2 * MIB)})
    yield _completion("a million ids", lambda: {"prompt": _ids(1_000_000)})
    yield _completion("511 long prompts and one too long", lambda: {"prompt": [_words(9000)] * 511 + [_words(MIB)]})
    yield _chat("8 MiB of messages with emoji", lambda: _messages(8000, "\N{HORSE}" + _words(1000)))
    yield _chat("16,384 messages, too long", lambda: _messages(16384, _words(60)))
    yield _chat("a schema of 4 MiB", lambda: {"structured_outputs": {"json": {"enum": _ids(700_000)}}})
    yield _chat("7 MiB of JSON in a string", lambda: {"chat_template_kwargs": json.dumps({"a": [[]] * 1_800_000})})
    yield _completion("65,536 bad entries of logit_bias", lambda: {"logit_bias": {f"x{i}": "y" for i in range(65536)}})
    yield _completion("512 prompts, n 128", lambda: {"prompt": ["a"] * 512, "n": 128})
    yield _completion("a full context, n 128", lambda: {"prompt": _ids(CONTEXT - 9), "n": 128})
    yield _completion("a full context, prompt_logprobs 100", lambda: {"prompt": _ids(130000), "prompt_logprobs": 100})


def within_the_limits() -> Iterator[Case]:
    scored: dict[str, Any] = {"prompt_logprobs": 100, "max_tokens": 1}
    sampled = {"max_tokens": 300, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    yield _completion("nothing heavy", lambda: {"max_tokens": 500, "ignore_eos": True})
    yield _completion("500 tokens, prompt_logprobs 100, n 16", lambda: {"prompt": _ids(500), "n": 16, **scored})
    yield Case(
        "10,000 tokens, prompt_logprobs 100, gRPC",
        GRPC,
        GenerateRequest(prompt_token_ids=_ids(10000), **scored).SerializeToString,
    )
    yield _completion("echo of 8,000 tokens, logprobs 20", lambda: {"prompt": _ids(8000), "echo": True, "logprobs": 20})
    yield _chat("300 tokens, top_logprobs 20, n 4", lambda: {"n": 4, **sampled})
    yield _chat("the same, streamed", lambda: {"n": 4, "stream": True, **sampled})
    yield _completion("a full context of text", lambda: {"prompt": _words(210_000)})
    yield _chat("16,384 messages", lambda: _messages(16384, "a"))
    yield _completion("512 prompts of 2,000 ids", lambda: {"prompt": [_ids(2000)] * 512, "max_tokens": 1})
    yield _completion("512 prompts, n 8", lambda: {"prompt": ["a"] * 512, "n": 8, "max_tokens": 1})
    yield _completion("the same, timing out", lambda: {"prompt": ["a"] * 512, "n": 8, "timeout": 0.01})
    yield _completion("8,192 tokens, n 128", lambda: {"prompt": _ids(8192), "n": 128})
    yield _completion("8,192 tokens, 64 beams", lambda: {"prompt": _ids(8192), "use_beam_search": True, "n": 64})
    yield _completion(
        "64 prompts, logit_bias on 40,000", lambda: {"prompt": ["a"] * 64, "logit_bias": dict.fromkeys(range(40000), 1)}
    )
    yield _completion("1,024 bad words, n 128", lambda: {"bad_words": [_words(256) for _ in range(1024)], "n": 128})
    yield _completion(
        "64 stop strings that nearly match, n 32",
        lambda: (
            {"stop": [f"{'a' * 253}{index:03}" for index in range(64)], "logit_bias": {81: 100}}
            | {"n": 32, "max_tokens": 300}
        ),
    )
    yield _completion(
        "a prediction of a full context, n 7",
        lambda: {"external_draft": {"token_ids": _ids(CONTEXT)}, "n": 7, "max_tokens": 200, "ignore_eos": True},
    )
    yield _completion(
        "64 beams, 128 stop tokens", lambda: {"use_beam_search": True, "n": 64, "stop_token_ids": _ids(128)}
    )
    yield _completion("130,000 keys of metadata", lambda: {"metadata": {f"k{i}": "vv" for i in range(130_000)}})
    yield _post(
        "a response that echoes 500,000 numbers",
        "/v1/responses",
        lambda: {"input": "a", "max_output_tokens": 1, "text": {"format": {"type": "text", "x": [1.2e-200] * 500_000}}},
    )
    yield _chat("256 tools", lambda: _tools(256))
    yield _post("/tokenize, 1 MiB", "/tokenize", lambda: {"prompt": _words(MIB), "return_token_strs": True})
    yield _post("/detokenize, a million ids", "/detokenize", lambda: {"tokens": _ids(1_000_000)})
    yield _completion("six of 1 MiB at once (each is refused)", lambda: {"prompt": _words(MIB)}, copies=6)
