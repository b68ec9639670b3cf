"""Seed-OSS writes Qwen's XML between tags of its own, with no line breaks around a value."""

from dataclasses import replace

from outrider.api.chat.formats.arguments import TaggedArguments
from outrider.api.chat.formats.base import ReasoningFormat
from outrider.api.chat.formats.markup import NEWLINE
from outrider.api.chat.formats.qwen_xml import QWEN_XML
from outrider.grammars.source import TaggedParameters

SEED = replace(
    QWEN_XML,
    names=("seed_oss",),
    triggers=("<seed:tool_call>",),
    arguments=TaggedArguments(TaggedParameters("<parameter=", (">",), "</parameter>")),
    after_arguments="</function>" + NEWLINE + "</seed:tool_call>",
    instruction="<seed:tool_call>",
)
SEED_REASONING = ReasoningFormat(names=("seed_oss",), start="<seed:think>", end="</seed:think>")
