"""The sequences of one request, which are its `n` samples. `beams.py` extends this to beam search."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import NamedTuple

from outrider.cluster.metrics import Metrics
from outrider.cluster.requests.decoder import DecoderState, FinishReason
from outrider.cluster.requests.outcome import NO_DETAILS, Outcome
from outrider.cluster.requests.output_text import TextDelta
from outrider.cluster.requests.request import Request
from outrider.errors import InvalidRequestError, RequestError
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Reading, Readout

_DELTA_TOKENS = 512  # the most in one delta, because the event loop is held while a delta is turned into a reply
_REPORTED_REASONS = {
    FinishReason.LENGTH: "length",
    FinishReason.TIMED_OUT: "length",
    FinishReason.CANCELLED: "abort",
    FinishReason.ERROR: "error",
}


class Fork(NamedTuple):
    """A new sequence, which shares its parent's KV for all but its own last token."""

    parent: DecoderState
    child: DecoderState
    inherits: bool = False  # the parent will write no more, so even a page that is not full need not be copied


class Delta(NamedTuple):
    """What is new in one choice."""

    choice: int
    token_ids: list[int]
    text: TextDelta
    origins: list[tuple[str, TextDelta]]  # if they are asked for: each token's origin, and its text
    logprobs: list[Reading]
    last: bool


class RequestTimes(NamedTuple):
    queue: float
    prefill: float
    decode: float


