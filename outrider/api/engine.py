"""What every front end talks to."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from outrider.api.constraints import answer_of
from outrider.api.generation import Generation
from outrider.api.schema.options import Options
from outrider.api.schema.prompts import Chat, Text
from outrider.api.served_model import ServedModel
from outrider.api.tools import ToolCallParser
from outrider.cluster.coordinator import Coordinator
from outrider.errors import UnavailableError
from outrider.grammars.compiler import GrammarCompiler
from outrider.results import Completion
from outrider.wire.inference_pb2 import StatusResponse


@dataclass(frozen=True)
class Engine:
    model: ServedModel
    coordinator: Coordinator
    grammars: GrammarCompiler

    async def generate(
        self, source: Chat | Text, options: Options, default_max_tokens: int | None = None, request_id: str = "-"
    ) -> Generation:
        style = self.model.template.tool_format
        # Neither a long prompt nor a large grammar may hold up the round loop.
        answer = await asyncio.to_thread(answer_of, source, options, style)
        request = await asyncio.to_thread(self.model.request, source, options, answer, default_max_tokens)
        if answer.structure is not None:
            request.settings.grammar.CopyFrom(await self.grammars.compile(answer.structure, answer.param))
        functions = source.callable_tools if isinstance(source, Chat) else []
        parser = partial(ToolCallParser, style, functions, answer.kind) if functions else None
        return Generation(
            self.coordinator.submit(replace(request, id=request_id)), self.coordinator, self.model, parser
        )

    async def complete(self, source: Chat | Text, options: Options) -> Completion:
        generation = await self.generate(source, options)
        try:
            return Completion.collect([response async for response in generation])
        finally:
            generation.cancel()

    def status(self) -> StatusResponse:
        status = self.coordinator.status()
        status.model, status.max_model_len = self.model.name, self.model.max_model_len
        return status


@dataclass
class EngineSlot:
    """Front ends listen before the engine is up, so that a taken port is found at once and probes get answers."""

    engine: Engine | None = None
    _stage: str = "the model is still loading"

    def report(self, stage: str) -> None:
        self._stage = stage

    def get(self) -> Engine:
        if self.engine is None:
            raise UnavailableError(self._stage)
        return self.engine

    @property
    def healthy(self) -> bool:
        return self.engine is not None and not self.engine.coordinator.trouble
