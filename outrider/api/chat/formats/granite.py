"""<|tool_call|>[{"name": "f", "arguments": {"a": 1}}], as Granite 3 writes it.

The models also open the list with <tool_call>, or with nothing.
"""

from outrider.api.chat.formats.base import ReasoningFormat, ToolFormat
from outrider.api.chat.formats.markup import GAP, JSON_AFTER_NAME, JSON_BEFORE_NAME, JSON_COMMA, JSON_END, json_key

GRANITE = ToolFormat(
    names=("granite",),
    triggers=("<|tool_call|>", "<tool_call>"),
    opening=GAP + "[" + GAP,
    before_name=JSON_BEFORE_NAME,
    after_name=JSON_AFTER_NAME,
    after_arguments=JSON_END,
    separator=JSON_COMMA,
    closing=GAP + "]" + GAP,
    bare=True,
    json_header=(r'OPEN_LIST OPEN "\"name\"" COLON', f"COMMA /{json_key('arguments').pattern}/"),
    instruction="<|tool_call|>",
)
GRANITE_REASONING = ReasoningFormat(names=("granite",), start="Here is my thought process:", end="Here is my response:")
