"""The content blocks and tools of a Messages request."""

import base64
import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from outrider.api.schema.base import (
    FieldError,
    Json,
    JsonObject,
    LenientSchema,
    Schema,
    Unsupported,
    UnsupportedFields,
    one_of,
)
from outrider.api.schema.prompts import NAMES_FOR_CONTENT, NO_TOOLS, ONLY_TEXT, Content, ToolName

_SIGNATURE = "outrider-1:"


def signature(omitted_thinking: str = "") -> str:
    """Clients send a thinking block back only if it has a signature.

    Ours proves nothing, but carries omitted thinking.
    """
    return _SIGNATURE + base64.b64encode(omitted_thinking.encode()).decode()


class AnthropicTool(Schema):
    name: str = ""


class ClientTool(AnthropicTool):
    """A tool that the client runs, and that the request describes."""

    IGNORED = frozenset({"type", "cache_control", "eager_input_streaming", "allowed_callers"})
    EQUIVALENTS: ClassVar[dict[str, str]] = {"parameters": "input_schema", "function": "name and input_schema"}

    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    input_examples: list[JsonObject] = Field(default=[], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False

    def as_chat(self) -> Json:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) if examples else self.description
        fields = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": fields | {"strict": self.strict}}


class AnthropicBuiltInTool(AnthropicTool, LenientSchema):
    """A tool that Anthropic's servers run, or that only Anthropic's models know how to call."""

    type: str


def _tool_kind(tool: Json) -> type[AnthropicTool]:
    is_custom = tool.get("type") in (None, "custom", "function") or "input_schema" in tool
    return ClientTool if is_custom else AnthropicBuiltInTool


AnyTool = Annotated[AnthropicTool, one_of(_tool_kind)]


class ContentBlock(LenientSchema):
    def as_text(self) -> str | None:
        """Returns what the block adds to the text of its message, if anything."""
        return None


def _block_kind(block: Json) -> type[ContentBlock]:
    if (kind := block.get("type")) is None:
        raise FieldError("type", "is required")
    if kind not in _BLOCKS:
        reason = ONLY_TEXT if kind == "image" else "they come from features that only Anthropic's servers have"
        raise ValueError(f"blocks of type {kind!r:.100} are not supported: {reason}")
    return _BLOCKS[kind]


def _text_as_block(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[
    list[Annotated[ContentBlock, one_of(_block_kind)]], Field(fail_fast=True), BeforeValidator(_text_as_block)
]


class TextBlock(ContentBlock):
    text: str

    def as_text(self) -> str:
        return self.text


def _document_text(source: Any) -> object:
    if not isinstance(source, dict) or source.get("type") not in ("text", "content"):
        raise ValueError(f'only the types "text" and "content" are supported: {ONLY_TEXT}')
    return source.get("data" if source["type"] == "text" else "content")


class DocumentBlock(ContentBlock):
    source: Annotated[Content, BeforeValidator(_document_text)]
    title: str = ""
    context: str = ""

    def as_text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source]))


class SearchResultBlock(ContentBlock):
    title: str
    source: str
    content: Content

    def as_text(self) -> str:
        return "\n".join([self.title, self.source, self.content])


class ThinkingBlock(ContentBlock):
    thinking: str = ""
    signature: str = ""

    @property
    def reasoning(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNATURE):
            return self.thinking
        return base64.b64decode(self.signature.removeprefix(_SIGNATURE), validate=True).decode()


class ToolUseBlock(ContentBlock):
    id: str
    name: str
    input: JsonObject

    def as_chat(self) -> Json:
        arguments = json.dumps(self.input, ensure_ascii=False)
        return {"id": self.id, "function": {"name": self.name, "arguments": arguments}}


class ToolReferenceBlock(ContentBlock):
    """Appears in the result of a client's tool search, and makes a deferred tool available."""

    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is now available."


def _result_kind(block: Json) -> type[ContentBlock]:
    if (kind := _block_kind(block)) not in (TextBlock, DocumentBlock, SearchResultBlock, ToolReferenceBlock):
        raise ValueError("a result may hold only text, documents, search results and references to tools")
    return kind


class ToolResultBlock(ContentBlock):
    EQUIVALENTS = NAMES_FOR_CONTENT

    tool_use_id: str
    content: Annotated[list[Annotated[ContentBlock, one_of(_result_kind)]], BeforeValidator(_text_as_block)] = Field(
        default=[], fail_fast=True
    )
    is_error: bool = False


class ChangedTool(Schema):
    UNSUPPORTED: ClassVar[UnsupportedFields] = {"server_name": Unsupported(NO_TOOLS)}

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: AnyTool | None = None


class ToolChangeBlock(ContentBlock):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


_BLOCKS: dict[str, type[ContentBlock]] = {
    "text": TextBlock,
    "document": DocumentBlock,
    "search_result": SearchResultBlock,
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,  # only Anthropic's servers can read its content
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
    "tool_reference": ToolReferenceBlock,
    "tool_addition": ToolChangeBlock,
    "tool_removal": ToolChangeBlock,
}
