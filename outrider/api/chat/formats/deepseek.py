"""DeepSeek's formats: fenced JSON in V3, plain JSON in V3.1, and from V3.2 on the tags that it calls DSML."""

from dataclasses import replace

from outrider.api.chat.formats.arguments import TaggedArguments
from outrider.api.chat.formats.base import ToolFormat
from outrider.api.chat.formats.markup import GAP, NEWLINE
from outrider.grammars.source import TaggedParameters

_BAR = "\N{FULLWIDTH VERTICAL LINE}"


def _token(words: str) -> str:
    return f"<{_BAR}" + words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") + f"{_BAR}>"


def _dsml(name: str, block: str, space: str = "") -> ToolFormat:
    prefix = f"{_BAR}DSML{_BAR}{space}"
    tags = TaggedParameters(
        before_name=f'<{prefix}parameter name="',
        after_name=('" string="true">',),
        after_name_of_json=('" string="false">',),
        end=f"</{prefix}parameter>",
    )
    return ToolFormat(
        names=(name,),
        triggers=(f"<{prefix}{block}>",),
        before_name=NEWLINE + f'<{prefix}invoke name="',
        after_name='">',
        arguments=TaggedArguments(tags),
        after_arguments=f"</{prefix}invoke>",
        separator="",
        closing=NEWLINE + f"</{prefix}{block}>",
        instruction=f"<{prefix}{block}>",
    )


DEEPSEEK_V31 = ToolFormat(
    names=("deepseek_v31",),
    triggers=(_token("tool calls begin"),),
    before_name=_token("tool call begin"),
    after_name=_token("tool sep"),
    after_arguments=_token("tool call end"),
    separator=GAP,
    closing=_token("tool calls end"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    names=("deepseek_v3",),
    before_name=_token("tool call begin") + "function" + _token("tool sep"),
    after_name="\n```json\n",
    after_arguments="\n```" + _token("tool call end"),
    separator=NEWLINE,
)
DEEPSEEK_V32 = _dsml("deepseek_v32", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls")
DEEPSEEK_V41 = _dsml("deepseek_v41", "calls", space=" ")
