"""Translates the common structural tags, which are JSON between fixed texts, to Lark.

Their schemas are then fully enforced, which they would not be by xgrammar.
"""

from typing import Any

from outrider.grammars.lark import quoted
from outrider.grammars.source import GrammarSource, SchemaRule

_LIST_FIELDS = {"type", "tags", "at_least_one", "stop_after_first"}


def preferring_lark(source: GrammarSource) -> GrammarSource:
    """Returns the source as Lark if possible. Any other structure, and any malformed one, is left for xgrammar."""
    structure = source.structure
    if source.lark or not structure:
        return source
    if _is_json(structure):
        return GrammarSource("start: value", {"value": _rule(structure)})
    tags = [structure] if structure.get("type") == "tag" else structure.get("tags")
    if not isinstance(tags, list) or not tags or not all(map(_is_tag, tags)):
        return source
    lines = _frame(structure, [tag["begin"] for tag in tags])
    if lines is None:
        return source
    lines += [f"body{index}: value{index} {quoted(tag['end'])}" for index, tag in enumerate(tags)]
    schemas = {f"value{index}": _rule(tag["content"], f"the tag {tag['begin']!r}") for index, tag in enumerate(tags)}
    return GrammarSource("\n".join(lines), schemas)


def _is_json(content: Any) -> bool:
    if not isinstance(content, dict) or content.get("type") != "json_schema" or content.get("style", "json") != "json":
        return False
    return _fields(content) - {"style", "any_order"} == {"type", "json_schema"}


def _fields(structure: dict[str, Any]) -> set[str]:
    """Returns the structure's keys, except those that xgrammar's classes write out even when they are unset."""
    return {key for key, value in structure.items() if value or key not in ("excludes", "max_whitespace_cnt")}


def _rule(content: dict[str, Any], owner: str = "") -> SchemaRule:
    return SchemaRule(content["json_schema"], owner, any_order=content.get("any_order") is True)


def _is_tag(tag: Any) -> bool:
    if not isinstance(tag, dict) or tag.keys() - {"type"} != {"begin", "content", "end"}:
        return False
    is_delimited = isinstance(tag["begin"], str) and isinstance(tag["end"], str)
    return is_delimited and tag.get("type", "tag") == "tag" and _is_json(tag["content"])


def _frame(structure: dict[str, Any], begins: list[str]) -> list[str] | None:
    """Returns the rules around each tag's `body`, or None if the structure is not a common one."""
    any_tag = "tag: " + " | ".join(f"{quoted(begin)} body{index}" for index, begin in enumerate(begins))
    at_least_one, only_one = structure.get("at_least_one", False), structure.get("stop_after_first", False)
    if not isinstance(at_least_one, bool) or not isinstance(only_one, bool):
        return None
    has_no_more = len(_fields(structure) - _LIST_FIELDS) == 1
    match structure:
        case {"type": "tag"}:
            return ["start: tag", any_tag]
        case {"type": "tags_with_separator", "separator": str(separator)} if has_no_more:
            tags = "tag" if only_one else f"tag ({quoted(separator)} tag)*"
            return [f"start: ({tags}){'' if at_least_one else '?'}", any_tag]
        case {"type": "triggered_tags", "triggers": list(triggers)} if has_no_more:
            if (triggered := _triggered(triggers, begins)) is None:
                return None
            if at_least_one:
                start = "tag" if only_one else "tag triggered* TEXT"
            else:
                start = "triggered | TEXT" if only_one else "triggered* TEXT"
            return [f"start: {start}", "TEXT: /(?s:.*)/", any_tag, *triggered]
    return None


def _triggered(triggers: list[Any], begins: list[str]) -> list[str] | None:
    """Returns the rules for free text up to its first trigger, followed by the rest of a tag with that trigger."""
    if not all(isinstance(trigger, str) and trigger for trigger in triggers):
        return None
    matches = [[trigger for trigger in triggers if begin.startswith(trigger)] for begin in begins]
    if any(len(own) != 1 for own in matches) or {own[0] for own in matches} != set(triggers):
        return None
    numbers = {trigger: number for number, trigger in enumerate(triggers)}
    options = (
        f"until{numbers[trigger]} {quoted(begin[len(trigger) :])} body{index}"
        for index, (begin, [trigger]) in enumerate(zip(begins, matches, strict=True))
    )
    lazy = [f"until{number}[lazy]: TEXT {quoted(trigger)}" for trigger, number in numbers.items()]
    return [f"triggered: {' | '.join(options)}", *lazy]
