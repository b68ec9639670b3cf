"""The phases that lead to a request's answer, from the model's format of reasoning and the request's own settings."""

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
    return _is_asked(options) or bool(default or template.reasoning_format)


def _is_asked(options: RequestOptions) -> bool:
    return options.reasoning_config is not None or options.thinking_token_budget is not None


def reasoning_of(
    source: Chat | RawPrompt,
    options: RequestOptions,
    default: ReasoningConfig | None,
    template: ChatTemplate,
    turn: str,
    answer: AnswerSpec,
) -> Reasoning:
    """`turn` is the end of the prompt: what the model is to go on from."""
    chat = source if isinstance(source, Chat) else None
    tools = template.tool_format if answer.functions else None
    markup = _encoded(tools.literals if tools else [])
    if not may_reason(options, default, template):
        return Reasoning(tool_markup=markup)
    config, budget = options.reasoning_config or default, options.thinking_token_budget
    if chat and budget is None:
        budget = _EFFORT_BUDGETS.get(chat.reasoning_effort or "")

    style = _configured(template.reasoning_format or THINK, config)
    always_tagged = bool(chat and style.tags)
    tags, kept = _own_tags(style, tools, answer) if always_tagged else _given_tags(config, tools, answer)
    return Reasoning(
        first_phase=_first_phase(chat, options, style, turn),
        start=style.start.encode(),
        end=style.end.encode(),
        separator=style.separator.encode(),
        answer_tags=_encoded(tags),
        kept_tags=_encoded(kept),
        budget=budget,
        leads=_encoded(_leads(style, turn, answer)),
        always_tagged=always_tagged,
        tool_markup=markup,
        keep_line_breaks=answer.grammar is not None and answer.grammar.structure is not None,
    )


def _configured(style: ReasoningFormat, config: ReasoningConfig | None) -> ReasoningFormat:
    """What a config leaves out stays as the model has it."""
    if config is None:
        return style
    given = replace(style, **config.model_dump(include={"start", "end", "separator"}, exclude_unset=True))
    is_own = (given.start, given.end) == (style.start, style.end) and not config.answer_tags
    return given if is_own else replace(given, tags=())


def _first_phase(chat: Chat | None, options: RequestOptions, style: ReasoningFormat, turn: str) -> Phase.ValueType:
    if style.start in turn and style.end not in turn.rpartition(style.start)[2]:
        return PHASE_THINKING
    if not chat:  # a bare prompt is no chat turn, unless the request says that it is
        return PHASE_OPENING if _is_asked(options) else PHASE_ANSWER
    has_begun = chat.continue_final_message and (turn or style.tags)
    return PHASE_ANSWER if has_begun else PHASE_OPENING


def _leads(style: ReasoningFormat, turn: str, answer: AnswerSpec) -> list[str]:
    """Under a grammar that allows no white space, a model that wrote some would be driven into reasoning."""
    if style.end in turn or style.tags:
        return []
    usual = _USUAL_LEADS if answer.kind == "mixed" else ()
    return [lead for lead in dict.fromkeys([style.lead, *usual]) if lead]


def _own_tags(style: ReasoningFormat, tools: ToolFormat | None, answer: AnswerSpec) -> tuple[list[str], list[str]]:
    """All the tags that may open the answer, and those that are part of it."""
    if not tools or not tools.call_tags:
        return [*style.tags], []
    of_text = {"calls": (), "either": style.tags, "mixed": style.tags + tools.preamble_tags}[answer.kind]
    return [*of_text, *tools.call_tags], [*tools.call_tags]


def _given_tags(
    config: ReasoningConfig | None, tools: ToolFormat | None, answer: AnswerSpec
) -> tuple[list[str], list[str]]:
    """A tag is content when it alone tells the client what follows, and part of the call when it opens one."""
    tags = config.answer_tags if config else []
    triggers = [tag for tag in tags if tools and tag in tools.triggers]
    return triggers if triggers and answer.kind == "calls" else tags, tags if answer.kind == "mixed" else triggers


def _encoded(texts: list[str]) -> list[bytes]:
    return [text.encode() for text in texts]
