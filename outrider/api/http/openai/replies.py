"""Writes generations as OpenAI's chat completions and completions."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from outrider.api.generation import Generation, Logprob, Update
from outrider.api.http.event_stream import Event, EventTemplate
from outrider.api.http.json_writer import LazyList
from outrider.api.http.openai.bodies import Body, ChatBody, CompletionBody
from outrider.api.http.openai.protocol import OpenAIProtocol
from outrider.api.schema.base import Json
from outrider.api.served_model import ServedModel
from outrider.errors import UnavailableError
from outrider.results import Chunk, ToolCall, Totals
from outrider.wire.inference_pb2 import ToolCallDelta

_BATCH = 256  # small items that are serialised in one step
_LOGPROBS_BATCH = 4  # each may have a hundred alternatives


class ChoiceOutput:
    """Consecutive updates of one choice, joined. Prompt p's choice c has the index p * n + c."""

    def __init__(self, generation: Generation, updates: Sequence[Update], first_index: int) -> None:
        chunk = Chunk.of(*(update.response() for update in updates))
        self.chunk = replace(chunk, index=first_index + chunk.index)
        self.scores_prompt = updates[0].prompt_logprobs is not None
        self.prompt = generation.prompt
        self._generation, self._updates = generation, updates

    def logprobs(self, alternatives: bool = True) -> Iterator[Logprob]:
        for update in self._updates:
            yield from self._generation.logprobs(update.logprobs, alternatives)

    def prompt_logprobs(self, alternatives: bool = True) -> Iterator[Logprob]:
        return self._generation.prompt_logprobs(self._updates[0].prompt_logprobs, alternatives)

    def origins(self) -> Iterator[Json]:
        for update in self._updates:
            for origin, part in update.origins:
                yield {"origin": origin, "text": part.content, "reasoning": part.reasoning}


class Reply:
    def __init__(self, body: Body, model: ServedModel, id_prefix: str, kind: str) -> None:
        self._body, self._warnings = body, body.warnings
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }
        self._lists_tokens = body.top_n is not None or body.return_token_ids or body.return_token_origins
        self._started: set[int] = set()
        self._templates: dict[int, dict[str | int, EventTemplate]] = {}  # by running choice, then by kind of text
        self._ended: Chunk | None = None  # the combined statistics of all the choices that have ended

    async def body(self, generations: Sequence[Generation]) -> Json:
        outputs = []
        for prompt, generation in enumerate(generations):
            await generation.finished()
            by_choice = defaultdict(list)
            async for update in generation.updates():
                by_choice[update.choice].append(update)
            if not by_choice or not all(each[-1].summary for each in by_choice.values()):
                raise UnavailableError("the request was cancelled")
            for index in sorted(by_choice):
                outputs.append(ChoiceOutput(generation, by_choice[index], prompt * self._body.n))
                self._add_to_totals(outputs[-1].chunk)
                await generation.pacer.step()
        choices = {"choices": LazyList(map(self._choice, outputs))}
        return (
            self._common_fields | choices | self._totals(with_usage=True) | warnings_field(self._warnings, generations)
        )

    async def events(self, generations: Sequence[Generation]) -> AsyncIterator[Event]:
        """The prompts run concurrently, but are streamed one after another.

        The first and last chunks carry warnings.
        """
        warnings, is_first = warnings_field(self._warnings, generations), True
        for prompt, generation in enumerate(generations):
            first_index = prompt * self._body.n
            async for update in generation.updates():
                if filled := self._from_template(generation, update, first_index):
                    yield filled
                    continue
                output, totals = ChoiceOutput(generation, [update], first_index), {}
                if output.chunk.finish_reason:
                    self._templates.pop(output.chunk.index, None)
                    self._add_to_totals(output.chunk)
                    totals = self._totals(with_usage=False)
                elif not self._lists_tokens:
                    self._templates.setdefault(output.chunk.index, {})
                event = self._event(output) | totals
                yield (event | warnings) if is_first or totals else event
                is_first = False
        if self._ended and self._body.stream_options.include_usage:
            yield self._common_fields | {"choices": []} | self._totals(with_usage=True) | warnings

    def _event(self, output: ChoiceOutput) -> Json:
        return self._common_fields | {"choices": [self._choice(output)]}

    def _from_template(self, generation: Generation, update: Update, first_index: int) -> str | None:
        """Returns the event of an update that only continues a choice's text, its reasoning or one call's arguments."""
        templates = self._templates.get(first_index + update.choice)
        if templates is None or update.summary:
            return None
        kind: str | int  # a field of `Update`, or the index of a call
        if not update.calls and not update.reasoning:
            kind, text = "text", update.text
        elif not update.calls and not update.text:
            kind, text = "reasoning", update.reasoning
        elif len(update.calls) == 1 and not (update.text or update.reasoning or update.calls[0].id):
            kind, text = update.calls[0].index, update.calls[0].arguments
        else:
            return None
        if kind not in templates:
            output = ChoiceOutput(generation, [_placeholder_update(update.choice, kind)], first_index)
            templates[kind] = EventTemplate(OpenAIProtocol(), self._event(output))
        return templates[kind].fill(text)

    def _content(self, output: ChoiceOutput, first: bool) -> Json:
        raise NotImplementedError

    def _choice(self, output: ChoiceOutput) -> Json:
        chunk = output.chunk
        choice: Json = {"index": chunk.index, "finish_reason": chunk.finish_reason}
        choice |= self._content(output, first=chunk.index not in self._started)
        self._started.add(chunk.index)
        if self._body.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        if self._body.return_token_origins:
            choice["token_origins"] = LazyList(output.origins(), _BATCH)
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
        if chunk.cumulative_logprob is not None:
            choice["cumulative_logprob"] = chunk.cumulative_logprob
        if self._body.prompt_logprobs is not None and output.scores_prompt:
            choice["prompt_logprobs"] = _logprobs(output.prompt_logprobs())
        return choice

    def _add_to_totals(self, last: Chunk) -> None:
        self._ended = Chunk(**vars(Totals.of([self._ended, last] if self._ended else [last], self._body.n)))

    def _totals(self, with_usage: bool) -> Json:
        assert self._ended
        totals = Totals.of([self._ended], self._body.n)
        usage = {
            "prompt_tokens": totals.usage.prompt_tokens,
            "completion_tokens": totals.usage.completion_tokens,
            "total_tokens": totals.usage.prompt_tokens + totals.usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": totals.usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": totals.usage.reasoning_tokens,
                "accepted_prediction_tokens": totals.usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": totals.usage.rejected_prediction_tokens,
            },
        }
        return ({"usage": usage} if with_usage else {}) | statistics_fields(totals)


