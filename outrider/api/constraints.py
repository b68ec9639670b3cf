"""What a request's output must keep to: the grammar of its answer, and the phases that lead there."""

from typing import NamedTuple

from outrider.api.schema.options import Options, ReasoningConfig
from outrider.api.schema.prompts import Chat, Text, Tool
from outrider.api.tools import AnswerKind, Structure, ToolFormat
from outrider.errors import InvalidRequestError
from outrider.wire.worker_pb2 import PHASE_ANSWER, PHASE_OPENING, PHASE_THINKING, Reasoning

_EFFORT_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 4096}


class Answer(NamedTuple):
    structure: Structure | None = None
    param: str = ""  # the field to blame if it does not compile
    kind: AnswerKind = "mixed"


def answer_of(source: Chat | Text, options: Options, style: ToolFormat) -> Answer:
    """With both tools and a format, the answer is calls or it has the format."""
    formatted = _format(options)
    if not isinstance(source, Chat) or not (functions := source.callable_tools):
        return formatted
    parallel = source.parallel_tool_calls and not isinstance(source.tool_choice, Tool)
    if source.tool_choice != "auto":
        return Answer(style.calls(functions, parallel), "tools", "calls")
    if formatted.structure:
        either = {"type": "or", "elements": [style.calls(functions, parallel), formatted.structure]}
        return Answer(either, f"tools or {formatted.param}", "either")
    return Answer(style.text_and_calls(functions, parallel), "tools")


def _format(options: Options) -> Answer:
    any_object = {"type": "json_schema", "json_schema": {"type": "object"}}
    if (wanted := options.response_format).type == "json_object":
        return Answer(any_object, "response_format", "either")
    if wanted.type == "json_schema" and wanted.json_schema:
        return Answer(
            {"type": "json_schema", "json_schema": wanted.json_schema.json_schema}, "response_format", "either"
        )
    if not (outputs := options.structured_outputs):
        return Answer()
    structures: dict[str, Structure] = {
        "json": {"type": "json_schema", "json_schema": outputs.json_schema},
        "json_object": any_object,
        "regex": {"type": "regex", "pattern": outputs.regex},
        "choice": {
            "type": "or",
            "elements": [{"type": "const_string", "value": text} for text in outputs.choice or []],
        },
        "grammar": {"type": "grammar", "grammar": outputs.grammar},
    }
    [kind] = outputs.model_dump(by_alias=True, exclude_unset=True)
    structure = structures.get(kind) or _structural_tag(outputs.structural_tag or {})
    return Answer(structure, f"structured_outputs.{kind}", "either")


def _structural_tag(tag: Structure) -> Structure:
    """xgrammar's own form, or the older one that lists structures and triggers."""
    try:
        if "format" in tag:
            return dict(tag["format"])
        tags = [
            {"begin": s["begin"], "content": {"type": "json_schema", "json_schema": s["schema"]}, "end": s["end"]}
            for s in tag["structures"]
        ]
        return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
    except (KeyError, TypeError, ValueError):
        param = "structured_outputs.structural_tag"
        raise InvalidRequestError(f"{param}: needs a format, or structures and triggers", param) from None


def reasoning_of(
    source: Chat | Text, options: Options, default: ReasoningConfig | None, turn: str, answer: Answer, trigger: str
) -> Reasoning:
    """`turn` is the end of the prompt: what the model is to go on from."""
    chat = source if isinstance(source, Chat) else None
    budget = options.thinking_token_budget
    config = options.reasoning_config or default or (None if budget is None else ReasoningConfig())
    if config is None:
        return Reasoning()
    if chat and budget is None:
        budget = _EFFORT_BUDGETS.get(chat.reasoning_effort or "")

    if config.start in turn and config.end not in turn[turn.rindex(config.start) + len(config.start) :]:
        phase = PHASE_THINKING
    elif chat:
        phase = PHASE_ANSWER if chat.continue_final_message and turn else PHASE_OPENING
    else:  # a bare prompt is no chat turn, unless the request says that it is
        phase = PHASE_OPENING if options.reasoning_config or budget is not None else PHASE_ANSWER

    # A tag is content when it alone tells the client what follows, and part of the call when it opens one.
    tags = config.answer_tags
    kept = tags if answer.kind == "mixed" else []
    if chat and chat.callable_tools and trigger in tags:
        kept = [*kept, trigger]
        tags = tags if chat.tool_choice == "auto" else [trigger]
    return Reasoning(
        first_phase=phase,
        start=config.start.encode(),
        end=config.end.encode(),
        separator=config.separator.encode(),
        answer_tags=[tag.encode() for tag in tags],
        kept_tags=[tag.encode() for tag in kept],
        budget=budget,
    )
