"""Fitting a conversation to a template. Only what the template would refuse or drop is changed."""

import contextlib
import hashlib
import itertools
import json
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from outrider.api.body_size import EmbeddedJson
from outrider.api.chat.control_tokens import ControlTokens
from outrider.api.chat.formats.base import ToolFormat
from outrider.api.chat.traits import REASONING_FIELDS, Json, Traits
from outrider.api.schema.prompts import Message

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_TOOL_INSTRUCTIONS = """You can call the following functions:
{tools}

To call one, write exactly this, once for each call:
{example}"""


def as_dicts(messages: Sequence[Message]) -> list[Json]:
    """Each call has its arguments both as they were written and, if they are valid JSON, as `decoded`."""
    embedded, converted = EmbeddedJson(), []
    for message in messages:
        optional = {"name": message.name, "tool_call_id": message.tool_call_id}
        fields: Json = {name: value for name, value in optional.items() if value is not None}
        fields |= {"role": "system" if message.role == "developer" else message.role, "content": message.content or ""}
        if reasoning := message.reasoning or message.reasoning_content:
            fields |= dict.fromkeys(REASONING_FIELDS, reasoning)
        for call in message.tool_calls:
            each: Json = {"id": call.id, "name": call.function.name, "arguments": call.function.arguments}
            with contextlib.suppress(ValueError, RecursionError):
                each["decoded"] = embedded.parse(call.function.arguments or "{}")
            fields.setdefault("tool_calls", []).append(each)
        converted.append(fields)
    return converted


@dataclass(frozen=True)
class Fitter:
    traits: Traits
    style: ToolFormat
    controls: ControlTokens
    reasoning_markers: Collection[str]

    def fit(self, messages: list[Json], described: Sequence[Json], continued: bool) -> list[Json]:
        """`messages` are from `as_dicts`. `described` are the tools that the template will not describe itself."""
        messages = [self._with_reasoning_marked(message) for message in messages]
        if self.traits.calls and not self.traits.parallel_calls:
            messages = list(_one_call_a_turn(messages))
        messages = self._with_content_kept(list(self._with_calls_and_results(messages)))
        messages = self._with_system_kept(messages, continued)
        if not self.traits.calls_first:
            messages = self._with_user_before_calls(messages)
        if described:
            messages = self._with_instructions(messages, described)
        return messages if self.traits.repeated_roles else _merged(messages)

    def _with_reasoning_marked(self, message: Json) -> Json:
        if message["role"] != "assistant":
            return message
        return message | {"content": self.controls.mark_only(message["content"], self.reasoning_markers)}

    def _with_calls_and_results(self, messages: list[Json]) -> Iterator[Json]:
        calls: list[Json] = []  # of the last turn, if the template got them as calls
        names: dict[str, str] = {}
        for are_results, run in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
            if not are_results:
                for message in run:
                    names |= {call["id"]: call["name"] for call in message.get("tool_calls", []) if call["id"]}
                    fitted = self._with_calls(message)
                    if message["role"] != "system":
                        calls = message["tool_calls"] if "tool_calls" in fitted else []
                    yield fitted
            elif self.traits.results and (calls or self.traits.results_without_calls):
                for index, result in enumerate(run):
                    by_order = calls[index]["name"] if index < len(calls) else ""
                    yield self._result(result, names.get(result.get("tool_call_id", ""), by_order))
            else:  # as one turn, since roles may have to alternate
                opening, closing = map(self.controls.mark, RESULT_TAGS)
                yield {"role": "user", "content": "\n".join(f"{opening}\n{r['content']}\n{closing}" for r in run)}

    def _with_calls(self, message: Json) -> Json:
        if not (calls := message.get("tool_calls")):
            return message
        traits = self.traits
        as_text = not traits.calls or (traits.calls_are_text and not traits.parallel_calls)
        are_objects = all(isinstance(call.get("decoded"), dict) for call in calls)
        if not as_text and message["role"] == "assistant" and (are_objects or traits.string_arguments):
            return message | {"tool_calls": [self._call(call) for call in calls]}
        written = self.style.write([(call["name"], call["arguments"]) for call in calls], self.controls.mark)
        return _without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], written]))}

    def _call(self, call: Json) -> Json:
        """Most templates expect an object. A call that was cut short is left as it was written."""
        arguments = call.get("decoded", call["arguments"]) if self.traits.object_arguments else call["arguments"]
        function = {"name": call["name"], "arguments": arguments}
        return {"id": self._id(call["id"]), "type": "function", "function": function}

    def _result(self, result: Json, name: str) -> Json:
        if not self.traits.any_ids:
            result = result | {"tool_call_id": self._id(result.get("tool_call_id", ""))}
        return result if self.traits.unnamed_results or result.get("name") else result | {"name": name}

    def _id(self, given: str) -> str:
        if self.traits.any_ids or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    def _with_content_kept(self, messages: list[Json]) -> list[Json]:
        """Content that would be lost beside calls becomes a turn before them."""
        traits, answered = self.traits, False
        kept: deque[Json] = deque()
        for message in reversed(messages):
            turns = [message]
            if "tool_calls" in message and (content := message["content"]):
                if not (traits.content_with_answered_calls if answered else traits.content_with_calls):
                    turns = [{"role": "assistant", "content": content}, message | {"content": ""}]
                elif "reasoning" in message and not traits.content_with_calls_and_reasoning:
                    turns = [
                        _without(message, *REASONING_FIELDS) | {"content": _joined([message["reasoning"], content])}
                    ]
            answered |= turns[0]["role"] == "assistant" and "tool_calls" not in turns[0]
            kept.extendleft(reversed(turns))
        return list(kept)

    def _with_system_kept(self, messages: list[Json], continued: bool) -> list[Json]:
        """If any system message would be lost, all become one: the first message, or the start of the user's first."""
        places = [index for index, message in enumerate(messages) if message["role"] == "system"]
        if not places or (continued and places[-1] == len(messages) - 1):
            return messages
        traits, rest = self.traits, [message for message in messages if message["role"] != "system"]
        has_role = traits.system if rest else traits.lone_system
        are_shown = all((messages[i - 1]["role"], i > places[0]) in traits.later_system for i in places if i)
        hide_results = not traits.results_after_system and any(
            (first["role"], second["role"]) == ("system", "tool") for first, second in itertools.pairwise(messages)
        )
        if has_role and are_shown and not hide_results:
            return messages
        text = _joined(messages[index]["content"] for index in places)
        if has_role:
            return [messages[places[0]] | {"content": text}, *rest]
        if rest and rest[0]["role"] == "user":
            return [rest[0] | {"content": _joined([text, rest[0]["content"]])}, *rest[1:]]
        return [{"role": "user", "content": text}, *rest]

    def _with_user_before_calls(self, messages: list[Json]) -> list[Json]:
        """Llama 3's template takes the first turn for the user's, whatever its role."""
        start = int(messages[0]["role"] == "system")
        if start < len(messages) and "tool_calls" in messages[start]:
            return [*messages[:start], {"role": "user", "content": self.traits.opening}, *messages[start:]]
        return messages

    def _with_instructions(self, messages: list[Json], tools: Sequence[Json]) -> list[Json]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.style.write([("function_name", '{"argument_name": "value"}')], self.controls.mark)
        instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=example)
        first, *rest = messages
        if first["role"] != "system" and self.traits.system:
            return self._with_system_kept([{"role": "system", "content": instructions}, *messages], continued=False)
        if first["role"] == "assistant":
            return [{"role": "user", "content": instructions}, *messages]
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]


