"""What all request models share: strictness, and errors that name one field."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from outrider.api.body_size import EmbeddedJson
from outrider.errors import InvalidRequestError, hint

_MAX_JSON_DEPTH = 100

Defaults = Mapping[str, tuple[object, ...]]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    INERT: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot affect the output."""
    UNSUPPORTED: ClassVar[Defaults] = {}
    """Fields that are accepted only with one of these values, which ask for nothing."""

    @classmethod
    def parse(cls, body: object) -> Self:
        try:
            return cls.model_validate(body, context=EmbeddedJson())
        except ValidationError as invalid:
            error = invalid.errors()[0]
            path, message = list(error["loc"]), error["msg"].removeprefix("Value error, ")
            if isinstance(cause := error.get("ctx", {}).get("error"), FieldError):
                path.append(cause.field)
            param = ".".join(map(str, path)).encode(errors="replace").decode()
            raise InvalidRequestError(f"{param or 'the request'}: {message}", param or None) from None

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: Any) -> Any:
        if isinstance(fields, cls):
            return fields
        if not isinstance(fields, dict):
            raise ValueError("must be an object")
        names, known = _names(cls), {}
        for name, value in fields.items():
            if value is None or name in cls.INERT or value in cls.UNSUPPORTED.get(name, ()):
                continue
            if name in cls.UNSUPPORTED:
                raise FieldError(name, "is not supported, except at its default")
            if name not in names:
                raise FieldError(name[:100], f"is not a known field{hint(name, names)}")
            known[name] = value
        return known


@functools.cache
def _names(schema: type[Schema]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


class FieldError(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def decoded_json(value: object, info: ValidationInfo) -> object:
    """An object may come as JSON text, as it does over gRPC."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return (info.context or EmbeddedJson()).parse(value)
        except RecursionError:
            raise ValueError("is too deep") from None
    return value


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(_MAX_JSON_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for container in containers for child in container if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"is too deep: it nests more than {_MAX_JSON_DEPTH} levels of JSON")
    return value


JsonObject = Annotated[dict[str, Any], BeforeValidator(decoded_json), AfterValidator(_shallow)]


def one_error(message: str) -> WrapValidator:
    """For a union, of which pydantic would report each member."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate)
