"""Reading a batch's input: OpenAI's batch files, and plain JSON lines."""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.api.listening import MAX_REQUEST_BYTES
from outrider.bench.columns import is_request_field
from outrider.errors import unknown_key

ROUTES = ("chat/completions", "completions", "responses", "messages")  # under /v1

_OPENAI_KEYS = ("custom_id", "method", "url", "body")
_LENGTH_FIELDS = frozenset({"max_tokens", "max_completion_tokens", "max_output_tokens"})
_MOST_DEPTH = 256
_TOO_DEEP = f"its JSON is nested more than {_MOST_DEPTH} deep"
_TOO_LARGE = f"it is larger than {MAX_REQUEST_BYTES >> 20} MiB"


@dataclass
class Row:
    """A request, or else the reason why its line is not one."""

    line: int
    custom_id: Any = None
    columns: dict[str, Any] = field(default_factory=dict)  # a plain row's keys that are not request fields
    route: str = ""
    body: bytes = b""
    replaced_model: str | None = None  # the model that the row names, if that is not served
    problem: str | None = None
    lora: str | None = None  # the adapter that answers it

    @property
    def digest(self) -> str:
        """A hash of everything that the row's result depends on. Its line number is not part of that."""
        labels = [self.custom_id, self.columns, self.route]
        if self.lora:
            labels.append(self.lora)
        return hashlib.blake2b(json.dumps(labels).encode() + self.body, digest_size=16).hexdigest()


@dataclass(frozen=True)
class RowReader:
    """Each iteration reads the file anew, a line at a time."""

    path: Path
    models: Sequence[str]  # the names that the server answers to
    defaults: Mapping[str, Any]  # request fields
    raw: bool  # a plain row's prompt is for a completion, and not a user's message
    lora: str | None = None  # the --lora of a local engine, which the model's name does not show

    def __iter__(self) -> Iterator[Row]:
        for number, text in enumerate(self._lines(), 1):
            if text is None:
                yield Row(number, problem=_TOO_LARGE)
            elif text := text.removeprefix("\N{BYTE ORDER MARK}").rstrip():  # on any line, if files were joined
                yield self._row(number, text)

    def _lines(self) -> Iterator[str | None]:
        """Yields None for a line that is too long, without ever holding all of it in memory."""
        with self.path.open(encoding="utf-8", errors="surrogateescape") as file:
            parts = iter(functools.partial(file.readline, MAX_REQUEST_BYTES), "")
            for part in parts:
                if part.endswith("\n") or len(part) < MAX_REQUEST_BYTES:
                    yield part
                else:
                    for rest in parts:  # skip to the end of the line
                        if rest.endswith("\n"):
                            break
                    yield None

    def _row(self, number: int, text: str) -> Row:
        row = Row(number, lora=self.lora)
        try:
            fields = _json_object(text)
            row.custom_id = fields.pop("custom_id", None)
            is_openai = fields.keys() & {"body", "prompt", "messages"} == {"body"}
            row.route, body = _openai_request(fields) if is_openai else self._plain_request(fields, row)
            row.body = self._encode(body, row)
        except ValueError as error:
            row.problem = str(error)
        return row

    def _plain_request(self, fields: dict[str, Any], row: Row) -> tuple[str, dict[str, Any]]:
        """Returns the route and the body. A null counts as absent, since tables export empty cells that way."""
        request = fields.pop("request", None) or {}
        row.columns = {name: value for name, value in fields.items() if not is_request_field(name)}
        if row.custom_id is None:
            row.custom_id = row.columns.pop("id", None)
        if not isinstance(request, dict):
            raise ValueError('"request" must be an object')
        body = {name: value for name, value in fields.items() if is_request_field(name) and value is not None}
        body |= request
        if ("prompt" in body) == ("messages" in body):
            raise ValueError('it must have exactly one of "prompt", "messages" and "body"')
        if "prompt" in body and self.raw:
            return "completions", body
        if "prompt" in body:
            if not isinstance(body["prompt"], str):
                raise ValueError('"prompt" must be a string, except with --raw')
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        return "chat/completions", body

    def _encode(self, given: dict[str, Any], row: Row) -> bytes:
        given = {name: value for name, value in given.items() if value is not None}
        body = self._defaults_for(given, row.route) | given
        for name in ("stream", "stream_options"):
            body.pop(name, None)
        if (model := body.get("model")) not in self.models:
            body["model"] = self.models[0]
            row.replaced_model = None if model is None else str(model)
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        encoded = text.encode(errors="backslashreplace")  # half of a surrogate pair is escaped again, as it was
        if len(encoded) > MAX_REQUEST_BYTES:
            raise ValueError(_TOO_LARGE)
        return encoded

    def _defaults_for(self, given: dict[str, Any], route: str) -> dict[str, Any]:
        """A row that limits its own length, under any of the names for that, gets no default limit."""
        if given.keys() & _LENGTH_FIELDS:
            return {name: value for name, value in self.defaults.items() if name not in _LENGTH_FIELDS}
        defaults = dict(self.defaults)
        if route == "responses" and "max_tokens" in defaults:
            defaults.setdefault("max_output_tokens", defaults.pop("max_tokens"))
        return defaults


def _json_object(text: str) -> dict[str, Any]:
    try:
        text.encode()
        fields = json.loads(text)
    except UnicodeError:
        raise ValueError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(fields, dict):
        raise ValueError("it must be one JSON object")
    level: list[Any] = [fields]
    for _ in range(_MOST_DEPTH):  # JSON that is just shallow enough to parse may be too deep to serialise
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return fields
    raise ValueError(_TOO_DEEP)


def _openai_request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    for name in fields:
        if name not in _OPENAI_KEYS:
            raise ValueError(unknown_key(name, _OPENAI_KEYS))
    if fields.get("method", "POST") != "POST":
        raise ValueError('"method" must be POST')
    route = str(fields.get("url")).removeprefix("/v1").removeprefix("/")
    if route not in ROUTES:
        raise ValueError(f'"url" must be one of {", ".join(f"/v1/{each}" for each in ROUTES)}')
    if not isinstance(fields["body"], dict):
        raise ValueError('"body" must be an object')
    return route, fields["body"]
