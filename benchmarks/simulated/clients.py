"""A batch of streaming requests. Over HTTP they come from another process, which spends as little CPU as it can."""

import asyncio
import contextlib
import json
import re
import sys
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Any, Protocol

Fields = dict[str, Any]  # of a request to /v1/completions
Stream = Callable[[str, Fields], AsyncGenerator[str, None]]

_TEXT = re.compile(rb'"text": ?"([^"]*)"')  # the synthetic output is words of plain letters
_NEARLY_ALL = 0.9


class Clients(Protocol):
    async def run(self, prompts: Sequence[str], fields: Fields, tell: Callable[[str], object]) -> list[str]:
        """Returns the text that each request got before it ended or was stopped.

        It tells "started" once all have a token, and "ending" once any has nearly all of its tokens.
        """

    def stop(self) -> None: ...


class LocalClients:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._is_stopped = stream, False

    async def run(self, prompts: Sequence[str], fields: Fields, tell: Callable[[str], object]) -> list[str]:
        unstarted, is_ending, self._is_stopped = len(prompts), False, False

        async def read(prompt: str) -> str:
            nonlocal unstarted, is_ending
            pieces, words = list[str](), 0
            async with contextlib.aclosing(self._stream(prompt, fields)) as stream:
                async for piece in stream:
                    if piece and not pieces and not (unstarted := unstarted - 1):
                        tell("started")
                    if piece:
                        pieces.append(piece)
                        words += piece.count(" ")
                    if words >= _NEARLY_ALL * fields["max_tokens"] and not is_ending:
                        is_ending = True
                        tell("ending")
                    if self._is_stopped:
                        break
            return "".join(pieces)

        return await asyncio.gather(*map(read, prompts))

    def stop(self) -> None:
        self._is_stopped = True


class HttpClients:
    """`LocalClients` in a subprocess. Orders and replies are lines of JSON."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._orders, self._replies = process.stdin, process.stdout

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, host: str, port: int) -> AsyncGenerator["HttpClients", None]:
        pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-m", __name__, host, str(port)]
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=1 << 26)
        try:
            yield cls(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def run(self, prompts: Sequence[str], fields: Fields, tell: Callable[[str], object]) -> list[str]:
        self._orders.write(json.dumps([prompts, fields]).encode() + b"\n")
        async for line in self._replies:
            if isinstance(reply := json.loads(line), list):
                return reply
            tell(reply)
        raise RuntimeError("the clients' process has failed")

    def stop(self) -> None:
        self._orders.write(b"null\n")


async def _http_stream(host: str, port: int, prompt: str, fields: Fields) -> AsyncGenerator[str, None]:
    body = json.dumps(fields | {"prompt": prompt, "stream": True}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection(host, port)
    with contextlib.closing(writer):
        writer.write(head.encode() + body)
        if b" 200 " not in (status := await reader.readline()):
            raise RuntimeError(f"the server refused a request: {(status + await reader.read()).decode()}")
        unread = b""
        while received := await reader.read(1 << 16):
            events, _, unread = (unread + received).rpartition(b"\n\n")
            yield b"".join(_TEXT.findall(events)).decode()


async def _main(host: str, port: int) -> None:
    clients, orders = LocalClients(partial(_http_stream, host, port)), asyncio.StreamReader(limit=1 << 26)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)

    def reply(message: object) -> None:
        print(json.dumps(message), flush=True)

    async def run(prompts: Sequence[str], fields: Fields) -> None:
        reply(await clients.run(prompts, fields, reply))

    async with asyncio.TaskGroup() as tasks:
        async for line in orders:
            if order := json.loads(line):
                tasks.create_task(run(*order))
            else:
                clients.stop()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1], int(sys.argv[2])))
