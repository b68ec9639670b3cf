"""The fields of a request. HTTP and gRPC are checked by the same models, so they refuse the same things."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from outrider.errors import InvalidRequestError

TokenId = Annotated[int, Field(ge=0)]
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
            return cls.model_validate(body)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            path, message = list(error["loc"]), error["msg"].removeprefix("Value error, ")
            if isinstance(cause := error.get("ctx", {}).get("error"), _FieldError):
                path.append(cause.field)
            param = ".".join(map(str, path)).encode(errors="replace").decode()
            raise InvalidRequestError(f"{param or 'the request'}: {message}", param or None) from None

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be an object")
        known = {}
        for name, value in fields.items():
            if value is None or name in cls.INERT or value in cls.UNSUPPORTED.get(name, ()):
                continue
            if name in cls.UNSUPPORTED:
                raise _FieldError(name, "is not supported, except at its default")
            if name not in cls.model_fields:
                [nearest] = difflib.get_close_matches(name[:100], cls.model_fields, n=1, cutoff=0)
                raise _FieldError(name[:100], f"is not a known field; the nearest is {nearest}")
            known[name] = value
        return known


class _FieldError(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Message(Schema):
    INERT = frozenset({"annotations", "refusal"})
    UNSUPPORTED: ClassVar[Defaults] = {"tool_calls": ([],)}

    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None


class Speculation(Schema):
    max_draft_len: int | None = Field(default=None, ge=0)
    draft_len: int | None = Field(default=None, ge=0)


class Options(Schema):
    """How to generate. Sampling fields that are left out come from the model's generation_config.json."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    ignore_eos: bool = False
    stop_token_ids: list[TokenId] = Field(default=[], max_length=1024)
    speculation: Speculation = Speculation()


class Chat(Schema):
    messages: list[Message] = Field(min_length=1)


class Text(Schema):
    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _text_or_ids(cls, prompt: object) -> object:
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
            return prompt
        raise ValueError("must be a string or a list of token ids")
