"""{"name": "f", "parameters": {"a": 1}}, at the start of the answer or after <|python_tag|>."""

from outrider.api.chat.formats.base import ToolFormat
from outrider.api.chat.formats.markup import GAP, JSON_COMMA, JSON_END, NEWLINE, json_key, one_of, optional

_TYPE = json_key("type") + '"function"' + JSON_COMMA
_KEY = one_of(json_key("parameters"), json_key("arguments"))

LLAMA3 = ToolFormat(
    names=("llama3_json", "llama4_json"),
    triggers=("<|python_tag|>",),
    opening=GAP,
    before_name="{" + GAP + optional(_TYPE) + json_key("name") + '"',
    after_name='"' + JSON_COMMA + _KEY,
    after_arguments=JSON_END,
    separator=optional(";") + NEWLINE,
    closing=GAP,
    bare=True,
    writes_trigger=False,
    json_header=(r'OPEN ("\"type\"" COLON "\"function\"" COMMA)? "\"name\"" COLON', f"COMMA /{_KEY.pattern}/"),
    instruction='{"name": function name, "parameters": ',
    end_tokens=("<|eom_id|>",),
)
