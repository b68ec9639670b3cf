"""Measures a request body before it is parsed, because 16 MiB of empty lists would parse into nearly a gigabyte."""

import json
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from outrider.errors import InvalidRequestError

TOO_LARGE = "request_too_large"  # an error code
MAX_ITEMS = 1 << 18
_MAX_VALUES, _VALUES_PER_TOKEN = 1 << 20, 2
_MAX_TEXT_BYTES, _TEXT_BYTES_PER_TOKEN = 8 << 20, 64

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))  # every byte of a varint but its last
_STEP_BYTES = 256 << 10  # bytes per step, between which other threads can run


def max_text_bytes(max_model_len: int) -> int:
    return max(_MAX_TEXT_BYTES, _TEXT_BYTES_PER_TOKEN * max_model_len)


@dataclass
class BodySize:
    max_model_len: int
    text_bytes: int = 0
    values: int = 0  # of any kind, keys included
    items: int = 0  # the values that take more memory: strings, objects, arrays and protobuf fields

    @property
    def parsed_bytes(self) -> int:
        """Estimates the body's memory as Python objects, which is also a measure of the work of preparing it."""
        return self.text_bytes + 32 * self.values + 64 * self.items

    def check(self) -> None:
        context = self.max_model_len
        for count, limit, unit in (
            (self.text_bytes, max_text_bytes(context), "bytes of text"),
            (self.values, max(_MAX_VALUES, _VALUES_PER_TOKEN * context), "token ids and other values"),
        ):
            if count > limit:
                advice = f"send fewer prompts at once, each within the maximum context length of {context} tokens"
                message = f"the request has more than {limit:,} {unit}; {advice}"
                raise InvalidRequestError(message, code="context_length_exceeded")
        if self.items > MAX_ITEMS:
            message = f"the request has more than {MAX_ITEMS:,} strings, objects and arrays"
            raise InvalidRequestError(message, code=TOO_LARGE)


class JsonMeter:
    """Adds JSON text to a `BodySize` as its parts arrive. It does not check that the text is valid."""

    def __init__(self, size: BodySize) -> None:
        self._size = size
        self._in_string = False
        self._open_escape = b""  # a backslash that ended the last part

    def add(self, part: bytes) -> None:
        part = (self._open_escape + part).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._open_escape = b"\\" if part.endswith(b"\\") else b""
        part = part.removesuffix(b"\\")
        runs = part.split(b'"')
        # The runs between quotes alternate between being inside and outside a string.
        first_outside = 1 if self._in_string else 0
        structure = b"".join(runs[first_outside::2])
        opened_strings = (len(runs) - first_outside) // 2
        if len(runs) % 2 == 0:
            self._in_string = not self._in_string
        self._size.text_bytes += len(part) - len(structure) - (len(runs) - 1)
        self._size.values += structure.count(b",") + structure.count(b":")
        self._size.items += structure.count(b"[") + structure.count(b"{") + opened_strings


def parse_json(text: str | bytearray) -> Any:
    """Parses JSON with callbacks for numbers, because the C parser releases the GIL only when it calls into Python."""
    return json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))


class EmbeddedJson:
    """Parses JSON that is embedded in a body's strings. All such strings together have the limits of one body."""

    def __init__(self) -> None:
        self._size = BodySize(max_model_len=0)

    def parse(self, text: str) -> Any:
        meter = JsonMeter(self._size)
        for start in range(0, len(text), _STEP_BYTES):
            meter.add(text[start : start + _STEP_BYTES].encode(errors="replace"))
            if self._size.values > _MAX_VALUES or self._size.items > MAX_ITEMS:
                limits = f"{_MAX_VALUES:,} values, or {MAX_ITEMS:,} strings, objects and arrays"
                raise InvalidRequestError(f"the JSON in the request's strings has more than {limits}", code=TOO_LARGE)
        return parse_json(text)


def measure_message(data: memoryview, descriptor: Any, size: BodySize) -> None:
    """Adds a serialised protobuf message to `size`. It stops early once the message has too many fields."""
    offset, fields = 0, descriptor.fields_by_number
    while offset < len(data) and size.items <= MAX_ITEMS:
        tag, offset = _varint(data, offset)
        if (wire_type := tag & 7) == _VARINT:
            offset = _varint(data, offset)[1]
        elif wire_type in (_FIXED32, _FIXED64):
            offset += 4 if wire_type == _FIXED32 else 8
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _varint(data, offset)
            offset = start + length
            if length:
                _measure_payload(data[start:offset], fields.get(tag >> 3), size)
        size.items += 1


def _measure_payload(payload: memoryview, field: Any, size: BodySize) -> None:
    if field is None or field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
        size.text_bytes += len(payload)
    elif field.message_type:
        measure_message(payload, field.message_type, size)
    elif field.type == FieldDescriptor.TYPE_DOUBLE:
        size.values += len(payload) // 8
    else:
        for start in range(0, len(payload), _STEP_BYTES):
            size.values += len(payload[start : start + _STEP_BYTES].tobytes().translate(None, _CONTINUATION_BYTES))


def _varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Returns the varint at `offset`, and the offset after it."""
    if offset < len(data) and data[offset] < 0x80:
        return data[offset], offset + 1
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise InvalidRequestError("the request is not a valid protobuf message")
