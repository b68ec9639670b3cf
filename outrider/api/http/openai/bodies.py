"""The bodies of chat, completion and tokenizer requests."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from outrider.api.schema.base import Schema, Unsupported, UnsupportedFields
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import NO_TOOLS, ONLY_TEXT, Chat, RawPrompt, is_prompt

MAX_PROMPTS = 512
IGNORED_OPENAI_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}  # every prefix is cached
)
NO_MODERATION = Unsupported("the server has no moderation model")
CHAT_ONLY_FIELDS: UnsupportedFields = {
    name: Unsupported("this protocol has no place for it in its reply; use /v1/chat/completions", neutral)
    for name, neutral in {"n": (1,), "logprobs": (False,), "top_logprobs": (0,), "prompt_logprobs": ()}.items()
}

Verbosity = Literal["low", "medium", "high"]


def verbosity_warnings(verbosity: Verbosity, param: str) -> list[str]:
    return [] if verbosity == "medium" else [f"{param}: has no effect; ask for a length in the prompt"]


def omitted_tool_warnings(tool_types: Iterable[str]) -> list[str]:
    """Returns a warning for each type of tool that is built into another provider's servers or models."""
    reason = f"{NO_TOOLS}, and the model knows only those that the request describes"
    return [f"tools: {kind!r:.100} was left out: {reason}" for kind in dict.fromkeys(tool_types)]


class StreamOptions(Schema):
    IGNORED = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class Body(RequestOptions):
    IGNORED = IGNORED_OPENAI_FIELDS

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @property
    def warnings(self) -> list[str]:
        """One sentence for each field of the request that is not honoured."""
        return []


class ChatBody(Chat, Body):
    IGNORED = IGNORED_OPENAI_FIELDS
    UNSUPPORTED: ClassVar[UnsupportedFields] = Chat.UNSUPPORTED | {
        "modalities": Unsupported(ONLY_TEXT, (["text"],)),
        "audio": Unsupported(ONLY_TEXT),
        "moderation": NO_MODERATION,
        "web_search_options": Unsupported(NO_TOOLS),
    }
    EQUIVALENTS = Body.EQUIVALENTS | Chat.EQUIVALENTS

    max_completion_tokens: int | None = Field(default=None, ge=1)
    verbosity: Verbosity = "medium"

    @property
    def warnings(self) -> list[str]:
        return verbosity_warnings(self.verbosity, "verbosity")

    @model_validator(mode="before")
    @classmethod
    def _newer_name_wins(cls, fields: Any) -> Any:
        newer = fields.get("max_completion_tokens") if isinstance(fields, dict) else None
        return fields | {"max_tokens": newer} if type(newer) is int and newer > 0 else fields


class TranslatedChat(ChatBody):
    """A request of another protocol, translated to chat. With `max_tokens` 0, it only fills the prefix cache."""

    @classmethod
    def of(cls, body: Body, fields: dict[str, Any]) -> "TranslatedChat":
        """Builds it from `fields`, plus those fields of `body` that mean the same in chat."""
        shared = body.model_fields_set & Body.model_fields.keys()
        return cls.parse({name: getattr(body, name) for name in shared} | fields)

    @property
    def needs_output(self) -> bool:
        return False


def _prompts(prompt: object) -> object:
    prompts = [prompt] if is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


class CompletionBody(Body):
    UNSUPPORTED: ClassVar[UnsupportedFields] = {
        "best_of": Unsupported("use n with logprobs, and choose by cumulative_logprob", (1,)),
        "suffix": Unsupported("write the model's own fill-in-the-middle tokens in the prompt", ("",)),
    }
    EQUIVALENTS = Body.EQUIVALENTS | {"messages": "prompt, or /v1/chat/completions"}

    prompt: Annotated[list[Any], BeforeValidator(_prompts)] = Field(max_length=MAX_PROMPTS)
    add_special_tokens: bool = True
    echo: bool = False

    @property
    def sources(self) -> list[RawPrompt]:
        return [RawPrompt(prompt=prompt, add_special_tokens=self.add_special_tokens) for prompt in self.prompt]

    @property
    def prompt_top_n(self) -> int | None:
        return self.top_n if self.echo and self.top_n is not None else self.prompt_logprobs

    @property
    def needs_output(self) -> bool:
        return super().needs_output and not self.echo


class SpeculationSwitch(Schema):
    enabled: bool


class WithModelName(Schema):
    model: str | None = None


class TokenizeText(RawPrompt, WithModelName):
    return_token_strs: bool = False


class TokenizeChat(Chat, WithModelName):
    UNSUPPORTED: ClassVar[UnsupportedFields] = Chat.UNSUPPORTED | {
        "add_special_tokens": Unsupported("the chat template writes those that the model needs", (False,))
    }

    return_token_strs: bool = False


class DetokenizeBody(WithModelName):
    tokens: list[int] = Field(fail_fast=True)
