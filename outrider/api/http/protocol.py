"""What differs between the HTTP protocols, besides their bodies: keys, errors and the framing of events."""

from abc import ABC, abstractmethod
from typing import ClassVar

from starlette.datastructures import Headers

from outrider.api.guard import Guard
from outrider.api.http.errors import error_body
from outrider.api.http.openai.replies import Json
from outrider.api.served_model import ServedModel
from outrider.errors import RequestError


class HttpProtocol(ABC):
    id_headers: ClassVar[tuple[str, ...]] = ("X-Request-Id",)
    ping: ClassVar[Json | None] = None
    """The event that is sent while a stream is silent."""
    end_of_stream: ClassVar[str] = ""

    @abstractmethod
    def authenticate(self, guard: Guard, headers: Headers) -> None: ...

    @abstractmethod
    def error_body(self, error: RequestError, status: int, request_id: str) -> Json: ...

    @abstractmethod
    def error_event(self, error: RequestError) -> Json | None:
        """The last event of a stream that has failed, unless its writer has sent one."""

    @abstractmethod
    def event_head(self, event: Json) -> str:
        """What comes before an event's JSON."""

    @abstractmethod
    def model_card(self, model: ServedModel, created: int) -> Json: ...

    @abstractmethod
    def model_list(self, card: Json) -> Json: ...


class OpenAIProtocol(HttpProtocol):
    """Of chat and completions, and of the routes that are Outrider's own."""

    end_of_stream = "data: [DONE]\n\n"

    def authenticate(self, guard: Guard, headers: Headers) -> None:
        guard.check(headers.get("authorization"))

    def error_body(self, error: RequestError, status: int, request_id: str) -> Json:
        return error_body(error)

    def error_event(self, error: RequestError) -> Json | None:
        return error_body(error)

    def event_head(self, event: Json) -> str:
        return "data: "

    def model_card(self, model: ServedModel, created: int) -> Json:
        card = {"id": model.name, "object": "model", "created": created, "owned_by": "outrider"}
        return card | {"max_model_len": model.max_model_len}

    def model_list(self, card: Json) -> Json:
        return {"object": "list", "data": [card]}


def named_head(event: Json) -> str:
    return f"event: {event['type']}\ndata: "
