"""Rewrites a conversation to fit a chat template. It changes only what the template would refuse or drop."""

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
from outrider.api.chat.traits import REASONING_FIELDS, TemplateTraits
from outrider.api.schema.base import Json
from outrider.api.schema.prompts import Message

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_TOOL_INSTRUCTIONS = """You can call the following functions:
{tools}

To call one, write exactly this, once for each call:
{example}"""


def as_dicts(messages: Sequence[Message]) -> list[Json]:
    """Converts messages to dicts. A call has its `arguments` as text and, if they are valid JSON, as `decoded`."""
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
class ConversationFitter:
    traits: TemplateTraits
    tool_format: ToolFormat
    controls: ControlTokens
    reasoning_markers: Collection[str]

    def fit(self, messages: list[Json], described: Sequence[Json], continued: bool) -> list[Json]:
        """`messages` come from `as_dicts`. `described` are the tools that the template will not describe itself."""
        messages = [self._with_reasoning_marked(message) for message in messages]
        if self.traits.calls and not self.traits.parallel_calls:
            messages = list(_one_call_per_turn(messages))
        messages = self._with_content_kept(list(self._with_calls_and_results(messages)))
        messages = self._with_system_kept(messages, continued)
        if not self.traits.calls_first:
            messages = self._with_user_before_calls(messages)
        if described:
            messages = self._with_instructions(messages, described)
        return messages if self.traits.repeated_roles else _merge_repeated_roles(messages)

    def _with_reasoning_marked(self, message: Json) -> Json:
        if message["role"] != "assistant":
            return message
        return message | {"content": self.controls.mark_only(message["content"], self.reasoning_markers)}

    def _with_calls_and_results(self, messages: list[Json]) -> Iterator[Json]:
        calls: list[Json] = []  # the calls of the latest turn
        calls_are_structured = False  # whether the template gets them as `tool_calls`, rather than as text
        names: dict[str, str] = {}
        for are_results, group in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
            run = list(group)
            if not are_results:
                for message in run:
                    names |= {call["id"]: call["name"] for call in message.get("tool_calls", []) if call["id"]}
                    fitted = self._with_calls(message)
                    if message["role"] != "system":
                        calls, calls_are_structured = message.get("tool_calls", []), "tool_calls" in fitted
                    yield fitted
            elif self.traits.results and (calls_are_structured or self.traits.results_without_calls):
                results = run if self.traits.result_ids else _in_call_order(calls, run)
                for index, result in enumerate(results):
                    by_order = calls[index]["name"] if index < len(calls) else ""
                    yield self._result(result, names.get(result.get("tool_call_id", ""), by_order))
            else:  # the results become one user turn, since roles may have to alternate
                opening, closing = map(self.controls.mark, RESULT_TAGS)
                tagged = (f"{opening}\n{each['content']}\n{closing}" for each in _in_call_order(calls, run))
                yield {"role": "user", "content": "\n".join(tagged)}

    def _with_calls(self, message: Json) -> Json:
        if not (calls := message.get("tool_calls")):
            return message
        traits = self.traits
        as_text = not traits.calls or (traits.calls_are_text and not traits.parallel_calls)
        are_objects = all(isinstance(call.get("decoded"), dict) for call in calls)
        if not as_text and message["role"] == "assistant" and (are_objects or traits.string_arguments):
            return message | {"tool_calls": [self._call(call) for call in calls]}
        written = self.tool_format.write([(call["name"], call["arguments"]) for call in calls], self.controls.mark)
        return _without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], written]))}

    def _call(self, call: Json) -> Json:
        """Most templates expect the arguments as an object. Those of a call that was cut short stay as text."""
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
        """Moves content that the template would drop beside calls into a turn of its own before them."""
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
            if turns[0]["role"] == "assistant" and "tool_calls" not in turns[0]:
                answered = True
            kept.extendleft(reversed(turns))
        return list(kept)

    def _with_system_kept(self, messages: list[Json], continued: bool) -> list[Json]:
        """Keeps the system messages that the template would drop.

        Those at the start are merged into one. Later ones become user text at the same position, so that adding one
        leaves the earlier prompt unchanged and in the prefix cache.
        """
        if continued and messages[-1]["role"] == "system":
            return messages
        traits, runs = self.traits, [list(run) for _, run in itertools.groupby(messages, key=_role)]
        has_role = traits.system if len(runs) > 1 else traits.lone_system
        repeats, has_system = ("system", True) in traits.later_system, False
        kept: list[Json] = []
        waiting: list[Json] = []  # system messages that wait for the next position where a user turn may stand
        for run, following in itertools.zip_longest(runs, runs[1:]):
            if _role(run[0]) != "system":
                if waiting and not (kept and _role(run[0]) == "tool"):
                    kept[-1:] = _merge_into_user_turn(kept[-1:], waiting, run)
                    waiting = []
                else:
                    kept += run
                continue
            hides_results = following and _role(following[0]) == "tool" and not traits.results_after_system
            is_shown = not kept or ((_role(kept[-1]), has_system) in traits.later_system and not hides_results)
            if has_role and is_shown and not waiting:
                kept += run if repeats else [run[0] | {"content": _joined(each["content"] for each in run)}]
                has_system = True
            else:
                waiting += run
        return kept[:-1] + _merge_into_user_turn(kept[-1:], waiting, []) if waiting else kept

    def _with_user_before_calls(self, messages: list[Json]) -> list[Json]:
        """Puts a user turn before opening calls. Llama 3's template treats the first turn as the user's in any case."""
        start = 1 if messages[0]["role"] == "system" else 0
        if start < len(messages) and "tool_calls" in messages[start]:
            return [*messages[:start], {"role": "user", "content": self.traits.opening}, *messages[start:]]
        return messages

    def _with_instructions(self, messages: list[Json], tools: Sequence[Json]) -> list[Json]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.tool_format.write([("function_name", '{"argument_name": "value"}')], self.controls.mark)
        instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=example)
        first, *rest = messages
        if first["role"] != "system" and self.traits.system:
            return self._with_system_kept([{"role": "system", "content": instructions}, *messages], continued=False)
        if first["role"] == "assistant":
            return [{"role": "user", "content": instructions}, *messages]
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]


