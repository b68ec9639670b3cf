"""Writing a generation in OpenAI's shapes."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from outrider.api.engine import Generation
from outrider.api.http.bodies import Body, ChatBody
from outrider.api.served_model import ServedModel
from outrider.wire import inference_pb2 as wire
from outrider.wire.fields import all_fields

Json = dict[str, Any]


class Reply:
    def __init__(self, body: Body, model: ServedModel) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }

    async def whole(self, generation: Generation) -> Json:
        whole, texts = wire.GenerateResponse(), []
        async for response in generation:
            whole.MergeFrom(response)
            texts.append(response.text)
        whole.text = "".join(texts)
        choice = self._choice(whole, first=True)
        return self._head | {"choices": [choice], "usage": _usage(whole.summary)} | _measurements(whole.summary)

    async def chunks(self, generation: Generation) -> AsyncIterator[Json]:
        first = True
        async for response in generation:
            chunk = self._head | {"choices": [self._choice(response, first)]}
            first = False
            if not response.HasField("summary"):
                yield chunk
                continue
            yield chunk | _measurements(response.summary)
            if self._body.stream_options.include_usage:
                yield self._head | {"choices": [], "usage": _usage(response.summary)} | _measurements(response.summary)

    def _choice(self, response: wire.GenerateResponse, first: bool) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": None}
        if self._chat:
            message = {"role": "assistant"} if first else {}
            choice["delta" if self._body.stream else "message"] = message | {"content": response.text}
        else:
            choice["text"] = response.text
        if self._body.return_token_ids:
            choice["token_ids"] = list(response.token_ids)
        if response.HasField("summary"):
            summary = response.summary
            choice["finish_reason"] = "length" if summary.finish_reason == wire.FINISH_REASON_LENGTH else "stop"
            choice["stop_reason"] = summary.stop_token_id if summary.HasField("stop_token_id") else None
        return choice


def _usage(summary: wire.Summary) -> Json:
    usage = summary.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _measurements(summary: wire.Summary) -> Json:
    return {"speculation": all_fields(summary.speculation), "timings": all_fields(summary.timings)}
