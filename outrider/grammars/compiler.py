"""The server's side of grammar compilation: a small pool of processes, a time limit and a bounded cache."""

import asyncio
import contextlib
import enum
import hashlib
import logging
import os
import pickle
import signal
import struct
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process

import psutil
from cachetools import LRUCache

from outrider.errors import InvalidRequestError, OverloadedError, RequestError, UnavailableError
from outrider.grammars.source import CompiledGrammar
from outrider.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

HEADER = struct.Struct("<BI")  # an `Outcome`, and the length of what follows

_PROCESSES = 2  # so that one slow grammar holds up no other
_MAX_PENDING = 64
_CACHE_BYTES = 128 << 20
_CACHE_ENTRIES = 1024
_POLL = 1.0  # seconds
_IDLE_POLLS = 10  # a process that uses no processor time for this many polls in a row is stuck
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)  # signals that an input can cause


class Outcome(enum.IntEnum):
    DONE = 0
    REFUSED = 1  # the grammar is at fault
    FAILED = 2  # the compiler is at fault


class _ProcessLostError(Exception):
    """A compiler process died or stopped, and it is not yet known whether the grammar caused that."""

    def __init__(self, cause: str, crashed: bool = False) -> None:
        super().__init__(cause)
        self.crashed = crashed


class GrammarCompiler:
    """Compiles grammars in subprocesses, which start when they are first needed."""

    def __init__(self, vocabulary: Vocabulary, seconds: float = 10) -> None:
        """`seconds` is the processor time that one grammar may take."""
        self._vocabulary = vocabulary
        self._seconds = seconds
        self._process_slots = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []
        self._pending: dict[str, asyncio.Task[bytes | str]] = {}
        # Each entry is a pickled `CompiledGrammar`, or the reason why the source was refused.
        self._cache: LRUCache[str, bytes | str] = LRUCache(_CACHE_BYTES, getsizeof=_cached_size)

    async def compile(self, source: bytes, param: str) -> CompiledGrammar:
        """`source` is an encoded `GrammarSource`. Errors name `param`."""
        key = hashlib.sha256(source).hexdigest()
        if key in self._cache:
            outcome = self._cache[key]
        else:
            if key not in self._pending:
                if len(self._pending) >= _MAX_PENDING:
                    raise OverloadedError(f"{_MAX_PENDING} grammars are waiting to be compiled")
                self._pending[key] = asyncio.create_task(self._compile(key, source))
                self._pending[key].add_done_callback(lambda _: self._pending.pop(key))
            job = self._pending[key]
            await asyncio.wait([job])  # `wait` does not cancel the job, which other requests may be waiting for too
            if job.cancelled():
                raise UnavailableError("the server is stopping")
            outcome = job.result()
        if isinstance(outcome, str):
            raise InvalidRequestError(f"{param}: {outcome}", param, "invalid_grammar")
        compiled: CompiledGrammar = pickle.loads(outcome)
        compiled.grammar.key = key
        return compiled

    async def close(self) -> None:
        jobs = list(self._pending.values())
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        while self._idle:
            await _kill(self._idle.pop())

    async def _compile(self, key: str, source: bytes) -> bytes | str:
        """Returns and caches the grammar, or the reason why it was refused.

        Failures of the compiler itself are raised.
        """
        async with self._process_slots:
            self._idle = [process for process in self._idle if process.returncode is None]
            try:
                outcome = await self._attempt(self._idle.pop() if self._idle else await self._start(), source)
            except _ProcessLostError as first:
                log.warning("a grammar compiler %s; trying again in a new one", first)
                outcome = await self._retry(source, first)
        if len(outcome) <= _CACHE_BYTES:
            self._cache[key] = outcome
        return outcome

    async def _retry(self, source: bytes, first: _ProcessLostError) -> bytes | str:
        try:
            return await self._attempt(await self._start(), source)
        except _ProcessLostError as second:
            if first.crashed and second.crashed:
                return "the grammar crashed its compiler: it may be too large or too deep"
            log.error("the new grammar compiler %s", second)
            raise UnavailableError(f"the grammar compiler {second}; try again") from None

    async def _attempt(self, process: Process, source: bytes) -> bytes | str:
        try:
            outcome, reply = await _exchange(process, source)
        except BaseException as error:
            await _kill(process)
            if isinstance(error, _ProcessLostError) and process.returncode == -signal.SIGPROF:
                return f"the grammar is too slow: it did not compile within {self._seconds:g} s"
            raise
        if outcome is Outcome.FAILED:
            await _kill(process)
            log.error("the grammar compiler failed: %s", reply.decode())
            raise RequestError(f"the grammar compiler failed: {reply.decode()}")
        self._idle.append(process)
        return reply if outcome is Outcome.DONE else reply.decode()

    async def _start(self) -> Process:
        command = [sys.executable, "-P", "-m", "outrider.grammars.process", str(self._seconds)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            # Its standard error would quote requests, and Ctrl-C is for the server to act on.
            process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, start_new_session=True
            )
        except OSError as error:
            raise _ProcessLostError(f"could not be started ({error.strerror})") from None
        try:
            await _exchange(process, pickle.dumps(self._vocabulary))
        except BaseException as error:
            await _kill(process)
            if isinstance(error, _ProcessLostError):
                raise _ProcessLostError(f"{error} while it was starting") from None
            raise
        return process


def _cached_size(outcome: bytes | str) -> int:
    """The minimum size is what limits the number of entries."""
    return max(len(outcome), _CACHE_BYTES // _CACHE_ENTRIES)


async def _exchange(process: Process, payload: bytes) -> tuple[Outcome, bytes]:
    """Sends a job and waits for its reply.

    There is no deadline, because the process limits its own processor time, and on a busy machine that can take any
    amount of real time.
    """
    reply = asyncio.create_task(_send_and_receive(process, payload))
    try:
        used, idle_polls = None, 0
        while not (await asyncio.wait([reply], timeout=_POLL))[0]:
            before, used = used, _processor_time(process)
            idle_polls = idle_polls + 1 if used == before else 0
            if idle_polls >= _IDLE_POLLS:
                raise _ProcessLostError("stopped running")
        return reply.result()
    except (asyncio.IncompleteReadError, OSError):
        code = await process.wait()
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        raise _ProcessLostError(ending, crashed=-code in _CRASH_SIGNALS) from None
    finally:
        reply.cancel()
        await asyncio.wait([reply])  # only one task at a time may read from the process


async def _send_and_receive(process: Process, payload: bytes) -> tuple[Outcome, bytes]:
    assert process.stdin
    assert process.stdout
    process.stdin.write(HEADER.pack(Outcome.DONE, len(payload)) + payload)
    await process.stdin.drain()
    outcome, length = HEADER.unpack(await process.stdout.readexactly(HEADER.size))
    return Outcome(outcome), await process.stdout.readexactly(length)


def _processor_time(process: Process) -> object:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(process.pid).cpu_times()
    return None


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