def with_alternating_roles(messages: list[Json], opening: str) -> list[Json]:
    """A stricter form, for a template that has refused the conversation.

    It has no empty answers and no role twice in a row. If the user does not speak first, `opening` is inserted as a
    user turn.
    """
    *earlier, last = messages
    turns = _merge_repeated_roles(
        [*(m for m in earlier if m["role"] != "assistant" or m["content"] or "tool_calls" in m), last]
    )
    start = 1 if turns[0]["role"] == "system" else 0
    if start == len(turns) or turns[start]["role"] != "user":
        turns.insert(start, {"role": "user", "content": opening})
    return turns


def _merge_into_user_turn(before: list[Json], added: list[Json], after: list[Json]) -> list[Json]:
    """Appends or prepends the text of `added` to a neighbouring user turn, or else makes it a user turn of its own."""
    turn = {"role": "user", "content": _joined(message["content"] for message in added)}
    if before and _role(before[-1]) == "user":
        return [*before[:-1], before[-1] | {"content": _joined([before[-1]["content"], turn["content"]])}, *after]
    if after and _role(after[0]) == "user":
        return [*before, after[0] | {"content": _joined([turn["content"], after[0]["content"]])}, *after[1:]]
    return [*before, turn, *after] if turn["content"] or not before else [*before, *after]


def _in_call_order(calls: list[Json], results: list[Json]) -> list[Json]:
    """Sorts results by their calls, since clients send them as they finish.

    It does so only if the ids are unambiguous.
    """
    call_order = {call["id"]: index for index, call in enumerate(calls)}
    if len(call_order) < len(calls) or any(result.get("tool_call_id") not in call_order for result in results):
        return results
    return sorted(results, key=lambda result: call_order[result["tool_call_id"]])


def _merge_repeated_roles(messages: list[Json]) -> list[Json]:
    merged = []
    for role, group in itertools.groupby(messages, key=_role):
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


def _one_call_per_turn(messages: list[Json]) -> Iterator[Json]:
    """Splits parallel calls. Each is followed by the result with its id, or else by the next unclaimed result."""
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


def _role(message: Json) -> str:
    return str(message["role"])


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Json, *names: str) -> Json:
    return {name: value for name, value in message.items() if name not in names}
