"""One request under way, as the stream of public messages that every front end reads."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

from outrider.api.served_model import ServedModel
from outrider.api.tools import Part, ToolCallParser
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.decoder import DecoderState, FinishReason
from outrider.cluster.family import Family
from outrider.text.alignment import Alignment
from outrider.wire import inference_pb2 as wire
from outrider.wire.worker_pb2 import Reading

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Generation:
    """Whoever starts one must `cancel` it when they stop reading."""

    def __init__(
        self, family: Family, coordinator: Coordinator, model: ServedModel, parser: Callable[[], ToolCallParser] | None
    ) -> None:
        self._family = family
        self._coordinator = coordinator
        self._model = model
        self._parsers: dict[int, ToolCallParser] | None = defaultdict(parser) if parser else None

    def cancel(self) -> None:
        self._coordinator.end(self._family, FinishReason.CANCELLED)

    async def __aiter__(self) -> AsyncIterator[wire.GenerateResponse]:
        """Each choice's last response has a summary, unless the request was cancelled."""
        family, started = self._family, set[int]()
        async for index, token_ids, (reasoning, text), origins, logprobs, last in family.deltas():
            state = family.choices[index]
            if state.finish_reason is FinishReason.CANCELLED:
                return
            parts = [Part(text)] if self._parsers is None else self._parsers[index].feed(text, last)
            responses = [wire.GenerateResponse(index=index, text=part.content, tool_calls=part.calls) for part in parts]
            response = responses[0]
            response.reasoning = reasoning
            response.token_ids.extend(token_ids)
            for origin, part in origins:
                response.token_origins.add(origin=origin, text=part.content, reasoning=part.reasoning)
            if family.request.settings.HasField("logprobs"):
                response.logprobs.extend(map(self._logprob, logprobs))
            if family.request.prompt_logprobs is not None and index not in started:
                first = self._token(family.request.prompt[0], None)
                response.prompt_logprobs.extend([first, *map(self._logprob, family.prompt_logprobs)])
            if last:
                responses[-1].summary.CopyFrom(self._summary(index, state))
                if family.request.settings.external_draft.tokens:
                    await asyncio.to_thread(_score_prediction, state, responses[-1].summary.usage)
            started.add(index)
            for response in responses:
                yield response

    def _token(self, token: int, logprob: float | None) -> wire.TokenLogprob:
        bounded = None if logprob is None else max(logprob, _LOWEST_LOGPROB)
        return wire.TokenLogprob(token_id=token, token=self._model.vocabulary.pieces[token], logprob=bounded)

    def _logprob(self, reading: Reading) -> wire.TokenLogprob:
        entry = self._token(reading.token, reading.logprob)
        entry.top.extend(map(self._token, reading.top_tokens, reading.top_logprobs))
        return entry

    def _summary(self, index: int, state: DecoderState) -> wire.Summary:
        family = self._family
        assert state.finish_reason
        reason = wire.FinishReason.Value(f"FINISH_REASON_{state.finish_reason.name}")
        scored = family.request.beams or family.request.settings.HasField("logprobs")
        stop: dict[str, Any] = {}
        if reason == wire.FINISH_REASON_STOP:
            stop = {"stop_string": state.text.stop} if state.text.stop else {"stop_token_id": state.tokens[-1]}
        ended = reason in (wire.FINISH_REASON_END_OF_SEQUENCE, wire.FINISH_REASON_STOP)
        if ended and self._parsers and self._parsers[index].complete:
            reason = wire.FINISH_REASON_TOOL_CALLS
        return wire.Summary(
            finish_reason=reason,
            **stop,
            cumulative_logprob=sum(max(r.logprob, _LOWEST_LOGPROB) for r in state.logprobs) if scored else None,
            usage=wire.Usage(
                prompt_tokens=len(family.request.prompt),
                completion_tokens=state.output_len,
                cached_tokens=family.cached_tokens,
                reasoning_tokens=state.text.reasoning_tokens,
            ),
            speculation=state.stats.message(),
            timings=wire.Timings(**family.timings._asdict()),
            system_fingerprint=self._model.fingerprint,
        )


def _score_prediction(state: DecoderState, usage: wire.Usage) -> None:
    """From the output alone, so that usage does not depend on what happened to be drafted."""
    guess = state.request.settings.external_draft.tokens
    alignment = Alignment(guess)
    for token in state.tokens[len(state.request.prompt) :]:
        alignment.add(token)
    usage.accepted_prediction_tokens = alignment.matched
    usage.rejected_prediction_tokens = len(guess) - alignment.matched
