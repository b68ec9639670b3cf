"""Writing generations as OpenAI's chat completions and completions."""

import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from outrider.api.generation import Generation
from outrider.api.http.bodies import Body, ChatBody, CompletionBody
from outrider.api.served_model import ServedModel
from outrider.errors import UnavailableError
from outrider.results import Chunk, Completion, TokenLogprob, ToolCall, Totals

Json = dict[str, Any]


async def whole(generation: Generation) -> Completion:
    responses = [response async for response in generation]
    if not responses or not responses[-1].HasField("summary"):
        raise UnavailableError("the request was cancelled")
    return Completion.collect(responses)


class Reply:
    """Prompt p's choice c has the index p * n + c."""

    def __init__(self, body: Body, model: ServedModel, id_prefix: str, kind: str) -> None:
        self._body = body
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }
        self._started: set[int] = set()

    async def body(self, generations: Sequence[Generation]) -> Json:
        choices = [self._numbered(c, p) for p, g in enumerate(generations) for c in (await whole(g)).choices]
        return self._head | {"choices": [*map(self._choice, choices)]} | self._totals(choices, with_usage=True)

    async def events(self, generations: Sequence[Generation]) -> AsyncIterator[Json]:
        """All the prompts run at once, and are sent one after another."""
        ended: list[Chunk] = []
        for prompt, generation in enumerate(generations):
            async for response in generation:
                chunk = self._numbered(Chunk.of(response), prompt)
                ended += [chunk] if chunk.finish_reason else []
                totals = self._totals(ended, with_usage=False) if chunk.finish_reason else {}
                yield self._head | {"choices": [self._choice(chunk)]} | totals
        if ended and self._body.stream_options.include_usage:
            yield self._head | {"choices": []} | self._totals(ended, with_usage=True)

    def _content(self, chunk: Chunk, first: bool) -> Json:
        raise NotImplementedError

    def _numbered(self, chunk: Chunk, prompt: int) -> Chunk:
        return replace(chunk, index=prompt * self._body.n + chunk.index)

    def _choice(self, chunk: Chunk) -> Json:
        choice = {"index": chunk.index, "finish_reason": chunk.finish_reason}
        choice |= self._content(chunk, first=chunk.index not in self._started)
        self._started.add(chunk.index)
        extras: dict[str, tuple[object, object]] = {
            "token_ids": (self._body.return_token_ids, chunk.token_ids),
            "token_origins": (self._body.return_token_origins, [*map(asdict, chunk.token_origins)]),
            "stop_reason": (chunk.finish_reason, chunk.stop_reason),
            "cumulative_logprob": (chunk.cumulative_logprob is not None, chunk.cumulative_logprob),
        }
        if self._body.prompt_logprobs is not None and chunk.prompt_logprobs:
            extras["prompt_logprobs"] = (True, [*map(_logprob, chunk.prompt_logprobs)])
        return choice | {name: value for name, (wanted, value) in extras.items() if wanted}

    def _totals(self, ended: Sequence[Chunk], with_usage: bool) -> Json:
        totals = Totals.of(ended, self._body.n)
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
        return ({"usage": usage} if with_usage else {}) | measurements(totals)


class ChatReply(Reply):
    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        super().__init__(body, model, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")

    def _content(self, chunk: Chunk, first: bool) -> Json:
        stream = self._body.stream
        message: Json = {"role": "assistant"} if first else {}
        if chunk.text or not (chunk.tool_calls or (stream and chunk.reasoning)):
            message["content"] = chunk.text
        elif not stream:
            message["content"] = None
        if chunk.reasoning or not stream:
            message["reasoning"] = chunk.reasoning or None
        if chunk.tool_calls:
            message["tool_calls"] = [
                _tool_call(call) | ({"index": call.index} if stream else {}) for call in chunk.tool_calls
            ]
        logprobs = None if self._body.top_n is None else {"content": [*map(_logprob, chunk.logprobs)]}
        return {"delta" if stream else "message": message, "logprobs": logprobs}


class CompletionReply(Reply):
    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        super().__init__(body, model, "cmpl", "text_completion")
        self._echoes = [p if isinstance(p, str) else model.detokenize(p, "prompt") for p in body.prompt * body.echo]
        self._offsets: Counter[int] = Counter()

    def _content(self, chunk: Chunk, first: bool) -> Json:
        echo = self._echoes[chunk.index // self._body.n] if self._echoes and first else ""
        if self._body.top_n is None:
            return {"text": echo + chunk.text, "logprobs": None}
        entries = [*(chunk.prompt_logprobs if self._echoes else []), *chunk.logprobs]
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[chunk.index])
            self._offsets[chunk.index] += sum(byte & 0xC0 != 0x80 for byte in entry.token)  # characters that it starts
        logprobs = {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry) for entry in entries],
            "text_offset": offsets,
        }
        return {"text": echo + chunk.text, "logprobs": logprobs}


def measurements(totals: Totals) -> Json:
    return {"speculation": asdict(totals.speculation), "timings": asdict(totals.timings)}


def _by_text(entry: TokenLogprob) -> Json:
    """The best tokens and the chosen one. Of tokens with the same text, the likeliest stands."""
    found: Json = {}
    for other in (*entry.top, entry):
        found.setdefault(other.text, other.logprob)
    return found


def _logprob(entry: TokenLogprob) -> Json:
    def plain(token: TokenLogprob) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.token)}

    return plain(entry) | {"top_logprobs": [*map(plain, entry.top)]}


def _tool_call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
