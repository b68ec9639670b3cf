"""Clients for the public gRPC service. Importing them loads neither torch nor Ray."""

import os
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import grpc

from outrider.config import API_KEY_VARIABLE, GRPC_PORT
from outrider.errors import RequestError
from outrider.results import Chunk, Completion
from outrider.wire import inference_pb2 as wire
from outrider.wire.fields import all_fields, message_from
from outrider.wire.inference_pb2_grpc import InferenceStub
from outrider.wire.transport import CHANNEL_OPTIONS, STATUS_CODES, bearer

if TYPE_CHECKING:
    from outrider.wire.inference_pb2_grpc import InferenceAsyncStub

DEFAULT_ADDRESS = f"127.0.0.1:{GRPC_PORT}"

Prompt = str | Sequence[int]
Tls = bool | str | os.PathLike[str]


class RequestFields(TypedDict, total=False):
    """The same fields as over HTTP. Give `messages` instead of a prompt to use the model's chat template."""

    messages: Sequence[Mapping[str, Any]]
    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    ignore_eos: bool
    stop_token_ids: Sequence[int]
    speculation: Mapping[str, int]
    prediction: Mapping[str, str]
    external_draft: Mapping[str, Any]
    return_token_origins: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    truncate_prompt_tokens: int | None
    cache_salt: str | None
    priority: int
    n: int
    min_p: float | None
    logit_bias: Mapping[int, float]
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    min_tokens: int
    bad_words: Sequence[str]
    stop: str | Sequence[str]
    logprobs: int | None
    prompt_logprobs: int | None
    timeout: float | None
    use_beam_search: bool
    beam_width: int | Sequence[int]
    length_penalty: float
    early_stopping: bool | str
    response_format: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]
    reasoning_config: Mapping[str, Any]
    thinking_token_budget: int | None
    reasoning_effort: str | None
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any]
    continue_final_message: bool
    add_generation_prompt: bool


def build_request(prompt: Prompt | None, fields: RequestFields) -> wire.GenerateRequest:
    named: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, **fields}
    if isinstance(named.get("logprobs"), bool):
        named["logprobs"] = 0 if named["logprobs"] else None
    if isinstance(seed := named.get("seed"), int) and 2**63 <= seed < 2**64:
        named["seed"] -= 2**64  # the field is signed, and the server reads it modulo 2**64
    return message_from(wire.GenerateRequest, named)


def _channel(module: Any, address: str, tls: Tls) -> Any:
    if not tls:
        return module.insecure_channel(address, CHANNEL_OPTIONS)
    roots = None if isinstance(tls, bool) else Path(tls).read_bytes()
    return module.secure_channel(address, grpc.ssl_channel_credentials(roots), CHANNEL_OPTIONS)


@contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError("the request outlasted the client's timeout") from None
        kind = next((kind for kind, code in STATUS_CODES.items() if code is error.code()), RequestError)
        raise kind(error.details() or error.code().name) from None


class Client:
    """A blocking client. Failures raise subclasses of `RequestError`, or `TimeoutError` after `timeout` seconds.

    `api_key` defaults to $OUTRIDER_API_KEY. `tls` is True, or the path of a file with the certificates to trust.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: Tls = False,
    ) -> None:
        self._channel = _channel(grpc, address, tls)
        self._stub: InferenceStub = InferenceStub(self._channel)
        self._options: dict[str, Any] = {
            "timeout": timeout,
            "metadata": bearer(api_key or os.environ.get(API_KEY_VARIABLE)),
        }

    def generate(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> Completion:
        return Completion.collect(self._responses(build_request(prompt, fields)))

    def stream(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> Generator[Chunk, None, None]:
        """Closing the generator cancels the request."""
        return (Chunk.of(response) for response in self._responses(build_request(prompt, fields)))

    def status(self) -> dict[str, Any]:
        with _typed_errors():
            return all_fields(self._stub.Status(wire.StatusRequest(), **self._options))

    def tokenize(self, prompt: str | None = None, **fields: Any) -> list[int]:
        """Give `messages` instead of a prompt to tokenise them with the chat template."""
        request = message_from(wire.TokenizeRequest, {"prompt": prompt, **fields})
        with _typed_errors():
            return list(self._stub.Tokenize(request, **self._options).tokens)

    def detokenize(self, tokens: Sequence[int]) -> str:
        request = message_from(wire.DetokenizeRequest, {"tokens": tokens})
        with _typed_errors():
            return self._stub.Detokenize(request, **self._options).prompt

    def set_speculation(self, enabled: bool) -> None:
        """Switches speculation on or off for the whole server."""
        with _typed_errors():
            self._stub.SetSpeculation(wire.SpeculationSwitch(enabled=enabled), **self._options)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _responses(self, request: wire.GenerateRequest) -> Iterator[wire.GenerateResponse]:
        call = self._stub.Generate(request, **self._options)
        try:
            with _typed_errors():
                yield from call
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: Tls = False,
    ) -> None:
        self._channel = _channel(grpc.aio, address, tls)
        self._stub: InferenceAsyncStub = InferenceStub(self._channel)
        self._options: dict[str, Any] = {
            "timeout": timeout,
            "metadata": bearer(api_key or os.environ.get(API_KEY_VARIABLE)),
        }

    async def generate(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> Completion:
        return Completion.collect([response async for response in self._responses(build_request(prompt, fields))])

    def stream(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> AsyncGenerator[Chunk, None]:
        """Closing the generator cancels the request."""
        return (Chunk.of(response) async for response in self._responses(build_request(prompt, fields)))

    async def status(self) -> dict[str, Any]:
        with _typed_errors():
            return all_fields(await self._stub.Status(wire.StatusRequest(), **self._options))

    async def tokenize(self, prompt: str | None = None, **fields: Any) -> list[int]:
        request = message_from(wire.TokenizeRequest, {"prompt": prompt, **fields})
        with _typed_errors():
            return list((await self._stub.Tokenize(request, **self._options)).tokens)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        request = message_from(wire.DetokenizeRequest, {"tokens": tokens})
        with _typed_errors():
            return (await self._stub.Detokenize(request, **self._options)).prompt

    async def set_speculation(self, enabled: bool) -> None:
        with _typed_errors():
            await self._stub.SetSpeculation(wire.SpeculationSwitch(enabled=enabled), **self._options)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _responses(self, request: wire.GenerateRequest) -> AsyncGenerator[wire.GenerateResponse, None]:
        call = self._stub.Generate(request, **self._options)
        try:
            with _typed_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()
