"""<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>, as Qwen 2.5 and 3, SmolLM3 and Granite 4 write it."""

from outrider.api.chat.formats.base import ToolFormat
from outrider.api.chat.formats.markup import JSON_AFTER_NAME, JSON_BEFORE_NAME, JSON_END, NEWLINE

HERMES = ToolFormat(
    names=("hermes", "qwen3_json", "granite4"),
    triggers=("<tool_call>",),
    before_name=NEWLINE + JSON_BEFORE_NAME,
    after_name=JSON_AFTER_NAME,
    after_arguments=JSON_END + NEWLINE + "</tool_call>",
    instruction="<tool_call>",
)
