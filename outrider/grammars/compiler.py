"""The server's side of grammar compilation: a few processes, a time limit and a bounded cache."""

import asyncio
import contextlib
import hashlib
import json
import os
import pickle
import signal
import struct
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict

from outrider.errors import InvalidRequestError, OverloadedError, RequestError, UnavailableError
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Grammar

HEADER = struct.Struct("<?I")  # whether a job succeeded, and the length of what follows
MAX_SOURCE_BYTES = 1 << 20

_PROCESSES = 2  # so that one slow grammar holds up no other
_MAX_PENDING = 64
_CACHE_BYTES = 128 << 20
_CACHE_ENTRIES = 1024
_START_SECONDS = 120


class GrammarCompiler:
    """Processes start when they are first needed."""

    def __init__(self, vocabulary: Vocabulary, seconds: float = 10) -> None:
        """`seconds` is the processor time that one grammar may take."""
        self._vocabulary = vocabulary
        self._seconds = seconds
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []
        self._pending: dict[str, asyncio.Task[bytes | str]] = {}
        self._cache: OrderedDict[str, bytes | str] = OrderedDict()  # a grammar or why not; least recently used first

    async def compile(self, structure: object, param: str) -> Grammar:
        """`structure` is an xgrammar structural format. Errors name `param`."""
        source = json.dumps(structure).encode()
        if len(source) > MAX_SOURCE_BYTES:
            raise InvalidRequestError(f"{param}: is too large: the limit is {MAX_SOURCE_BYTES >> 20} MiB", param)
        key = hashlib.sha256(source).hexdigest()
        if key in self._cache:
            self._cache.move_to_end(key)
            outcome = self._cache[key]
        else:
            if key not in self._pending:
                if len(self._pending) >= _MAX_PENDING:
                    raise OverloadedError(f"{_MAX_PENDING} grammars are waiting to be compiled")
                self._pending[key] = asyncio.create_task(self._compile(key, source))
                self._pending[key].add_done_callback(lambda _: self._pending.pop(key))
            job = self._pending[key]
            await asyncio.wait([job])  # other requests may be waiting for it too, so it is not ours to cancel
            if job.cancelled():
                raise UnavailableError("the server is stopping")
            outcome = job.result()
        if isinstance(outcome, str):
            raise InvalidRequestError(f"{param}: {outcome}", param, "invalid_grammar")
        return Grammar(key=key, compiled=outcome)

    async def close(self) -> None:
        jobs = list(self._pending.values())
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        while self._idle:
            await _end(self._idle.pop())

    async def _compile(self, key: str, source: bytes) -> bytes | str:
        outcome: bytes | str
        async with self._turns:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            try:
                outcome = await _exchange(process, source, 6 * self._seconds)
                self._idle.append(process)
            except (TimeoutError, asyncio.IncompleteReadError, OSError) as error:
                if not isinstance(error, TimeoutError) and await process.wait() != -signal.SIGPROF:
                    return "the grammar crashed its compiler: it may be too large or too deep"
                outcome = f"the grammar is too slow: it did not compile within {self._seconds:g} s"
            finally:
                if process not in self._idle:
                    await _end(process)
        self._cache[key] = outcome
        while len(self._cache) > _CACHE_ENTRIES or sum(map(len, self._cache.values())) > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return outcome

    async def _start(self) -> Process:
        command = [sys.executable, "-P", "-m", "outrider.grammars.process", str(self._seconds)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # Its standard error would quote requests, and Ctrl-C is for the server to act on.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, start_new_session=True
        )
        try:
            await _exchange(process, pickle.dumps(self._vocabulary), _START_SECONDS)
        except BaseException as error:
            await _end(process)
            if isinstance(error, Exception):
                raise RequestError("the grammar compiler did not start: is xgrammar installed?") from error
            raise
        return process


async def _exchange(process: Process, payload: bytes, seconds: float) -> bytes | str:
    assert process.stdin
    assert process.stdout
    async with asyncio.timeout(seconds):
        process.stdin.write(HEADER.pack(True, len(payload)) + payload)
        await process.stdin.drain()
        succeeded, length = HEADER.unpack(await process.stdout.readexactly(HEADER.size))
        reply = await process.stdout.readexactly(length)
    return reply if succeeded else reply.decode()


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
