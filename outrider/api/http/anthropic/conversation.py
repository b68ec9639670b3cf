"""Translates the messages and tools of a Messages request to those of a chat request."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from outrider.api.http.anthropic.blocks import (
    AnthropicBuiltInTool,
    AnthropicTool,
    Blocks,
    ClientTool,
    ContentBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from outrider.api.schema.base import FieldError, Json, LenientSchema, Schema, Unsupported, UnsupportedFields
from outrider.api.schema.prompts import Effort
from outrider.errors import InvalidRequestError

_ROLE_OF = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user"}


class TurnConfig(Schema):
    effort: Effort | None = None


class Turn(LenientSchema):
    UNSUPPORTED: ClassVar[UnsupportedFields] = {"tool_calls": Unsupported("use blocks of type tool_use", ([],))}

    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default=[])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise FieldError("content", "is required")
        for index, block in enumerate(self.content):
            if (role := _ROLE_OF.get(type(block), self.role)) != self.role:
                raise FieldError(f"content.{index}", f"belongs in a message with the role {role!r}")
        return self


def chat_messages(turns: Sequence[Turn]) -> list[Json]:
    """Consecutive messages with the same role become one turn."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    shown = (turn for index, turn in enumerate(turns) if turn.clear_at == "never" or index >= last_user)
    messages: list[Json] = []
    for role, run in itertools.groupby(shown, key=lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.content]
        if role == "user":
            messages += _user_messages(blocks)
        elif role == "assistant":
            messages.append(_assistant_message(blocks))
        elif text := _text(blocks):
            messages.append({"role": "system", "content": text})
    return messages


def _user_messages(blocks: Sequence[ContentBlock]) -> Iterator[Json]:
    """Tool results come first, because templates expect them directly after their calls."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        content = f"Error: {_text(result.content)}" if result.is_error else _text(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if (text := _text(blocks)) or not results:
        yield {"role": "user", "content": text}


def _assistant_message(blocks: Sequence[ContentBlock]) -> Json:
    try:
        reasoning = "\n".join(filter(None, (block.reasoning for block in blocks if isinstance(block, ThinkingBlock))))
    except ValueError:
        raise InvalidRequestError("messages: the signature of a thinking block is damaged", "messages") from None
    calls = [block.as_chat() for block in blocks if isinstance(block, ToolUseBlock)]
    return {"role": "assistant", "content": _text(blocks), "reasoning": reasoning or None, "tool_calls": calls}


def _text(blocks: Iterable[ContentBlock]) -> str:
    return "\n".join(text for block in blocks if (text := block.as_text()) is not None)


def available_tools(
    declared: Sequence[AnthropicTool], turns: Sequence[Turn], chosen: str | None
) -> list[AnthropicTool]:
    """Returns the tools that the model can use now.

    A deferred tool needs the conversation or `tool_choice` to name it.
    """
    added: dict[str, AnthropicTool] = {}
    available: dict[str, bool] = {}
    for block in (block for turn in turns for block in turn.content):
        if isinstance(block, ToolChangeBlock):
            if definition := block.tool.definition:
                added[definition.name] = definition
            available[definition.name if definition else block.tool.name] = block.type == "tool_addition"
        for part in block.content if isinstance(block, ToolResultBlock) else [block]:
            if isinstance(part, ToolReferenceBlock):
                available[part.tool_name] = True
    # Anthropic's built-in tool search is omitted, so tools that are deferred to it are made available at once.
    relies_on_built_in_search = any(
        isinstance(tool, AnthropicBuiltInTool) and tool.type.startswith("tool_search") for tool in declared
    )

    def is_available(tool: AnthropicTool) -> bool:
        is_deferred = (
            isinstance(tool, ClientTool)
            and tool.defer_loading
            and not relies_on_built_in_search
            and tool.name != chosen
        )
        return available.get(tool.name, not is_deferred)

    return list(filter(is_available, [*(tool for tool in declared if tool.name not in added), *added.values()]))
