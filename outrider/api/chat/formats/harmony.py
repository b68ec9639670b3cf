"""gpt-oss writes a turn as messages, each with a header that names its channel.

Reasoning is on the channel `analysis` and the answer on `final`. A call is a message to a function on `commentary`,
which may also carry some text before the call. The recipient stands before the channel or after it.
"""

from outrider.api.chat.formats.base import ReasoningFormat, ToolFormat
from outrider.api.chat.formats.markup import one_of, optional

_NEXT_MESSAGE = "<|start|>assistant"
_COMMENTARY = "<|channel|>commentary"
_RECIPIENT = " to=functions."
_FINAL = "<|channel|>final<|message|>"

HARMONY = ToolFormat(
    names=("openai",),
    triggers=("<|end|>" + _NEXT_MESSAGE,),
    before_name=one_of(_COMMENTARY + _RECIPIENT, _RECIPIENT),
    after_name=optional(_COMMENTARY) + one_of(" <|constrain|>json", "<|constrain|>json", " json", "") + "<|message|>",
    bare=True,
    writes_trigger=False,
    back_to_text=_FINAL,
    end_tokens=("<|call|>",),
    call_tags=(_COMMENTARY + _RECIPIENT, _RECIPIENT),
    preamble_tags=(_COMMENTARY + "<|message|>",),
)
HARMONY_REASONING = ReasoningFormat(
    names=("openai_gptoss",),
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    separator=_NEXT_MESSAGE,
    tags=(_FINAL, "<|channel|>final <|constrain|>json<|message|>"),
)
