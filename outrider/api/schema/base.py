"""The base of all request models: strict validation, with errors that name a single field."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from outrider.api.body_size import EmbeddedJson
from outrider.errors import InvalidRequestError, hint, nearest

Json = dict[str, Any]

_MAX_JSON_DEPTH = 100
_MAX_INDEX_DIGITS = 5


class Unsupported(NamedTuple):
    reason: str
    neutral: tuple[object, ...] = ()  # values that leave the feature off, and so are accepted


UnsupportedFields = dict[str, Unsupported]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """Fields that are accepted and ignored, because they cannot affect the output."""
    UNSUPPORTED: ClassVar[UnsupportedFields] = {}
    """Fields of the protocol that are refused, and why."""
    EQUIVALENTS: ClassVar[dict[str, str]] = {}
    """Fields of other servers and protocols, and what to use in their place."""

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
            if value is None or name in cls.IGNORED:
                continue
            if unsupported := cls.UNSUPPORTED.get(name):
                if value not in unsupported.neutral:
                    raise FieldError(name, f"is not supported: {unsupported.reason}")
            elif name in names:
                known[name] = value
            elif not cls._ignores_unknown(name, fields):
                raise FieldError(name[:100], f"is not a known field{hint(name, names, equivalents=cls.EQUIVALENTS)}")
        return known

    @classmethod
    def _ignores_unknown(cls, name: str, fields: Mapping[str, object]) -> bool:
        return False


class LenientSchema(Schema):
    """A part of a conversation, which clients send back with arbitrary extra fields of their own.

    An unknown field is ignored, unless it is a misspelling or an equivalent of a field that is absent.
    """

    @classmethod
    def _ignores_unknown(cls, name: str, fields: Mapping[str, object]) -> bool:
        intended = cls.EQUIVALENTS.get(name) or _intended_field(cls, name[:100])
        return intended is None or intended in fields or name.startswith("_")


@functools.lru_cache(maxsize=1024)
def _intended_field(schema: type[Schema], name: str) -> str | None:
    return nearest(name, _names(schema))


@functools.cache
def _names(schema: type[Schema]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


def loggable_path(param: str) -> str:
    """Returns the start of a field path that consists of our own names and indexes. The rest could be a user's text."""
    declared, schemas = set[str](), [Schema]
    while schemas:
        schema = schemas.pop()
        declared.update(_names(schema), schema.UNSUPPORTED, schema.EQUIVALENTS)
        schemas += schema.__subclasses__()

    def is_ours(name: str) -> bool:
        return name in declared or (name.isascii() and name.isdigit() and len(name) <= _MAX_INDEX_DIGITS)

    names = param.split(".")
    return ".".join(itertools.takewhile(is_ours, names)) if names[0] in declared else ""


class FieldError(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def decoded_json(value: object, info: ValidationInfo) -> object:
    """Decodes an object that was sent as JSON text, as objects are over gRPC."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return (info.context or EmbeddedJson()).parse(value)
        except RecursionError:
            raise ValueError("is too deep") from None
    return value


def _check_depth(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(_MAX_JSON_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for container in containers for child in container if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"is too deep: it nests more than {_MAX_JSON_DEPTH} levels of JSON")
    return value


JsonObject = Annotated[dict[str, Any], BeforeValidator(decoded_json), AfterValidator(_check_depth)]


def one_of(choose: Callable[[dict[str, Any]], type[Schema]]) -> PlainValidator:
    """Validates a union whose member `choose` picks from the object, so that only that member's error is reported."""

    def validate(value: object, info: ValidationInfo) -> Schema:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        if not isinstance(value.get("type"), str | None):
            raise FieldError("type", "must be a string")
        return choose(value).model_validate(value, context=info.context)

    return PlainValidator(validate)


def one_error(message: str) -> WrapValidator:
    """Replaces a union's errors, of which pydantic reports one for each member, with a single message."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate)