class SequenceGroup:
    """One sequence reads the prompt. The other samples are forked from it before its first token is committed."""

    def __init__(self, request: Request, vocabulary: Vocabulary, ids: Iterator[int], metrics: Metrics) -> None:
        self.request, self.vocabulary, self.ids, self.metrics = request, vocabulary, ids, metrics
        self.members = [DecoderState(self)]  # the sequences that may still run
        self.choices = self.members  # the sequences that the client sees
        self.prompt_logprobs: list[Reading] = []  # from the second token on
        self.will_fork = request.n > 1  # its next verdict starts more sequences
        self.arrival = 0  # counts up as requests enter a queue, which a prompt of a list does only in its turn
        self.cached_tokens = 0
        self.error: RequestError | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.on_finish: Callable[[], object] | None = None
        self._has_news = self._is_streamed = False
        self._changed = asyncio.Event()
        self._finished = asyncio.Event()
        self._arrived = time.monotonic()
        self._admitted = self._first_token = self._last_token = 0.0

    @property
    def finished(self) -> bool:
        return all(state.finished for state in self.members)

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest is admitted first, and preempted last."""
        return self.request.priority, self.arrival

    @property
    def time_left(self) -> float | None:
        """The seconds until its time-out, if it has one."""
        return self.request.timeout and self._arrived + self.request.timeout - time.monotonic()

    @property
    def timings(self) -> RequestTimes:
        now = time.monotonic()  # a request that timed out may have got no further than the queue
        admitted, first, last = self._admitted or now, self._first_token or now, self._last_token or now
        return RequestTimes(admitted - self._arrived, first - admitted, last - first)

    @property
    def scored(self) -> int | None:
        """How many of the prompt's log probabilities are known, or None if no more are needed."""
        done = len(self.prompt_logprobs)
        return None if self.request.prompt_logprobs is None or done == len(self.request.prompt) - 1 else done

    def readouts(self, start: int, end: int) -> list[Readout]:
        """The prompt's log probabilities to ask for in a pass that computes the tokens [start, end)."""
        if self.scored is None:
            return []
        prompt, top_n = self.request.prompt, self.request.prompt_logprobs or 0
        positions = range(self.scored, min(end, len(prompt) - 1))
        return [Readout(row=position - start, token=prompt[position + 1], top_n=top_n) for position in positions]

    def candidates(self) -> int:
        """How many of the best next tokens the target is to return. With 0, it draws one instead."""
        return 0

    def admit(self, cached_tokens: int) -> None:
        if not self._admitted:  # coming back after a preemption is not reported
            self._admitted, self.cached_tokens = time.monotonic(), cached_tokens
            self.metrics.prefix_queries.inc(len(self.request.prompt))
            self.metrics.prefix_hits.inc(cached_tokens)

    def commit(self, state: DecoderState, outcome: Outcome, decoded: bool) -> list[Fork]:
        """`decoded` is false for a chunk of prefill that did not reach the last token. Call `publish` after it."""
        if state.finish_reason:
            return []
        details, totals = outcome.details, self.metrics.speculation
        if details is not NO_DETAILS:
            self.prompt_logprobs += details.readings
        if state.replay:
            state.stats.replays += 1
            totals.replays += 1
        if not decoded:
            if state.replay:  # a replay counts as a pass because speculation caused it; a chunk of a prompt does not
                state.stats.record_pass(tokens=0, forced=0)
                totals.record_pass(tokens=0, forced=0)
            return []
        self._record_output_time(state)
        length, forced = len(state.tokens), state.stats.forced
        forks = self._advance(state, outcome)
        committed = 1 if self.request.beams else len(state.tokens) - length  # a beam's token goes to its children
        if committed:
            totals.record_pass(committed, state.stats.forced - forced)
        if details is not NO_DETAILS and details.error and not state.finished:
            self.fail(request_error(details.error, details.error_code))
        self._has_news = True
        if state.finish_reason or length == len(self.request.prompt):  # neither end of an output waits for `publish`
            self._notify()
        return forks

    def publish(self) -> bool:
        """Announce what has been committed since the last time. Returns whether that woke a stream."""
        if not self._has_news:
            return False
        self._has_news = False
        self._changed.set()
        return self._is_streamed

    def end(self, reason: FinishReason) -> None:
        if not self.finished:
            self._cut_short(reason)
            self._notify()

    def fail(self, error: RequestError) -> None:
        if not self.finished:
            self.error = error
            self.end(FinishReason.ERROR)

    async def wait_finished(self) -> None:
        await self._finished.wait()

    async def deltas(self) -> AsyncIterator[Delta]:
        """The output as it is committed. A slow reader gets larger deltas; nothing queues up for it."""
        sent: dict[int, int] = {}  # how many tokens of each choice
        closed: set[int] = set()  # the choices whose last delta has been sent
        self._is_streamed = True
        while not closed or len(closed) < len(self.choices) or not self.finished:
            await self._changed.wait()
            self._changed.clear()
            for index, state in enumerate(self.choices):
                if self.error:
                    raise self.error
                start = sent.get(index, 0)
                if index in closed or (start == state.output_len and not state.finished):
                    continue
                end = sent[index] = min(state.output_len, start + _DELTA_TOKENS)
                if end < state.output_len:
                    self._changed.set()
                delta = self._delta(index, state, start, end)
                if delta.last:
                    closed.add(index)
                yield delta

    def _delta(self, index: int, state: DecoderState, start: int, end: int) -> Delta:
        last, prompt_len = state.finished and end == state.output_len, len(self.request.prompt)
        texts = state.texts[start:end]
        if last:
            texts.append(state.text.flush())
        origins = list(zip(state.origins[start:end], texts, strict=False)) if state.origins else []
        if origins and last:  # the text that was held back belongs to the last token
            origins[-1] = origins[-1][0], _joined(texts[-2:])
        token_ids = state.tokens[prompt_len + start : prompt_len + end]
        return Delta(index, token_ids, _joined(texts), origins, state.logprobs[start:end], last)

    def _advance(self, state: DecoderState, outcome: Outcome) -> list[Fork]:
        forks = [Fork(state, sibling) for sibling in self._fork_siblings()] if self.will_fork else []
        state.commit(outcome)
        return forks

    def _cut_short(self, reason: FinishReason) -> None:
        self._fork_siblings()  # there are n choices even if none has started
        for state in self.members:
            state.finish(reason)

    def _fork_siblings(self) -> list[DecoderState]:
        siblings = [self.members[0].fork(choice) for choice in range(len(self.members), self.request.n)]
        self.members += siblings
        self.will_fork = False
        return siblings

    def _record_output_time(self, state: DecoderState) -> None:
        now = self._last_token = time.monotonic()
        if not self._first_token:
            self._first_token = now
            self.metrics.first_token.observe(now - self._arrived)
            self.metrics.prompt_tokens.inc(len(self.request.prompt))
        if state.last_output:
            self.metrics.inter_token.observe(now - state.last_output)
        state.last_output = now

    def _notify(self) -> None:
        self._changed.set()
        if not self._finished.is_set() and self.finished:
            self._finished.set()
            self._record_metrics()
            if self.timer:
                self.timer.cancel()
            if self.on_finish:
                asyncio.get_running_loop().call_soon(self.on_finish)  # not in the midst of a commit

    def _record_metrics(self) -> None:
        metrics, (queue, prefill, decode) = self.metrics, self.timings
        metrics.latency.observe(time.monotonic() - self._arrived)
        metrics.prompt_length.observe(len(self.request.prompt))
        metrics.queue_time.observe(queue)
        if self._first_token:
            metrics.prefill_time.observe(prefill)
            metrics.decode_time.observe(decode)
        for state in self.choices:
            assert state.finish_reason
            metrics.count_finish(_REPORTED_REASONS.get(state.finish_reason, "stop"))
            metrics.output_length.observe(state.output_len)
            if state.output_len > 1:
                metrics.per_token.observe(decode / (state.output_len - 1))


def _joined(texts: Sequence[TextDelta]) -> TextDelta:
    if len(texts) == 1:
        return texts[0]
    return TextDelta("".join(text.reasoning for text in texts), "".join(text.content for text in texts))


def request_error(message: str, code: str) -> RequestError:
    """A worker gives a code only if the request is at fault."""
    return InvalidRequestError(message, code=code) if code else RequestError(message)
