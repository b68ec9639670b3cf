"""What a format says about tool calls, and about reasoning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from outrider.api.chat.formats.arguments import Arguments, JsonArguments
from outrider.api.chat.formats.markup import NOTHING, Markup, markup

AnswerKind = Literal["mixed", "either", "calls"]
"""Free text with calls in it; calls or else a formatted answer; calls only."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A block of calls is a trigger, `opening`, the calls with `separator` between them, and `closing`.

    A call is `before_name`, its name, `after_name`, its arguments and `after_arguments`.
    """

    names: tuple[str, ...]  # for --tool-call-parser, as vLLM has them
    triggers: tuple[str, ...]  # in free text, each commits the model to a call
    opening: Markup | str = NOTHING
    before_name: Markup | str = NOTHING
    after_name: Markup | str = NOTHING
    arguments: Arguments = field(default_factory=JsonArguments)
    after_arguments: Markup | str = NOTHING
    separator: Markup | str | None = None  # None if every call has a block of its own
    closing: Markup | str = NOTHING

    bare: bool = False  # a block that starts the answer needs no trigger, and any block ends the answer
    writes_trigger: bool = True  # or else such a block usually has none
    # Set if a bare block is JSON, as an answer can be. Then it is a call only once a tool's arguments begin.
    # These are its Lark symbols before and after the quoted name: see `grammar.py`.
    json_header: tuple[str, str] | None = None
    back_to_text: str = ""  # after a trigger, in place of the rest of a block
    instruction: str = ""  # what a template that renders no calls tells the model to write
    end_tokens: tuple[str, ...] = ()  # these end a turn with calls, even if the checkpoint does not list them

    # Where every answer opens with a tag (see `ReasoningFormat.tags`): those that open a call, and text before one.
    call_tags: tuple[str, ...] = ()
    preamble_tags: tuple[str, ...] = ()

    @property
    def to_first_name(self) -> Markup:
        """From a trigger."""
        return markup(self.opening) + self.before_name

    @property
    def to_next_name(self) -> Markup | None:
        """From a call's arguments, within a block."""
        return None if self.separator is None else markup(self.after_arguments) + self.separator + self.before_name

    @property
    def to_end(self) -> Markup:
        """From the last call's arguments."""
        return markup(self.after_arguments) + self.closing

    @property
    def literals(self) -> list[str]:
        """All the fixed text. The special tokens in it belong to the format."""
        around = self.to_first_name + self.after_name + (self.to_next_name or "") + self.to_end + self.back_to_text
        return list(dict.fromkeys([*self.triggers, *around.literals, *self.arguments.literals]))

    def write(self, calls: Sequence[tuple[str, str]], mark: Callable[[str], str] = str) -> str:
        """`calls` are names, and arguments as JSON. `mark` is applied to all text that is the format's own."""
        written = mark((self.triggers[0] if self.writes_trigger else "") + self.to_first_name.written)
        next_block = f"{self.to_end.written}\n{self.triggers[0]}{self.to_first_name.written}"
        between = mark(self.to_next_name.written if self.to_next_name else next_block)
        after_name = mark(markup(self.after_name).written)
        written += between.join(name + after_name + self.arguments.write(arguments, mark) for name, arguments in calls)
        return written + mark(self.to_end.written)


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    names: tuple[str, ...]  # for --reasoning-parser, as vLLM has them
    start: str
    end: str
    # If there are tags, every answer opens with one, which is not content. After reasoning, `separator` comes first.
    separator: str = "\n\n"
    tags: tuple[str, ...] = ()
    lead: str = ""  # the white space that the template writes before `start`

    @property
    def literals(self) -> list[str]:
        return [self.start, self.end, self.separator, *self.tags]
