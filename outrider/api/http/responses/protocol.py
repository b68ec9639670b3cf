"""The event framing of the Responses API. Authentication and errors are the same as in chat."""

from outrider.api.http.openai.protocol import OpenAIProtocol
from outrider.api.http.protocol import named_head
from outrider.api.schema.base import Json
from outrider.errors import RequestError


class ResponsesProtocol(OpenAIProtocol):
    end_of_stream = ""

    def error_event(self, error: RequestError) -> None:
        """The writer has sent `response.failed`, which holds the output so far."""

    def event_head(self, event: Json) -> str:
        return named_head(event)
