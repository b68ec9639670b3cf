"""Renders a conversation so that all of it reaches the prompt and none of its text becomes a control token."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import jinja2
from transformers import PreTrainedTokenizerBase

from outrider.api.chat.control_tokens import ControlPositions, ControlTokens
from outrider.api.chat.conversation import RESULT_TAGS, ConversationFitter, as_dicts, with_alternating_roles
from outrider.api.chat.detection import detect
from outrider.api.chat.marking import literal_text, marked_source
from outrider.api.chat.tool_descriptions import has_definitions, simpler_forms
from outrider.api.chat.traits import TemplateProber, common_prefix_length, thinking_settings, with_content_parts
from outrider.api.schema.base import Json
from outrider.api.schema.prompts import Chat
from outrider.api.tokenizing import lone_surrogate_error
from outrider.errors import InvalidRequestError, RequestError, StartupError, first_line

# Arguments of `apply_chat_template`, which `chat_template_kwargs` may not set.
_RESERVED = {
    "conversation",
    "messages",
    "tools",
    "documents",
    "chat_template",
    "tokenize",
    "tokenizer_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
    "self",
    "sanitize_control_tokens",
}
_THINK_TAGS = ("<think>", "</think>")
_STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ format }}{% endmacro %}\n"


class Rendered(NamedTuple):
    text: str
    turn: str  # the end of the text that belongs to the turn that the model is to write
    placed: ControlPositions  # the control tokens; any other spelling of one is text


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        allow_control_tokens: bool = False,
        reasoning_markers: Collection[str] = (),
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """`reasoning_markers`, like the template's own markers, remain control tokens in an assistant's content."""
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")
        self._prober = TemplateProber(self._probe)
        formats = detect(self._prober, self.source, tool_parser, reasoning_parser)
        self.tool_format, self.reasoning_format = formats.tools, formats.reasoning
        self.traits = self._prober.traits(self.tool_format, formats.is_native)
        # In a format with tags, the markers frame every message.
        if (reasoning := self.reasoning_format) and not reasoning.tags:
            reasoning_markers = [*reasoning_markers, reasoning.start, reasoning.end]

        named = tokenizer.chat_template
        sources = list(named.values()) if isinstance(named, dict) else [self.source]
        samples = {source: TemplateProber(partial(self._probe, chat_template=source)).samples() for source in sources}
        our_text = [*_THINK_TAGS, *RESULT_TAGS, *reasoning_markers, *self.tool_format.literals]
        written = "\0".join([*our_text, *map(literal_text, sources), *samples.values()])
        self.controls = ControlTokens(tokenizer, None if allow_control_tokens else written)
        self._token_variables: Json = {
            name: self.controls.mark(token)
            for name, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str)
        }
        self._marked = {
            source: source if allow_control_tokens else self._mark(source, samples[source]) for source in sources
        }
        in_use = {spelling for _, spelling in self.controls.find(written)}
        in_markers = {spelling for marker in reasoning_markers for _, spelling in self.controls.find(marker)}
        markers = sorted({*_THINK_TAGS, *in_markers, *filter(self._prober.cuts_answers_at, in_use)})
        self._fitter = ConversationFitter(self.traits, self.tool_format, self.controls, markers)

    def render(self, chat: Chat) -> Rendered:
        if not self.source:
            advice = "send a prompt instead, or start the server with --chat-template"
            raise InvalidRequestError(f"messages: the model has no chat template; {advice}", "messages")
        if reserved := _RESERVED & chat.chat_template_kwargs.keys():
            param = "chat_template_kwargs"
            raise InvalidRequestError(f"{param}: {min(reserved)} cannot be set here", param)
        messages, tools = as_dicts(chat.messages), [tool.model_dump(exclude_none=True) for tool in chat.tools]
        try:
            if not self.controls.has_mark(json.dumps([messages, tools, chat.chat_template_kwargs], ensure_ascii=False)):
                marked, turn = self._first_accepted(chat, messages, tools)
                return Rendered(self.controls.unmark(marked), self.controls.unmark(turn), self.controls.placed(marked))
        except jinja2.TemplateSyntaxError as error:
            advice = "start the server with --chat-template"
            raise RequestError(f"the model's chat template is broken ({first_line(error)}); {advice}") from error
        except MemoryError:
            raise
        except Exception as error:  # a template can refuse a conversation with any exception
            reason = self.controls.unmark(first_line(error))
            raise InvalidRequestError(f"messages: the chat template says: {reason}", "messages") from error
        raise lone_surrogate_error("messages")

    def _first_accepted(self, chat: Chat, messages: list[Json], tools: list[Json]) -> tuple[str, str]:
        """Returns the marked prompt and turn. If the template refuses every form, its first error is raised."""
        settings = self._token_variables | self._effort(chat.reasoning_effort) | chat.chat_template_kwargs
        errors = []
        for fitted, shown in self._forms(messages, tools, chat.continue_final_message):
            source = self._marked[self._tokenizer.get_chat_template(None, shown or None)]
            given = fitted if self.traits.string_content else with_content_parts(fitted)
            apply = partial(self._apply, given, chat_template=source, tools=shown or None, **settings)
            try:
                if chat.continue_final_message:
                    return apply(continue_final_message=True), fitted[-1]["content"]
                prompt = apply(add_generation_prompt=chat.add_generation_prompt is not False)
                return prompt, _added_text(apply(), prompt)
            except MemoryError:
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _forms(
        self, messages: list[Json], tools: list[Json], continued: bool
    ) -> Iterator[tuple[list[Json], list[Json]]]:
        """Yields the messages, and the tools to pass to the template, in ever simpler forms.

        Probes find what a template silently drops, but they cannot foresee every conversation that it refuses.
        """
        described, shown = ([], tools) if self.traits.tools else (tools, [])
        if not self.traits.definitions:
            shown = [self._simplified(tool) if has_definitions(tool) else tool for tool in shown]
        fitted = self._fitter.fit(messages, described, continued)
        yield fitted, shown
        if shown and not self._prober.takes(shown):
            shown = [tool if self._prober.takes([tool]) else self._simplified(tool) for tool in shown]
            yield fitted, shown
        strictest = replace(self.traits, calls=False, results=False, later_system=frozenset())
        for fitter in (self._fitter, replace(self._fitter, traits=strictest)):
            if (
                stricter := with_alternating_roles(fitter.fit(messages, described, continued), self.traits.opening)
            ) != fitted:
                fitted = stricter
                yield fitted, shown

    def _simplified(self, tool: Json) -> Json:
        return next((form for form in simpler_forms(tool) if self._prober.takes([form])), tool)

    def _effort(self, wanted: str | None) -> Json:
        if not wanted:
            return {}
        nearest = self.traits.effort(wanted)
        return thinking_settings(wanted != "none") | ({"reasoning_effort": nearest} if nearest else {})

    def _mark(self, source: str, expected: str) -> str:
        def render_samples(source: str) -> str:
            return TemplateProber(partial(self._probe, chat_template=source, **self._token_variables)).samples()

        marked = marked_source(source, self.controls, render_samples)
        rendered = render_samples(marked)
        if self.controls.unmark(rendered) != expected or any(self.controls.find(rendered)):
            problem = "the chat template's own control tokens cannot be told from a user's text"
            raise StartupError(f"{problem}: give another --chat-template, or --allow-control-tokens")
        return marked

    def _probe(self, messages: list[Json], chat_template: str | None = None, **settings: Any) -> str:
        """Renders with a fixed date, so that two renderings can be compared."""
        source = chat_template or self._tokenizer.get_chat_template(None, settings.get("tools"))
        return self._apply(messages, chat_template=_STOPPED_CLOCK + source, **settings)

    def _apply(self, messages: list[Json], **settings: Any) -> str:
        return cast(str, self._tokenizer.apply_chat_template(messages, tokenize=False, **settings))


def _added_text(conversation: str, prompt: str) -> str:
    """Returns the rest of `prompt` from where it first differs from `conversation`."""
    if prompt.startswith(conversation):
        return prompt[len(conversation) :]
    return prompt[common_prefix_length(conversation, prompt) :]
