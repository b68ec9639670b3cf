"""The engine: the one entry point through which HTTP, gRPC and Python requests reach the coordinator."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from outrider.api import limits
from outrider.api.background import BackgroundExecutor
from outrider.api.constraints import AnswerSpec, answer_spec
from outrider.api.generation import Generation
from outrider.api.reasoning import may_reason
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, RawPrompt
from outrider.api.served_model import ServedModel
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.requests.request import Request
from outrider.errors import UnavailableError
from outrider.grammars.compiler import GrammarCompiler
from outrider.results import Completion
from outrider.wire.inference_pb2 import StatusResponse
from outrider.wire.worker_pb2 import Grammar


@dataclass(frozen=True)
class Engine:
    model: ServedModel
    coordinator: Coordinator
    grammars: GrammarCompiler
    background: BackgroundExecutor = field(default_factory=BackgroundExecutor)

    async def generate(
        self,
        source: Chat | RawPrompt,
        options: RequestOptions,
        default_max_tokens: int | None = None,
        request_id: str = "-",
        size: int = 0,
    ) -> Generation:
        return (await self.generate_each([source], options, default_max_tokens, request_id, size))[0]

    async def generate_each(
        self,
        sources: Sequence[Chat | RawPrompt],
        options: RequestOptions,
        default_max_tokens: int | None,
        request_id: str,
        size: int,
    ) -> list[Generation]:
        """Starts one request, which is a conversation or any number of prompts.

        The cheapest checks come first, and no prompt starts unless all of them can. `size` selects the thread pool.
        """
        limits.check_options(len(sources), options)
        with self.coordinator.reserve():
            answer, source, requests = await self.background.run(
                size, self._prepare, sources, options, default_max_tokens
            )
            compiled = await self.grammars.compile(source, answer.param) if source else None
            if compiled:
                await self._add_grammar(requests, compiled.grammar)
            groups = self.coordinator.submit_all([replace(request, id=request_id) for request in requests])
        parser = partial(answer.parser, self.model.template.tool_format, compiled)
        pacer, warnings = self.background.pacer(), compiled.warnings if compiled else ()
        return [Generation(group, self.coordinator, self.model, parser, pacer, warnings) for group in groups]

    async def complete(self, source: Chat | RawPrompt, options: RequestOptions) -> Completion:
        generation = await self.generate(source, options)
        try:
            return Completion.collect([response async for response in generation])
        finally:
            generation.cancel()

    def status(self) -> StatusResponse:
        status = self.coordinator.status()
        status.model, status.max_model_len = self.model.name, self.model.max_model_len
        return status

    def _prepare(
        self, sources: Sequence[Chat | RawPrompt], options: RequestOptions, default_max_tokens: int | None
    ) -> tuple[AnswerSpec, bytes | None, list[Request]]:
        """Runs in a thread. Returns the answer's spec, the encoded grammar source if any, and a request per prompt."""
        template = self.model.template
        answer = answer_spec(
            sources[0], options, template.tool_format, may_reason(options, self.model.reasoning, template)
        )
        source = answer.grammar.encode(answer.param) if answer.grammar else None
        return answer, source, self.model.requests(sources, options, answer, default_max_tokens)

    async def _add_grammar(self, requests: Sequence[Request], grammar: Grammar) -> None:
        limits.check_settings(len(requests), requests[0].settings.ByteSize() + grammar.ByteSize())
        await self.coordinator.load_grammar(grammar)
        pacer = self.background.pacer()
        for request in requests:
            request.settings.grammar.CopyFrom(grammar)
            await pacer.step()


@dataclass
class EngineSlot:
    """Holds the engine once it has loaded.

    The front ends listen before then, so that a port in use is found at once and health probes get an answer.
    """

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
