"""Builds a request's reasoning settings from the model's reasoning format and the request's own fields."""

from dataclasses import replace

from outrider.api.chat.formats.base import ReasoningFormat, ToolFormat
from outrider.api.chat.formats.think import THINK
from outrider.api.chat.template import ChatTemplate
from outrider.api.constraints import AnswerSpec
from outrider.api.schema.options import ReasoningConfig, RequestOptions
from outrider.api.schema.prompts import Chat, RawPrompt
from outrider.wire.worker_pb2 import PHASE_ANSWER, PHASE_OPENING, PHASE_THINKING, Phase, Reasoning

_EFFORT_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 4096}
_USUAL_LEADS = ("\n", "\n\n", " ")


def may_reason(options: RequestOptions, default: ReasoningConfig | None, template: ChatTemplate) -> bool:
    return _requests_reasoning(options) or bool(default or template.reasoning_format)


def _requests_reasoning(options: RequestOptions) -> bool:
    return options.reasoning_config is not None or options.thinking_token_budget is not None


def reasoning_of(
    source: Chat | RawPrompt,
    options: RequestOptions,
    default: ReasoningConfig | None,
    template: ChatTemplate,
    turn: str,
    answer: AnswerSpec,
) -> Reasoning:
    """`turn` is the end of the prompt, from which the model continues."""
    chat = source if isinstance(source, Chat) else None
    tools = template.tool_format if answer.functions else None
    markup = _encoded(tools.literals if tools else [])
    if not may_reason(options, default, template):
        return Reasoning(tool_markup=markup)
    config, budget = options.reasoning_config or default, options.thinking_token_budget
    if chat and budget is None:
        budget = _EFFORT_BUDGETS.get(chat.reasoning_effort or "")

    reasoning_format = _with_config(template.reasoning_format or THINK, config)
    always_tagged = bool(chat and reasoning_format.tags)
    tags, kept = (
        _format_tags(reasoning_format, tools, answer) if always_tagged else _configured_tags(config, tools, answer)
    )
    return Reasoning(
        first_phase=_first_phase(chat, options, reasoning_format, turn),
        start=reasoning_format.start.encode(),
        end=reasoning_format.end.encode(),
        separator=reasoning_format.separator.encode(),
        answer_tags=_encoded(tags),
        kept_tags=_encoded(kept),
        budget=budget,
        leads=_encoded(_leads(reasoning_format, turn, answer)),
        always_tagged=always_tagged,
        tool_markup=markup,
        keep_line_breaks=answer.grammar is not None and answer.grammar.structure is not None,
    )


def _with_config(reasoning_format: ReasoningFormat, config: ReasoningConfig | None) -> ReasoningFormat:
    """Overrides the model's format with the markers that the config sets."""
    if config is None:
        return reasoning_format
    given = replace(reasoning_format, **config.model_dump(include={"start", "end", "separator"}, exclude_unset=True))
    keeps_format = (given.start, given.end) == (reasoning_format.start, reasoning_format.end) and not config.answer_tags
    return given if keeps_format else replace(given, tags=())


def _first_phase(
    chat: Chat | None, options: RequestOptions, reasoning_format: ReasoningFormat, turn: str
) -> Phase.ValueType:
    if reasoning_format.start in turn and reasoning_format.end not in turn.rpartition(reasoning_format.start)[2]:
        return PHASE_THINKING
    if not chat:  # a raw prompt starts in the answer, unless the request asks for reasoning
        return PHASE_OPENING if _requests_reasoning(options) else PHASE_ANSWER
    has_begun = chat.continue_final_message and (turn or reasoning_format.tags)
    return PHASE_ANSWER if has_begun else PHASE_OPENING


def _leads(reasoning_format: ReasoningFormat, turn: str, answer: AnswerSpec) -> list[str]:
    """Returns the white space that may come before the start marker.

    Under a grammar that allows no white space, writing any would force the model into reasoning. So only the template's
    own is allowed there.
    """
    if reasoning_format.end in turn or reasoning_format.tags:
        return []
    usual = _USUAL_LEADS if answer.kind == "mixed" else ()
    return [lead for lead in dict.fromkeys([reasoning_format.lead, *usual]) if lead]


def _format_tags(
    reasoning_format: ReasoningFormat, tools: ToolFormat | None, answer: AnswerSpec
) -> tuple[list[str], list[str]]:
    """Returns all the tags that may open the answer, and those of them that are kept as part of it."""
    if not tools or not tools.call_tags:
        return [*reasoning_format.tags], []
    text_tags = {"calls": (), "either": reasoning_format.tags, "mixed": reasoning_format.tags + tools.preamble_tags}[
        answer.kind
    ]
    return [*text_tags, *tools.call_tags], [*tools.call_tags]


def _configured_tags(
    config: ReasoningConfig | None, tools: ToolFormat | None, answer: AnswerSpec
) -> tuple[list[str], list[str]]:
    """Returns the config's tags that may open the answer, and those of them that are kept as part of it.

    A tag is kept as content when nothing else tells the client what follows, and as part of a call when it opens one.
    """
    tags = config.answer_tags if config else []
    triggers = [tag for tag in tags if tools and tag in tools.triggers]
    allowed = triggers if triggers and answer.kind == "calls" else tags
    kept = tags if answer.kind == "mixed" else triggers
    return allowed, kept


def _encoded(texts: list[str]) -> list[bytes]:
    return [text.encode() for text in texts]
