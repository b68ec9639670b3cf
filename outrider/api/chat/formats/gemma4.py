"""<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>, after a thought channel."""

from outrider.api.chat.formats.arguments import QuotedArguments
from outrider.api.chat.formats.base import ReasoningFormat, ToolFormat

GEMMA4 = ToolFormat(
    names=("gemma4",),
    triggers=("<|tool_call>",),
    before_name="call:",
    arguments=QuotedArguments('<|"|>'),
    after_arguments="<tool_call|>",
    end_tokens=("<|tool_response>",),
)
GEMMA4_REASONING = ReasoningFormat(names=("gemma4",), start="<|channel>thought\n", end="<channel|>")
