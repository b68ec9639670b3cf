"""What differs between the HTTP protocols apart from their bodies: API keys, errors and the framing of events."""

from abc import ABC, abstractmethod
from typing import ClassVar

from starlette.datastructures import Headers

from outrider.api.guard import Guard
from outrider.api.schema.base import Json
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
        """Returns the last event of a failed stream, or None if the writer has already sent one."""

    @abstractmethod
    def event_head(self, event: Json) -> str:
        """Returns the text that precedes an event's JSON."""

    @abstractmethod
    def model_card(self, model: ServedModel, created: int) -> Json: ...

    @abstractmethod
    def model_list(self, card: Json) -> Json: ...


def named_head(event: Json) -> str:
    return f"event: {event['type']}\ndata: "
