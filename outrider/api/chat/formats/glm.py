"""<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>. GLM 4.5 and 4.6 put line breaks between."""

from outrider.api.chat.formats.arguments import TaggedArguments
from outrider.api.chat.formats.base import ToolFormat
from outrider.grammars.source import TaggedParameters

_AFTER_KEY = ("</arg_key>\n<arg_value>", "</arg_key><arg_value>")

GLM = ToolFormat(
    names=("glm45", "glm47", "poolside_v1"),
    triggers=("<tool_call>",),
    arguments=TaggedArguments(TaggedParameters("<arg_key>", _AFTER_KEY, "</arg_value>")),
    after_arguments="</tool_call>",
    instruction="<arg_key>",
)
