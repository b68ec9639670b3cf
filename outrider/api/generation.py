"""A running request, as the stream of updates that every front end reads."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from outrider.api.background import Pacer
from outrider.api.chat.formats.parser import AnswerParser
from outrider.api.content_tokens import ContentTokens
from outrider.api.served_model import ServedModel
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.requests.decoder import DecoderState, FinishReason
from outrider.cluster.requests.output_text import TextDelta
from outrider.cluster.requests.sequence_group import SequenceGroup
from outrider.text.alignment import Alignment
from outrider.wire import inference_pb2 as wire
from outrider.wire.worker_pb2 import Reading

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Logprob(NamedTuple):
    token_id: int
    token: bytes
    logprob: float | None  # None for the first token of a prompt
    top: Sequence["Logprob"] = ()

    @property
    def text(self) -> str:
        return self.token.decode(errors="replace")


class Update(NamedTuple):
    """What is new in one choice.

    Log probabilities and origins can be large, so they stay in compact form until a front end writes them in slices.
    """

    choice: int
    text: str = ""
    calls: Sequence[wire.ToolCallDelta] = ()  # these follow the text
    reasoning: str = ""  # this precedes the text
    token_ids: Sequence[int] = ()
    summary: wire.Summary | None = None  # only in the choice's last update
    logprobs: Sequence[Reading] = ()  # for the tokens that make up its text
    token_logprobs: Sequence[Reading] = ()  # for all its `token_ids`, including a chat's reasoning and calls
    prompt_logprobs: Sequence[Reading] | None = None  # from the second token on
    origins: Sequence[tuple[str, TextDelta]] = ()

    def response(self) -> wire.GenerateResponse:
        """Returns the update as a message of the public gRPC API, without its `Generation.details`."""
        return wire.GenerateResponse(
            index=self.choice,
            text=self.text,
            tool_calls=self.calls,
            reasoning=self.reasoning,
            token_ids=self.token_ids,
            summary=self.summary,
        )


class Generation:
    """A running request. The caller must `cancel` it when it stops reading."""

    def __init__(
        self,
        group: SequenceGroup,
        coordinator: Coordinator,
        model: ServedModel,
        parser: Callable[[], AnswerParser],
        pacer: Pacer,
        warnings: Sequence[str] = (),
    ) -> None:
        self.warnings = warnings  # the parts of the request that are not honoured
        self.pacer = pacer  # shared by all the work of delivering this request on the event loop
        self._group = group
        self._coordinator = coordinator
        self._model = model
        self._parsers: dict[int, AnswerParser] = defaultdict(parser)
        self._content_tokens: dict[int, ContentTokens] = defaultdict(ContentTokens)

    @property
    def prompt(self) -> Sequence[int]:
        return self._group.request.prompt

    def cancel(self) -> None:
        self._coordinator.end(self._group, FinishReason.CANCELLED)

    async def finished(self) -> None:
        """Waits for the request to end. Updates that are read after that are few and large."""
        await self._group.wait_finished()

    async def updates(self) -> AsyncIterator[Update]:
        """Yields the updates. Each choice's last update has a summary, unless the request was cancelled."""
        group, request, started = self._group, self._group.request, set[int]()
        wants_logprobs = request.settings.HasField("logprobs")
        async for index, token_ids, (reasoning, text), origins, logprobs, last in group.deltas():
            state = group.choices[index]
            if state.finish_reason is FinishReason.CANCELLED:
                return
            parts = self._parsers[index].feed(text, last)
            summary = await self._summary(index, state) if last else None
            token_logprobs = logprobs if wants_logprobs else ()
            prompt_logprobs = None
            if request.prompt_logprobs is not None and index not in started:
                prompt_logprobs = group.prompt_logprobs
                started.add(index)
            for part in parts:
                text_logprobs = token_logprobs
                if wants_logprobs and request.split_reasoning:  # only chats split their output
                    self._content_tokens[index].add(token_logprobs)
                    text_logprobs = self._content_tokens[index].take(part, state.text)
                yield Update(
                    index,
                    part.content,
                    part.calls,
                    reasoning,
                    token_ids,
                    summary if part is parts[-1] else None,
                    text_logprobs,
                    token_logprobs,
                    prompt_logprobs,
                    origins,
                )
                # These go with the first part only.
                reasoning, token_ids, token_logprobs, prompt_logprobs, origins = "", [], (), None, []
            await self.pacer.step()

    async def __aiter__(self) -> AsyncIterator[wire.GenerateResponse]:
        """Yields the updates as complete messages of the public gRPC API."""
        async for update in self.updates():
            response = update.response()
            for piece in self.details(update):
                response.MergeFrom(piece)
                await self.pacer.step()
            yield response

    def details(self, update: Update) -> Iterator[wire.GenerateResponse]:
        """Yields the update's origins and log probabilities, as small messages to merge into its response."""
        for origin, part in update.origins:
            piece = wire.TokenOrigin(origin=origin, text=part.content, reasoning=part.reasoning)
            yield wire.GenerateResponse(token_origins=[piece])
        if update.token_logprobs:
            for entry in self.logprobs(update.token_logprobs):
                yield wire.GenerateResponse(logprobs=[_message(entry)])
        if update.prompt_logprobs is not None:
            for entry in self.prompt_logprobs(update.prompt_logprobs):
                yield wire.GenerateResponse(prompt_logprobs=[_message(entry)])

    def logprobs(self, readings: Sequence[Reading], alternatives: bool = True) -> Iterator[Logprob]:
        pieces = self._model.vocabulary.pieces
        for reading in readings:
            best = zip(reading.top_tokens, reading.top_logprobs, strict=True) if alternatives else ()
            top = [Logprob(token, pieces[token], max(logprob, _LOWEST_LOGPROB)) for token, logprob in best]
            yield Logprob(reading.token, pieces[reading.token], max(reading.logprob, _LOWEST_LOGPROB), top)

    def prompt_logprobs(self, readings: Sequence[Reading] | None, alternatives: bool = True) -> Iterator[Logprob]:
        if readings is not None:
            first = self._group.request.prompt[0]
            yield Logprob(first, self._model.vocabulary.pieces[first], None)
            yield from self.logprobs(readings, alternatives)

    async def _summary(self, index: int, state: DecoderState) -> wire.Summary:
        group = self._group
        assert state.finish_reason
        reason = wire.FinishReason.Value(f"FINISH_REASON_{state.finish_reason.name}")
        scored = group.request.beams or group.request.settings.HasField("logprobs")
        stop: dict[str, Any] = {}
        if reason == wire.FINISH_REASON_STOP:
            stop = {"stop_string": state.text.stop} if state.text.stop else {"stop_token_id": state.tokens[-1]}
        ended = reason in (wire.FINISH_REASON_END_OF_SEQUENCE, wire.FINISH_REASON_STOP)
        if ended and self._parsers[index].has_calls:
            reason = wire.FINISH_REASON_TOOL_CALLS
        summary = wire.Summary(
            finish_reason=reason,
            **stop,
            cumulative_logprob=sum(max(r.logprob, _LOWEST_LOGPROB) for r in state.logprobs) if scored else None,
            usage=wire.Usage(
                prompt_tokens=len(group.request.prompt),
                completion_tokens=state.output_len,
                cached_tokens=group.cached_tokens,
                reasoning_tokens=state.text.reasoning_tokens,
            ),
            speculation=state.stats.message(),
            timings=wire.Timings(**group.timings._asdict()),
            system_fingerprint=self._model.fingerprint,
            warnings=self.warnings,
        )
        if group.request.settings.external_draft.tokens:
            await _score_prediction(state, summary.usage, self.pacer)
        return summary


def _message(entry: Logprob) -> wire.TokenLogprob:
    return wire.TokenLogprob(
        token_id=entry.token_id, token=entry.token, logprob=entry.logprob, top=map(_message, entry.top)
    )


async def _score_prediction(state: DecoderState, usage: wire.Usage, pacer: Pacer) -> None:
    """Counts accepted and rejected prediction tokens from the output alone, so they do not depend on drafting."""
    guess = state.request.settings.external_draft.tokens
    alignment = Alignment(guess)
    for token in state.tokens[len(state.request.prompt) :]:
        alignment.add(token)
        await pacer.step()
    usage.accepted_prediction_tokens = alignment.matched
    usage.rejected_prediction_tokens = len(guess) - alignment.matched
