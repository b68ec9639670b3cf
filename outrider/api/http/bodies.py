"""The bodies of OpenAI's requests."""

from typing import Any, ClassVar

from pydantic import Field, model_validator

from outrider.api.schema import Chat, Defaults, Options, Schema, Text


class StreamOptions(Schema):
    INERT = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class Body(Options):
    INERT = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
    )
    UNSUPPORTED: ClassVar[Defaults] = {
        "n": (1,),
        "stop": ([],),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class ChatBody(Chat, Body):
    UNSUPPORTED: ClassVar[Defaults] = {
        **Body.UNSUPPORTED,
        "logprobs": (False,),
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True,),
        "modalities": (["text"],),
    }

    max_completion_tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _newer_name_wins(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("max_completion_tokens"):
            return fields | {"max_tokens": fields["max_completion_tokens"]}
        return fields


class CompletionBody(Text, Body):
    UNSUPPORTED: ClassVar[Defaults] = {
        **Body.UNSUPPORTED,
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (),
        "suffix": ("",),
    }
