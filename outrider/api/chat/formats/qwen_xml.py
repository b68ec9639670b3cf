"""<tool_call><function=f><parameter=a>1</parameter></function></tool_call>, with each tag and value on its own line.

Qwen3-Coder, Qwen3.5 and later, and Nemotron 3 write it.
"""

from outrider.api.chat.formats.arguments import TaggedArguments
from outrider.api.chat.formats.base import ToolFormat
from outrider.api.chat.formats.markup import NEWLINE
from outrider.grammars.source import TaggedParameters

QWEN_XML = ToolFormat(
    names=("qwen3_xml", "qwen3_coder"),
    triggers=("<tool_call>",),
    before_name=NEWLINE + "<function=",
    after_name=">",
    arguments=TaggedArguments(TaggedParameters("<parameter=", (">\n",), "\n</parameter>")),
    after_arguments="</function>" + NEWLINE + "</tool_call>",
    instruction="<tool_call>\n<function=",
)