class ChatReply(Reply):
    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        super().__init__(body, model, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")

    def _content(self, output: ChoiceOutput, first: bool) -> Json:
        chunk, stream = output.chunk, self._body.stream
        message: Json = {"role": "assistant"} if first else {}
        if chunk.text or not (chunk.tool_calls or (stream and chunk.reasoning)):
            message["content"] = chunk.text
        elif not stream:
            message["content"] = None
        if chunk.reasoning or not stream:
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning or None  # clients read either
        if chunk.tool_calls:
            message["tool_calls"] = [
                _tool_call(call) | ({"index": call.index} if stream else {}) for call in chunk.tool_calls
            ]
        logprobs = None if self._body.top_n is None else {"content": _logprobs(output.logprobs())}
        return {"delta" if stream else "message": message, "logprobs": logprobs}


class CompletionReply(Reply):
    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        super().__init__(body, model, "cmpl", "text_completion")
        self._model = model
        self._echoes: list[str] = []
        if body.echo:
            self._echoes = [p if isinstance(p, str) else model.detokenize(p, "prompt") for p in body.prompt]
        self._offsets: Counter[int] = Counter()

    def _content(self, output: ChoiceOutput, first: bool) -> Json:
        chunk = output.chunk
        echo = self._echoes[chunk.index // self._body.n] if self._echoes and first else ""
        if echo and self._body.truncate_prompt_tokens:  # echo the truncated prompt, to match the log probabilities
            echo = self._model.vocabulary.spell(output.prompt).decode(errors="replace")
        if self._body.top_n is None:
            return {"text": echo + chunk.text, "logprobs": None}

        def entries(alternatives: bool = False) -> Iterator[Logprob]:
            if self._echoes:
                yield from output.prompt_logprobs(alternatives)
            yield from output.logprobs(alternatives)

        logprobs = {
            "tokens": LazyList((entry.text for entry in entries()), _BATCH),
            "token_logprobs": LazyList((entry.logprob for entry in entries()), _BATCH),
            "top_logprobs": LazyList(map(_by_text, entries(alternatives=True)), _LOGPROBS_BATCH),
            "text_offset": LazyList(self._text_offsets(chunk.index, entries()), _BATCH),
        }
        return {"text": echo + chunk.text, "logprobs": logprobs}

    def _text_offsets(self, index: int, entries: Iterable[Logprob]) -> Iterator[int]:
        for entry in entries:
            yield self._offsets[index]
            # Count the characters that start in this token, which is every byte but UTF-8's continuation bytes.
            self._offsets[index] += sum(1 for byte in entry.token if byte & 0xC0 != 0x80)


def statistics_fields(totals: Totals) -> Json:
    return {"speculation": asdict(totals.speculation), "timings": asdict(totals.timings)}


def timeout_field(last: Chunk) -> Json:
    """Flags a time-out in the protocols that have no stop reason for it, and report it as the token limit."""
    return {"timed_out": True} if last.finish_reason == "length" and last.stop_reason == "timeout" else {}


def warnings_field(request_warnings: Sequence[str], generations: Sequence[Generation]) -> Json:
    """All the prompts of a request share one grammar, so the first generation has all its warnings."""
    warnings = [*request_warnings, *generations[0].warnings]
    return {"warnings": warnings} if warnings else {}


def _placeholder_update(choice: int, kind: str | int) -> Update:
    if isinstance(kind, int):
        return Update(choice, calls=[ToolCallDelta(index=kind, arguments=EventTemplate.TEXT)])
    return Update(choice, EventTemplate.TEXT) if kind == "text" else Update(choice, reasoning=EventTemplate.TEXT)


def _by_text(entry: Logprob) -> Json | None:
    """Maps the best tokens and the chosen one to their log probabilities. Of equal texts, the likeliest is kept."""
    if entry.logprob is None:
        return None
    found: Json = {}
    for other in (*entry.top, entry):
        found.setdefault(other.text, other.logprob)
    return found


def _logprobs(entries: Iterable[Logprob]) -> LazyList:
    def plain(token: Logprob) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.token)}

    return LazyList((plain(entry) | {"top_logprobs": [*map(plain, entry.top)]} for entry in entries), _LOGPROBS_BATCH)


def _tool_call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
