"""Finds out what a chat template supports, by rendering small probe conversations."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outrider.api.chat.formats.base import ToolFormat
from outrider.api.schema.base import Json

Apply = Callable[..., str]
"""Renders a list of messages, with the template's settings as keywords."""

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # message fields; each template reads one of them
PROBE_ARGUMENTS = {"key": "probe_value"}
_ID, _OTHER_ID = "probe0000", "probe0001"


@dataclass(frozen=True)
class TemplateTraits:
    """Each flag is true if the template renders such a conversation without refusing it or leaving anything out."""

    string_content: bool  # content may be a string, not only a list of parts
    system: bool
    lone_system: bool  # a system message with no user message
    # Where a later system message is shown: the role before it, and whether a system message came earlier.
    later_system: frozenset[tuple[str, bool]]
    repeated_roles: bool
    efforts: tuple[str, ...]
    opening: str  # the shortest user message that is accepted, for when the user must speak first

    tools: bool
    definitions: bool  # a schema's $defs
    calls: bool
    calls_first: bool  # calls before any user message
    parallel_calls: bool
    calls_are_text: bool  # a call written into the content renders exactly as the template would write it
    object_arguments: bool
    string_arguments: bool
    any_ids: bool  # call ids of any length, not only of nine characters
    content_with_calls: bool
    content_with_answered_calls: bool  # when a turn without calls comes later
    content_with_calls_and_reasoning: bool
    results: bool
    result_ids: bool  # if false, only the order of results says which call each one answers
    unnamed_results: bool
    results_without_calls: bool
    results_after_system: bool  # when a system message stands between a call and its result

    def effort(self, wanted: str) -> str | None:
        """Returns the nearest effort that the template accepts. A request for some reasoning never becomes "none"."""
        candidates = [effort for effort in reversed(self.efforts) if effort != "none" or wanted == "none"]
        return min(candidates, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)), default=None)


def thinking_settings(is_on: bool) -> Json:
    """Returns the template variables that switch reasoning on or off."""
    return {"enable_thinking": is_on, "thinking": is_on}


