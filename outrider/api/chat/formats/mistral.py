"""[TOOL_CALLS]f[ARGS]{"a": 1}, and in older models [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]."""

from outrider.api.chat.formats.base import ReasoningFormat, ToolFormat
from outrider.api.chat.formats.markup import (
    CALL_ID,
    GAP,
    JSON_AFTER_NAME,
    JSON_BEFORE_NAME,
    JSON_COMMA,
    JSON_END,
    json_key,
    optional,
)

# Some templates show each call's id, so the model may make one up. It is not passed on, as it need not be unique.
MISTRAL = ToolFormat(
    names=("mistral",),
    triggers=("[TOOL_CALLS]",),
    after_name=optional("[CALL_ID]" + CALL_ID) + "[ARGS]",
)
MISTRAL_LIST = ToolFormat(
    names=("mistral",),
    triggers=("[TOOL_CALLS]",),
    opening=GAP + "[" + GAP,
    before_name=JSON_BEFORE_NAME,
    after_name=JSON_AFTER_NAME,
    after_arguments=optional(JSON_COMMA + json_key("id") + '"' + CALL_ID + '"') + JSON_END,
    separator=JSON_COMMA,
    closing=GAP + "]",
)
MISTRAL_REASONING = ReasoningFormat(names=("mistral",), start="[THINK]", end="[/THINK]")
