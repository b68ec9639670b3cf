"""Rendering a conversation. What a model's template would silently drop is written into the messages instead."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, cast

import jinja2
from transformers import PreTrainedTokenizerBase

from outrider.api.body_size import EmbeddedJson
from outrider.api.schema.prompts import Chat, Message, ToolCall
from outrider.api.tools import LLAMA3, TAGGED
from outrider.errors import InvalidRequestError, RequestError, first_line

Json = dict[str, Any]

_RESERVED = {
    *("conversation", "messages", "tools", "documents", "chat_template", "tokenize", "tokenizer_kwargs"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask", "self"),
}
_TOOL_INSTRUCTIONS = """You can call the following functions:
{tools}

To call one, write exactly this, once for each call:
{example}"""


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")
        self.tool_format = LLAMA3 if "ipython" in self.source and TAGGED.trigger not in self.source else TAGGED

        user = {"role": "user", "content": "?"}
        tool = {"type": "function", "function": {"name": "probe_name", "description": "", "parameters": {}}}
        call = {"id": "probe0000", "type": "function", "function": {"name": "probe_call", "arguments": {}}}
        result = {"role": "tool", "tool_call_id": "probe0000", "content": "probe_result"}
        described = self._probe([user], tools=[tool])
        self._shows_tools = "probe_name" in described and self.tool_format.trigger in described
        self._shows_system = "probe_system" in self._probe([{"role": "system", "content": "probe_system"}, user])
        shown = self._probe([user, {"role": "assistant", "content": "", "tool_calls": [call] * 2}])
        self._shows_calls = self._shows_tools and shown.count("probe_call") == 2
        asked = [user, {"role": "assistant", "content": "!"}]
        shown, as_user = (self._probe([*asked, result | {"role": role}]) for role in ("tool", "user"))
        self._shows_results = self._shows_tools and "probe_result" in shown and shown != as_user

    def render(self, chat: Chat) -> tuple[str, str]:
        """The prompt, and the end of it that belongs to the turn that the model is to write."""
        if not self.source:
            advice = "send a prompt instead, or start the server with --chat-template"
            raise InvalidRequestError(f"messages: the model has no chat template; {advice}", "messages")
        for name in sorted(_RESERVED & chat.chat_template_kwargs.keys()):
            raise InvalidRequestError(f"chat_template_kwargs: {name} cannot be set here", "chat_template_kwargs")
        effort = chat.reasoning_effort
        settings: Json = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        settings |= chat.chat_template_kwargs

        messages = self._messages(chat.messages)
        tools = [tool.model_dump(exclude_none=True) for tool in chat.tools]
        if tools and self._shows_tools:
            settings["tools"] = tools
        elif tools:
            messages = self._with_instructions(messages, tools)
        try:
            if chat.continue_final_message:
                prompt = self._apply(messages, continue_final_message=True, **settings)
                return prompt, messages[-1]["content"]
            prompt = self._apply(messages, add_generation_prompt=chat.add_generation_prompt is not False, **settings)
            return prompt, _beyond(self._apply(messages, **settings), prompt)
        except jinja2.TemplateSyntaxError as error:
            advice = "start the server with --chat-template"
            raise RequestError(f"the model's chat template is broken ({first_line(error)}); {advice}") from error
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and refuses a conversation in any way it likes
            raise InvalidRequestError(f"messages: the chat template says: {first_line(error)}", "messages") from error

    def _messages(self, messages: Sequence[Message]) -> list[Json]:
        rendered: list[Json] = []
        embedded = EmbeddedJson()
        for are_results, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
            if are_results and not self._shows_results:  # as one turn, since roles may have to alternate
                results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
                rendered.append({"role": "user", "content": "\n".join(results)})
            else:
                rendered += [self._message(message, embedded) for message in run]
        return rendered

    def _message(self, message: Message, embedded: EmbeddedJson) -> Json:
        optional = {"name": message.name, "tool_call_id": message.tool_call_id}
        fields: Json = {name: value for name, value in optional.items() if value is not None}
        fields |= {"role": "system" if message.role == "developer" else message.role, "content": message.content or ""}
        if reasoning := message.reasoning or message.reasoning_content:
            fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if message.tool_calls and self._shows_calls:
            fields["tool_calls"] = [_with_decoded_arguments(call, embedded) for call in message.tool_calls]
        elif message.tool_calls:
            calls = [self.tool_format.write(c.function.name, c.function.arguments) for c in message.tool_calls]
            fields["content"] = "\n".join(filter(None, [fields["content"], *calls]))
        return fields

    def _with_instructions(self, messages: list[Json], tools: Sequence[Json]) -> list[Json]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.tool_format.write("function_name", '{"argument_name": "value"}')
        instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=example)
        first, *rest = messages
        if first["role"] != "system" and self._shows_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]

    def _apply(self, messages: list[Json], **settings: Any) -> str:
        return cast(str, self._tokenizer.apply_chat_template(messages, tokenize=False, **settings))

    def _probe(self, messages: list[Json], **settings: Any) -> str:
        with contextlib.suppress(Exception):
            return self._apply(messages, **settings)
        return ""


def _with_decoded_arguments(call: ToolCall, embedded: EmbeddedJson) -> Json:
    """Templates expect an object. A call that was cut short is left as it was written."""
    fields = call.model_dump()
    with contextlib.suppress(ValueError, RecursionError):
        fields["function"]["arguments"] = embedded.parse(call.function.arguments or "{}")
    return fields


def _beyond(conversation: str, prompt: str) -> str:
    """What `prompt` has after it parts from `conversation`."""
    if prompt.startswith(conversation):
        return prompt[len(conversation) :]
    return prompt[
        next((i for i, (a, b) in enumerate(zip(conversation, prompt, strict=False)) if a != b), len(prompt)) :
    ]