def common_prefix_length(first: str, second: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def with_content_parts(messages: list[Json]) -> list[Json]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _message(role: str, word: str, **fields: Any) -> Json:
    return {"role": role, "content": f"probe_{word}" if word else "", **fields}


def _call(arguments: object, call_id: str = _ID, name: str = "probe_call") -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool(**parameters: Any) -> Json:
    schema = {"type": "object", "properties": {}, **parameters}
    return {"type": "function", "function": {"name": "probe_name", "description": "", "parameters": schema}}


_SYSTEM, _USER, _ANSWER = _message("system", "system"), _message("user", "user"), _message("assistant", "answer")
_NEXT_USER = _message("user", "next")
_RESULT = _message("tool", "result", tool_call_id=_ID, name="probe_call")
_OBJECT, _STRING = PROBE_ARGUMENTS, json.dumps(PROBE_ARGUMENTS)
_THOUGHT = dict.fromkeys(REASONING_FIELDS, "probe_thought")


class TemplateProber:
    def __init__(self, apply: Apply) -> None:
        self._apply = apply
        self._string_content = True
        if not self.shows([_USER]):  # use lists of parts only if they work where strings do not
            self._string_content = False
            self._string_content = not self.shows([_USER])

    def render(self, messages: list[Json], **settings: Any) -> str:
        """Returns the rendered conversation, or an empty string if the template refuses it."""
        with contextlib.suppress(Exception):
            messages = messages if self._string_content else with_content_parts(messages)
            return self._apply(messages, **{"add_generation_prompt": True} | settings)
        return ""

    def shows(self, messages: list[Json], *more: str, **settings: Any) -> bool:
        """Whether the rendered conversation contains the content of every message, and each of `more`."""
        rendered = self.render(messages, **settings)
        return all(text in rendered for text in (*(message["content"] for message in messages), *more))

    def takes(self, tools: list[Json]) -> bool:
        return bool(self.render([_USER], tools=tools))

    def cuts_answers_at(self, marker: str, after: str = "") -> bool:
        """Whether the template strips what precedes `marker` from an earlier answer, as it does to drop reasoning."""
        plain, marked = (
            self.render([_USER, {"role": "assistant", "content": f"{start}probe_before{end}probe_after"}, _NEXT_USER])
            for start, end in (("", " "), (after, marker))
        )
        return "probe_before" in plain and "probe_after" in marked and "probe_before" not in marked

    def tool_description(self) -> str:
        """Returns a prompt that offers a tool, or an empty string if the template leaves tools out."""
        rendered = self.render([_USER], tools=[_tool()])
        return rendered if "probe_name" in rendered else ""

    def calling_turns(self) -> list[str]:
        """Returns the rendered turn of a tool call, for each form of arguments that the template shows."""
        turns = (self._turn(_message("assistant", "", tool_calls=[_call(each)])) for each in (_OBJECT, _STRING))
        return [turn for turn in turns if "probe_call" in turn]

    def answering_turn(self) -> str:
        return self._turn(_ANSWER)

    def reasoning_turn(self) -> str:
        """Returns what follows the generation prompt in an answer with reasoning."""
        return self._turn(_ANSWER | _THOUGHT).removeprefix(self._turn())

    def _turn(self, *answer: Json) -> str:
        rendered = self.render([_USER, *answer], tools=[_tool()], add_generation_prompt=not answer)
        return rendered.rpartition(_USER["content"])[2]

    def samples(self) -> str:
        """Returns renderings that together reach most branches of a template."""
        conversations = [[_USER], [_SYSTEM, _USER, _ANSWER, _NEXT_USER], [_USER, _ANSWER | _THOUGHT]]
        for arguments in (_OBJECT, _STRING):
            loop = [_USER, _message("assistant", "", tool_calls=[_call(arguments)], **_THOUGHT), _RESULT]
            conversations += [loop, [*loop, _ANSWER, _NEXT_USER]]
        variants = [thinking_settings(False), thinking_settings(True) | {"tools": [_tool()]}, thinking_settings(True)]
        return "\0".join(self.render(messages, **settings) for messages in conversations for settings in variants)

    def traits(self, tool_format: ToolFormat, is_native: bool) -> TemplateTraits:
        """Runs all the probes.

        Unless `tool_format` is the template's own, the template is treated as having no tools, because its way of
        describing them and writing calls would mislead the model.
        """
        defined = _tool(properties={"key": {"$ref": "#/$defs/a"}}, **{"$defs": {"a": {"enum": ["probe_value"]}}})

        def calling(*calls: Json, word: str = "", **fields: Any) -> list[Json]:
            return [_USER, _message("assistant", word, tool_calls=list(calls), **fields)]

        as_object, as_string = (self.shows(calling(_call(each)), "probe_value") for each in (_OBJECT, _STRING))
        call = _call(_OBJECT if as_object else _STRING)
        tools = is_native and bool(self.tool_description())
        calls = is_native and self.shows(calling(call), "probe_call")
        other = _call(call["function"]["arguments"], _OTHER_ID, "probe_other")
        with_content = [*calling(call, word="beside"), _RESULT]
        # DeepSeek R1's template opens only the first turn with calls, and loses the text of later ones.
        if self.shows(with_content) and not self.shows([*with_content, *calling(other, word="again")[1:]]):
            calls = False
        written = [_USER, {"role": "assistant", "content": tool_format.write([("probe_call", _STRING)])}]

        asked = calling(call) if calls else [_USER, _ANSWER]
        named, as_user = (self.render([*asked, _RESULT | {"role": role}]) for role in ("tool", "user"))
        unnamed = self.render([*asked, _RESULT | {"name": None}])
        # If the name is optional, leaving it out also removes the words around it.
        name_is_optional = named == unnamed or len(named) - len(unnamed) > len(_RESULT["name"])
        long_id = "call_" + _ID
        reasoned = calling(call, word="beside", **_THOUGHT)

        before = {"system": [], "user": [_USER], "assistant": [_USER, _ANSWER], "tool": [*asked, _RESULT]}
        later_system = {
            (role, bool(first))
            for role, messages in before.items()
            for first in ([], [_SYSTEM])
            if self.shows([*first, *messages, _message("system", "later"), *([] if role == "user" else [_NEXT_USER])])
        }
        return TemplateTraits(
            string_content=self._string_content,
            system=self.shows([_SYSTEM, _USER]),
            lone_system=self.shows([_SYSTEM]),
            later_system=frozenset(later_system),
            repeated_roles=self.shows(
                [_USER, _NEXT_USER, _ANSWER, _message("assistant", "more"), _message("user", "last")]
            ),
            efforts=tuple(
                e for e in EFFORTS if self.render([_USER], reasoning_effort=e, **thinking_settings(e != "none"))
            ),
            opening="" if self.render([_message("user", ""), _ANSWER, _NEXT_USER]) else " ",
            tools=tools,
            definitions=self.shows([_USER], "probe_value", tools=[defined]),
            calls=calls,
            calls_first=self.shows([*calling(call)[1:], _RESULT], "probe_call", tools=[_tool()]),
            parallel_calls=self.shows(calling(call, other), "probe_call", "probe_other"),
            calls_are_text=self.render(written) == self.render(calling(call)),
            object_arguments=as_object or not as_string,
            string_arguments=as_string,
            any_ids=not calls
            or bool(self.render([*calling(call | {"id": long_id}), _RESULT | {"tool_call_id": long_id}])),
            content_with_calls=self.shows(with_content[:2], "probe_call"),
            content_with_answered_calls=self.shows([*with_content, _ANSWER, _NEXT_USER], "probe_call"),
            content_with_calls_and_reasoning=self.shows(reasoned, "probe_call"),
            results=is_native and "probe_result" in named and named != as_user,
            result_ids=_OTHER_ID in self.render([*asked, _RESULT | {"tool_call_id": _OTHER_ID}]),
            unnamed_results=bool(unnamed) and name_is_optional,
            results_without_calls=self.shows([_USER, _ANSWER, _RESULT]),
            results_after_system=self.shows([*asked, _message("system", "later"), _RESULT]),
        )
