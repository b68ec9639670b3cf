"""Detects a template's tool-call and reasoning formats, by rendering probe conversations and reading the result."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from outrider.api.chat.formats.base import ReasoningFormat, ToolFormat
from outrider.api.chat.formats.hermes import HERMES
from outrider.api.chat.formats.parser import ToolCallParser
from outrider.api.chat.formats.registry import REASONING_FORMATS, TOOL_FORMATS
from outrider.api.chat.formats.think import THINK
from outrider.api.chat.traits import PROBE_ARGUMENTS, TemplateProber, common_prefix_length
from outrider.errors import StartupError, hint
from outrider.grammars.source import ParameterTypes

log = logging.getLogger(__name__)

Format = TypeVar("Format", ToolFormat, ReasoningFormat)


@dataclass(frozen=True)
class Formats:
    tools: ToolFormat
    is_native: bool  # the template itself writes or describes calls in this format
    reasoning: ReasoningFormat | None


def detect(prober: TemplateProber, source: str, tool_parser: str | None, reasoning_parser: str | None) -> Formats:
    """`tool_parser` and `reasoning_parser` are the values of the flags that override detection."""
    return Formats(*_tool_format(prober, tool_parser), _reasoning_format(prober, source, reasoning_parser))


def _tool_format(prober: TemplateProber, name: str | None) -> tuple[ToolFormat, bool]:
    """Returns the format, and whether it is the template's own."""
    described, turns = prober.tool_description(), prober.calling_turns()
    if turns:
        found = next(
            (candidate for candidate in TOOL_FORMATS if _parses_probe_call(candidate, turns, prober.answering_turn())),
            None,
        )
    else:
        found = next(
            (candidate for candidate in TOOL_FORMATS if candidate.instruction and candidate.instruction in described),
            None,
        )
    if name:
        named = _formats_named("--tool-call-parser", name, TOOL_FORMATS)
        if found:
            return (found, True) if found in named else (named[0], False)
        return named[0], any(trigger in text for trigger in named[0].triggers for text in (described, *turns))
    if not found and (turns or described):
        log.warning(
            "the chat template has a format of tool calls that Outrider does not know, so the model is asked to write "
            "them as Hermes JSON, which it may do less well; if it is a known one, name it with --tool-call-parser"
        )
    return found or HERMES, found is not None


def _parses_probe_call(candidate: ToolFormat, turns: Sequence[str], answer: str) -> bool:
    """Whether the format's parser recovers the probe's call from one of the turns.

    A call without a trigger starts where its turn first differs from `answer`, a turn without calls.
    """
    for turn in turns:
        for start in (0, common_prefix_length(turn, answer)):
            parser = ToolCallParser(candidate, {"probe_call": ParameterTypes({}, frozenset({"string"}))}, "mixed")
            arguments = "".join(call.arguments for part in parser.feed(turn[start:], last=True) for call in part.calls)
            if "".join(arguments.split()) == json.dumps(PROBE_ARGUMENTS, separators=(",", ":")):
                return True
    return False


def _reasoning_format(prober: TemplateProber, source: str, name: str | None) -> ReasoningFormat | None:
    samples = prober.samples()
    if name:
        [found] = _formats_named("--reasoning-parser", name, REASONING_FORMATS)
    elif shown := [candidate for candidate in REASONING_FORMATS if _is_used_by_template(candidate, prober, samples)]:
        found = shown[0]
    elif THINK.start in source or THINK.end in source:  # the template uses them in a branch that no probe reaches
        found = THINK
    else:
        if "probe_thought" in samples:
            log.warning(
                "the chat template has a format of reasoning that Outrider does not know, so reasoning stays in the "
                "content and has no budget; give its markers with --reasoning-config"
            )
        return None
    lead, marker, _ = prober.reasoning_turn().partition(found.start)
    return replace(found, lead=lead) if marker and lead.isspace() else found


def _is_used_by_template(candidate: ReasoningFormat, prober: TemplateProber, samples: str) -> bool:
    """A template may write only the end marker, or only strip earlier reasoning.

    In a format with tags, the end marker closes every message, so it is no evidence.
    """
    if candidate.start in samples:
        return True
    return not candidate.tags and (
        candidate.end in samples or prober.cuts_answers_at(candidate.end, after=candidate.start)
    )


def _formats_named(flag: str, name: str, formats: Sequence[Format]) -> list[Format]:
    if named := [candidate for candidate in formats if name in candidate.names]:
        return named
    known = sorted({each for candidate in formats for each in candidate.names})
    raise StartupError(f"{flag} {name} is not known{hint(name, known)}. These are: {', '.join(known)}")
