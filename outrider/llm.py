"""Runs an engine inside a Python script, for batch work."""

import asyncio
import threading
from collections.abc import Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar, Unpack

from tqdm import tqdm

from outrider.api.engine import Engine
from outrider.api.messages import parse_request
from outrider.client import Prompt, RequestFields, build_request
from outrider.config import EngineConfig
from outrider.errors import UnavailableError
from outrider.results import Chunk, Completion
from outrider.startup.launch import launch
from outrider.wire.fields import all_fields
from outrider.wire.inference_pb2 import GenerateRequest, GenerateResponse

T = TypeVar("T")
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """Starts workers as `outrider serve` does, but opens no public port. A process can have only one open at a time.

    Keyword arguments are the flags of `outrider serve`, as `EngineConfig` lists them.
    """

    def __init__(self, model: str, **flags: Any) -> None:
        self._config = EngineConfig(model=model, **flags)
        self._engine: Future[Engine] = Future()
        # It has its own event loop, so that it works in a notebook, where a loop is already running.
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, name="outrider", daemon=True)
        self._thread.start()
        # This runs earlier than `atexit`, by which time thread pools accept no more work.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]
        try:
            self._engine.result()
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: str | Sequence[Prompt], **fields: Unpack[RequestFields]) -> list[Completion]:
        """Continue each prompt, a text or a list of token ids. Results are in the order of the prompts."""
        single = isinstance(prompts, str) or any(isinstance(item, int) for item in prompts[:1])
        batch: Any = [prompts] if single else prompts
        return self._wait(self._batch([build_request(prompt, fields) for prompt in batch]))

    def chat(
        self, conversations: Conversation | Sequence[Conversation], **fields: Unpack[RequestFields]
    ) -> list[Completion]:
        """Answer each conversation, a list of messages."""
        single = any(isinstance(item, Mapping) for item in conversations[:1])
        batch: Any = [conversations] if single else conversations
        return self._wait(self._batch([build_request(None, {**fields, "messages": messages}) for messages in batch]))

    def stream(self, prompt: Prompt | None = None, **fields: Unpack[RequestFields]) -> Generator[Chunk, None, None]:
        """Streams one request, as `Client.stream` does."""
        generation = self._wait(self._engine.result().generate(*parse_request(build_request(prompt, fields))))
        responses = aiter(generation)

        async def next_response() -> GenerateResponse | None:
            return await anext(responses, None)

        try:
            while (response := self._wait(next_response())) is not None:
                yield Chunk.of(response)
        finally:
            if self._thread.is_alive():
                self._loop.call_soon_threadsafe(generation.cancel)

    def status(self) -> dict[str, Any]:
        return all_fields(self._engine.result().status())

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop_serving)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop_serving(self) -> None:
        if not self._serving.cancelling():  # a second cancellation would interrupt the shutdown
            self._serving.cancel()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._serving]))

    async def _serve(self) -> None:
        try:
            async with launch(self._config) as engine:
                self._engine.set_result(engine)
                await asyncio.Event().wait()
        except Exception as error:
            if self._engine.done():
                raise
            self._engine.set_exception(error)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._thread.is_alive():
            work.close()
            raise UnavailableError("this LLM is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    async def _batch(self, requests: Sequence[GenerateRequest]) -> list[Completion]:
        engine, parsed = self._engine.result(), [parse_request(request) for request in requests]
        sequences = max((options.sequences for _, options in parsed), default=1)
        slots = asyncio.Semaphore(engine.coordinator.concurrency(sequences))  # keeps the queue from overflowing

        async def complete(index: int) -> Completion:
            async with slots:
                completion = await engine.complete(*parsed[index])
            bar.update()
            return completion

        with tqdm(total=len(parsed), unit="request", leave=False, disable=None) as bar:
            tasks = [asyncio.create_task(complete(index)) for index in range(len(parsed))]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
