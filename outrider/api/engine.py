"""What every front end talks to."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from outrider.api.schema import Chat, Options, Text
from outrider.api.served_model import ServedModel
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.decoder import DecoderState, FinishReason
from outrider.errors import UnavailableError
from outrider.wire import inference_pb2 as wire


class Generation:
    """One request under way. Whoever starts it must `cancel` it when they stop reading."""

    def __init__(self, state: DecoderState, engine: "Engine") -> None:
        self._state = state
        self._engine = engine

    def cancel(self) -> None:
        self._engine.coordinator.cancel(self._state)

    async def __aiter__(self) -> AsyncIterator[wire.GenerateResponse]:
        """The last response has a summary, unless the request was cancelled."""
        async for token_ids, text, last in self._state.deltas():
            if self._state.finish_reason is FinishReason.CANCELLED:
                return
            yield wire.GenerateResponse(text=text, token_ids=token_ids, summary=self._summary() if last else None)

    def _summary(self) -> wire.Summary:
        state, stats = self._state, self._state.stats
        assert state.finish_reason
        return wire.Summary(
            finish_reason=wire.FinishReason.Value(f"FINISH_REASON_{state.finish_reason.name}"),
            stop_token_id=state.tokens[-1] if state.finish_reason is FinishReason.STOP else None,
            usage=wire.Usage(
                prompt_tokens=len(state.request.prompt),
                completion_tokens=state.output_len,
                cached_tokens=state.cached_tokens,
            ),
            speculation=wire.SpeculationStats(
                rounds=stats.rounds,
                drafted=stats.drafted,
                accepted=stats.accepted,
                accepted_per_position=stats.accepted_per_position,
                replays=stats.replays,
                acceptance_rate=stats.acceptance_rate,
                mean_accepted_length=stats.mean_accepted_length,
            ),
            timings=wire.Timings(**state.timings._asdict()),
            system_fingerprint=self._engine.model.fingerprint,
        )


@dataclass(frozen=True)
class Engine:
    model: ServedModel
    coordinator: Coordinator

    async def generate(
        self, source: Chat | Text, options: Options, default_max_tokens: int | None = None
    ) -> Generation:
        # Tokenising a long prompt must not hold up the round loop.
        request = await asyncio.to_thread(self.model.request, source, options, default_max_tokens)
        return Generation(self.coordinator.submit(request), self)

    def status(self) -> wire.StatusResponse:
        status = self.coordinator.status()
        status.model, status.max_model_len = self.model.name, self.model.max_model_len
        return status


@dataclass
class EngineSlot:
    """Front ends listen before the engine is up, so that a taken port is found at once and probes get answers."""

    engine: Engine | None = None

    def get(self) -> Engine:
        if self.engine is None:
            raise UnavailableError("the model is still loading")
        return self.engine

    @property
    def healthy(self) -> bool:
        return self.engine is not None and self.engine.coordinator.healthy
