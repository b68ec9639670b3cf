"""The bodies of chat, completion and tokenizer requests."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from outrider.api.schema.base import Defaults, Schema
from outrider.api.schema.options import Options
from outrider.api.schema.prompts import Chat, Text, is_prompt

MAX_PROMPTS = 512
BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)


class StreamOptions(Schema):
    INERT = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class Body(Options):
    INERT = BOOKKEEPING

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class ChatBody(Chat, Body):
    INERT = BOOKKEEPING
    UNSUPPORTED: ClassVar[Defaults] = {"modalities": (["text"],), "verbosity": ("medium",)}

    max_completion_tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _newer_name_wins(cls, fields: Any) -> Any:
        newer = fields.get("max_completion_tokens") if isinstance(fields, dict) else None
        return fields | {"max_tokens": newer} if type(newer) is int and newer > 0 else fields


def _prompts(prompt: object) -> object:
    prompts = [prompt] if is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


class CompletionBody(Body):
    UNSUPPORTED: ClassVar[Defaults] = {"best_of": (1,), "suffix": ("",)}

    prompt: Annotated[list[Any], BeforeValidator(_prompts)] = Field(max_length=MAX_PROMPTS)
    add_special_tokens: bool = True
    echo: bool = False

    @property
    def sources(self) -> list[Text]:
        return [Text(prompt=prompt, add_special_tokens=self.add_special_tokens) for prompt in self.prompt]

    @property
    def prompt_top_n(self) -> int | None:
        return self.top_n if self.echo and self.top_n is not None else self.prompt_logprobs

    @property
    def needs_output(self) -> bool:
        return super().needs_output and not self.echo


class SpeculationSwitch(Schema):
    enabled: bool


class Named(Schema):
    model: str | None = None


class TokenizeText(Text, Named):
    return_token_strs: bool = False


class TokenizeChat(Chat, Named):
    UNSUPPORTED: ClassVar[Defaults] = {"add_special_tokens": (False,)}

    return_token_strs: bool = False


class DetokenizeBody(Named):
    tokens: list[int] = Field(fail_fast=True)
