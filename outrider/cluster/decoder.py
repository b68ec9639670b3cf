"""A request's decoder state, and the one path by which tokens become output."""

import asyncio
import enum
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from outrider.cluster.detokenizer import Decode, Detokenizer
from outrider.cluster.request import Request
from outrider.cluster.statistics import AcceptanceStats
from outrider.cluster.trees import depths
from outrider.errors import RequestError
from outrider.wire.worker_pb2 import Tree, Verdict


class FinishReason(enum.Enum):
    END_OF_SEQUENCE = enum.auto()
    STOP = enum.auto()
    LENGTH = enum.auto()
    CANCELLED = enum.auto()
    ERROR = enum.auto()


class Delta(NamedTuple):
    token_ids: list[int]
    text: str
    last: bool


class Timings(NamedTuple):
    queue: float
    prefill: float
    decode: float


class DecoderState:
    def __init__(self, request_id: int, request: Request, decode: Decode) -> None:
        self.id = request_id
        self.request = request
        self.tokens = list(request.prompt)  # the prompt, then what was committed
        self.stats = AcceptanceStats()
        self.finish_reason: FinishReason | None = None
        self.error: RequestError | None = None
        self.cached_tokens = 0
        self.crashes = 0  # failed target calls that it was part of since its last token
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._texts: list[str] = []  # one for each output token
        self._changed = asyncio.Event()
        self._arrived = time.monotonic()
        self._admitted = self._first_token = self._last_token = 0.0

    @property
    def output_len(self) -> int:
        return len(self._texts)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def timings(self) -> Timings:
        admitted, first = self._admitted, self._first_token
        return Timings(admitted - self._arrived, first - admitted, self._last_token - first)

    def admit(self, cached_tokens: int) -> None:
        if not self._admitted:  # coming back after a preemption is not reported
            self._admitted, self.cached_tokens = time.monotonic(), cached_tokens

    def commit(self, tree: Tree, verdict: Verdict) -> None:
        """Commit a verdict's tokens one at a time, as plain decoding would."""
        committed = 0
        while committed < len(verdict.tokens) and not self.finished:
            self._commit_token(verdict.tokens[committed])
            committed += 1
        drafts = depths(tree)[1 : 1 + len(tree.tokens) - tree.scratch]
        if self.finished:
            drafts = [depth for depth in drafts if depth <= committed]
        self.stats.record(len(drafts), max(drafts, default=0), min(len(verdict.path), committed))
        if verdict.error:
            self.fail(RequestError(verdict.error))

    def cancel(self) -> None:
        self._finish(FinishReason.CANCELLED)

    def fail(self, error: RequestError) -> None:
        if not self.finished:
            self.error = error
            self._finish(FinishReason.ERROR)

    async def deltas(self) -> AsyncIterator[Delta]:
        """The output as it is committed. A slow reader gets larger deltas; nothing queues up for it."""
        sent, last = 0, False
        while not last:
            await self._changed.wait()
            self._changed.clear()
            if self.error:
                raise self.error
            token_ids, last = self.tokens[len(self.request.prompt) + sent :], self.finished
            yield Delta(token_ids, "".join(self._texts[sent:]), last)
            sent += len(token_ids)

    def _commit_token(self, token: int) -> None:
        reason = None
        if token in self.request.stop_token_ids:
            reason = FinishReason.STOP
        elif token in self.request.eos_token_ids:
            reason = FinishReason.END_OF_SEQUENCE
        self.tokens.append(token)
        self._texts.append("" if reason else self._detokenizer.add(token))
        self.crashes = 0
        self._last_token = time.monotonic()
        self._first_token = self._first_token or self._last_token
        self._changed.set()
        if reason or self.output_len == self.request.max_tokens:
            self._texts[-1] += self._detokenizer.flush()
            self._finish(reason or FinishReason.LENGTH)

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = self.finish_reason or reason
        self._changed.set()
