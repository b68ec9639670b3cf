"""Clients for the public gRPC service. Importing them loads neither torch nor Ray."""

from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypedDict, Unpack

import grpc

from outrider.errors import InvalidRequestError, RequestError
from outrider.results import Chunk, Completion
from outrider.wire import inference_pb2 as wire
from outrider.wire.fields import all_fields
from outrider.wire.inference_pb2_grpc import InferenceStub
from outrider.wire.transport import CHANNEL_OPTIONS, STATUS_CODES

DEFAULT_ADDRESS = "127.0.0.1:50051"

Prompt = str | Sequence[int]


class RequestFields(TypedDict, total=False):
    """As over HTTP. Give `messages` in place of a prompt to use the model's chat template."""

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


def build_request(prompt: Prompt | None, fields: RequestFields) -> wire.GenerateRequest:
    request = wire.GenerateRequest()
    named: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, **fields}
    for name, value in named.items():
        try:
            request.MergeFrom(wire.GenerateRequest(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{name}: {error}", name) from None
    return request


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
    """Failures raise subclasses of `RequestError`, or `TimeoutError` after `timeout` seconds."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)
        self._timeout = timeout

    def generate(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> Completion:
        return Completion.of(self._responses(build_request(prompt, fields)))

    def stream(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> Generator[Chunk, None, None]:
        """Closing the generator cancels the request."""
        return (Chunk.of(response) for response in self._responses(build_request(prompt, fields)))

    def status(self) -> dict[str, Any]:
        with _typed_errors():
            return all_fields(self._stub.Status(wire.StatusRequest(), timeout=self._timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _responses(self, request: wire.GenerateRequest) -> Iterator[wire.GenerateResponse]:
        call = self._stub.Generate(request, timeout=self._timeout)
        try:
            with _typed_errors():
                yield from call
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)
        self._timeout = timeout

    async def generate(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> Completion:
        return Completion.of([response async for response in self._responses(build_request(prompt, fields))])

    def stream(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> AsyncGenerator[Chunk, None]:
        """Closing the generator cancels the request."""
        return (Chunk.of(response) async for response in self._responses(build_request(prompt, fields)))

    async def status(self) -> dict[str, Any]:
        with _typed_errors():
            return all_fields(await self._stub.Status(wire.StatusRequest(), timeout=self._timeout))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _responses(self, request: wire.GenerateRequest) -> AsyncGenerator[wire.GenerateResponse, None]:
        call = self._stub.Generate(request, timeout=self._timeout)
        try:
            with _typed_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()