def alternating(messages: list[Json], opening: str) -> list[Json]:
    """For a template that has refused: no empty answers, no role twice in a row, and the user first, with `opening`."""
    *earlier, last = messages
    turns = _merged([*(m for m in earlier if m["role"] != "assistant" or m["content"] or "tool_calls" in m), last])
    start = int(turns[0]["role"] == "system")
    if start == len(turns) or turns[start]["role"] != "user":
        turns.insert(start, {"role": "user", "content": opening})
    return turns


def _merged(messages: list[Json]) -> list[Json]:
    merged = []
    for role, group in itertools.groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if len(run) == 1 or role not in ("user", "assistant"):
            merged += run
            continue
        message = run[0] | {"content": _joined(each["content"] for each in run)}
        if reasoning := _joined(each.get("reasoning", "") for each in run):
            message |= dict.fromkeys(REASONING_FIELDS, reasoning)
        if calls := [call for each in run for call in each.get("tool_calls", [])]:
            message["tool_calls"] = calls
        merged.append(message)
    return merged


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Each call is followed by its result: the one with its id, or else the next that no call has claimed."""
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        if len(calls := message.get("tool_calls", [])) < 2:
            yield message
            continue
        by_id: dict[str, deque[Json]] = {call["id"]: deque() for call in calls}
        unclaimed: deque[Json] = deque()
        while pending and pending[0]["role"] == "tool":
            result = pending.popleft()
            by_id.get(result.get("tool_call_id", ""), unclaimed).append(result)
        for index, call in enumerate(calls):
            yield (message if index == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            if results := by_id[call["id"]] or unclaimed:
                yield results.popleft()
        yield from itertools.chain(*by_id.values(), unclaimed)


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Json, *names: str) -> Json:
    return {name: value for name, value in message.items() if name not in names}
