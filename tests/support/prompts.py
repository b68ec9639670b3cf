"""Tokenizers for real chat templates, and builders for the messages of a conversation."""

import functools
import json
import re

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from outrider.api import tokenizing
from outrider.api.chat.template import ChatTemplate
from outrider.api.schema.prompts import Chat
from tests.support import templates, tiny

_QUICK = {"gemma", "gemma4", "gptoss", "llama3_1", "mistral", "mistral_medium_3_5", "phi4_mini", "qwen3_5_think"}
_QUICK |= {"deepseek_r1_distill", "idefics3"}
REAL = [pytest.param(name, marks=[] if name in _QUICK else [pytest.mark.slow]) for name in templates.names()]
_TAG = re.compile(r"""<\|"\|>|<[^\s<>'"{}]{2,30}>|\[/?[A-Z_]{4,}\]""")
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]


def tokenizer_for(source):
    """Every tag in the template is a token, and those with bars are special."""
    backend = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    tags = sorted({*_TAG.findall(source), *_ROLES, "<think>", "</think>", "<tool_call>", "<tool_response>"})
    backend.add_tokens([AddedToken(tag, special="|" in tag, normalized=False) for tag in tags])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)


class Prompter:
    def __init__(self, tokenizer, **options):
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, **options)

    def render(self, messages, **fields):
        return self.template.render(Chat.parse({"messages": messages} | fields))

    def text(self, messages, **fields):
        return self.render(messages, **fields).text

    def ids(self, messages, context=1 << 17, **fields):
        text, _, placed = self.render(messages, **fields)
        return tokenizing.encode_chat(self.tokenizer, self.template.controls, text, placed, context, must_fit=True)

    def added(self, messages, **fields):
        """The added tokens in the prompt."""
        added = self.tokenizer.added_tokens_decoder
        return [added[token].content for token in self.ids(messages, **fields) if token in added]


@functools.cache
def real(name, own_tools=True):
    """Without `own_tools`, Outrider writes the calls, in a format that is not the template's."""
    return Prompter(tokenizer_for(templates.template(name)), tool_parser=None if own_tools else "seed_oss")


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **fields):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def call(call_id, name, arguments):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}
