"""<|tool_call|>[{"name": "f", "arguments": {"a": 1}}], as Granite 3 writes it."""

from outrider.api.chat.formats.base import ReasoningFormat, ToolFormat
from outrider.api.chat.formats.markup import GAP, JSON_AFTER_NAME, JSON_BEFORE_NAME, JSON_COMMA, JSON_END

GRANITE = ToolFormat(
    names=("granite",),
    triggers=("<|tool_call|>", "<tool_call>"),
    opening=GAP + "[" + GAP,
    before_name=JSON_BEFORE_NAME,
    after_name=JSON_AFTER_NAME,
    after_arguments=JSON_END,
    separator=JSON_COMMA,
    closing=GAP + "]",
    instruction="<|tool_call|>",
)
GRANITE_REASONING = ReasoningFormat(names=("granite",), start="Here is my thought process:", end="Here is my response:")
