"""Messages as plain Python values, and back."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from outrider.errors import InvalidRequestError

M = TypeVar("M", bound=Message)


def all_fields(message: Message) -> dict[str, Any]:
    """Every field by name. An optional one that is absent is None."""
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else _plain(getattr(message, field.name), field.is_repeated, all_fields)
        for field in message.DESCRIPTOR.fields
    }


def given_fields(message: Message) -> dict[str, Any]:
    return {field.name: _plain(value, field.is_repeated, given_fields) for field, value in message.ListFields()}


def _plain(value: Any, repeated: bool, nested: Callable[[Message], dict[str, Any]]) -> Any:
    if repeated:
        return dict(value) if isinstance(value, Mapping) else [_plain(item, False, nested) for item in value]
    return nested(value) if isinstance(value, Message) else value


def message_from(kind: type[M], fields: Mapping[str, Any]) -> M:
    """Takes fields as HTTP does: an object where a message has JSON text, and one value where it has a list."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**_adapted(kind.DESCRIPTOR, {name: value})))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{name}: {error}", name) from None
    return message


def _adapted(descriptor: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    adapted: dict[str, Any] = {}
    for name, value in dict(fields).items():
        if value is None:
            continue
        if (field := descriptor.fields_by_name.get(name)) is None:
            raise ValueError(f"{name} is not a known field")
        if field.message_type and field.message_type.GetOptions().map_entry:
            adapted[name] = {int(key): item for key, item in dict(value).items()}
        elif field.is_repeated:
            items = [value] if isinstance(value, str | int | Mapping) else value
            adapted[name] = [_adapted_value(field, item) for item in items]
        else:
            adapted[name] = _adapted_value(field, value)
    return adapted


def _adapted_value(field: Any, value: Any) -> Any:
    if field.message_type:
        return _adapted(field.message_type, value)
    return (
        json.dumps(value) if field.type == FieldDescriptor.TYPE_STRING and isinstance(value, Mapping | bool) else value
    )
