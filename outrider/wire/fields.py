"""Messages as plain Python values."""

from typing import Any

from google.protobuf.message import Message


def all_fields(message: Message) -> dict[str, Any]:
    """Every field by name. An optional one that is absent is None."""
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else _plain(getattr(message, field.name), field.is_repeated)
        for field in message.DESCRIPTOR.fields
    }


def _plain(value: Any, repeated: bool = False) -> Any:
    if repeated:
        return [_plain(item) for item in value]
    return all_fields(value) if isinstance(value, Message) else value
