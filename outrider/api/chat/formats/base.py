"""The descriptions of a tool-call format and of a reasoning format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from outrider.api.chat.formats.arguments import Arguments, JsonArguments
from outrider.api.chat.formats.markup import NOTHING, Markup, markup

AnswerKind = Literal["mixed", "either", "calls"]
""""mixed" is free text that may contain calls, "either" is calls or a formatted answer, and "calls" is calls only."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A block of calls is a trigger, `opening`, the calls with `separator` between them, and `closing`.

    A call is `before_name`, its name, `after_name`, its arguments and `after_arguments`.
    """

    names: tuple[str, ...]  # the values of --tool-call-parser, which are vLLM's
    triggers: tuple[str, ...]  # in free text, any of these commits the model to a call
    opening: Markup | str = NOTHING
    before_name: Markup | str = NOTHING
    after_name: Markup | str = NOTHING
    arguments: Arguments = field(default_factory=JsonArguments)
    after_arguments: Markup | str = NOTHING
    separator: Markup | str | None = None  # None if every call has a block of its own
    closing: Markup | str = NOTHING

    bare: bool = False  # a block that starts the answer needs no trigger, and any block ends the answer
    writes_trigger: bool = True  # if false, a block at the start of the answer is usually written without its trigger
    # Set if a bare block looks like a JSON answer. It then counts as a call only once the arguments begin.
    # The two strings are its Lark symbols before and after the quoted name: see `grammar.py`.
    json_header: tuple[str, str] | None = None
    back_to_text: str = ""  # text that may follow a trigger instead of a block, to resume free text
    instruction: str = ""  # identifies the format in the tool instructions of a template that renders no calls
    end_tokens: tuple[str, ...] = ()  # these end a turn with calls, even if the checkpoint does not list them

    # For formats with `ReasoningFormat.tags`: the tags that open a call, and those that open text before a call.
    call_tags: tuple[str, ...] = ()
    preamble_tags: tuple[str, ...] = ()

    @property
    def to_first_name(self) -> Markup:
        """The markup between a trigger and the first call's name."""
        return markup(self.opening) + self.before_name

    @property
    def to_next_name(self) -> Markup | None:
        """The markup between a call's arguments and the next call's name, within one block."""
        return None if self.separator is None else markup(self.after_arguments) + self.separator + self.before_name

    @property
    def to_end(self) -> Markup:
        """The markup after the last call's arguments."""
        return markup(self.after_arguments) + self.closing

    @property
    def literals(self) -> list[str]:
        """All of the format's fixed text. Special tokens that occur in it belong to the format."""
        around = self.to_first_name + self.after_name + (self.to_next_name or "") + self.to_end + self.back_to_text
        return list(dict.fromkeys([*self.triggers, *around.literals, *self.arguments.literals]))

    def write(self, calls: Sequence[tuple[str, str]], mark: Callable[[str], str] = str) -> str:
        """Writes calls, each given as a name and JSON arguments. `mark` is applied to the format's own text."""
        written = mark((self.triggers[0] if self.writes_trigger else "") + self.to_first_name.written)
        next_block = f"{self.to_end.written}\n{self.triggers[0]}{self.to_first_name.written}"
        between = mark(self.to_next_name.written if self.to_next_name else next_block)
        after_name = mark(markup(self.after_name).written)
        written += between.join(name + after_name + self.arguments.write(arguments, mark) for name, arguments in calls)
        return written + mark(self.to_end.written)


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    names: tuple[str, ...]  # the values of --reasoning-parser, which are vLLM's
    start: str
    end: str
    # If there are tags, every answer opens with one, which is not content. After reasoning, `separator` comes first.
    separator: str = "\n\n"
    tags: tuple[str, ...] = ()
    lead: str = ""  # the white space that the template writes before `start`

    @property
    def literals(self) -> list[str]:
        return [self.start, self.end, self.separator, *self.tags]
