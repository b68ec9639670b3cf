"""What the front ends know about the model, and how they turn a request's fields into tokens and settings."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

from outrider.api.schema import Chat, Options, Text
from outrider.cluster.request import Request
from outrider.errors import InvalidRequestError, UnknownModelError, first_line
from outrider.wire.worker_pb2 import Sampling

_GREEDY_BELOW = 1e-5
_MOST_CHARACTERS_PER_TOKEN = 128


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    eos_token_ids: frozenset[int]
    generation_defaults: Mapping[str, Any]
    max_model_len: int  # no more than the KV pool holds
    max_draft_len: int
    fingerprint: str

    def decode(self, tokens: Sequence[int]) -> str:
        text = self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return cast(str, text)

    def request(self, source: Chat | Text, options: Options, default_max_tokens: int | None = None) -> Request:
        """Everything that could go wrong in a worker is refused here."""
        if options.model not in (None, self.name):
            raise UnknownModelError(f"model: {options.model!r} does not exist; this server has {self.name!r}")
        self._check_ids(options.stop_token_ids, "stop_token_ids")
        if (options.speculation.draft_len or 0) > self.max_draft_len:
            param = "speculation.draft_len"
            raise InvalidRequestError(f"{param}: the server's --max-draft-len is {self.max_draft_len}", param)

        param = "messages" if isinstance(source, Chat) else "prompt"
        prompt = self._prompt(source, param)
        room = self.max_model_len - len(prompt)
        if room < 1:
            raise self._too_long(param, f"the prompt has {len(prompt)} and leaves none for output")
        if options.max_tokens and options.max_tokens > room:
            raise self._too_long("max_tokens", f"{len(prompt)} of prompt and {options.max_tokens} of output are more")
        return Request(
            prompt=tuple(prompt),
            max_tokens=min(room, options.max_tokens or default_max_tokens or room),
            sampling=self._sampling(options),
            eos_token_ids=frozenset() if options.ignore_eos else self.eos_token_ids,
            stop_token_ids=frozenset(options.stop_token_ids),
            max_draft_len=options.speculation.max_draft_len,
            draft_len=options.speculation.draft_len,
        )

    def _sampling(self, options: Options) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            candidates = (getattr(options, name), self.generation_defaults.get(name), neutral)
            return next(value for value in candidates if value is not None)

        temperature = setting("temperature", 1.0)
        return Sampling(
            temperature=temperature if temperature >= _GREEDY_BELOW else 0,
            top_p=max(setting("top_p", 1.0), 1e-9),
            top_k=min(max(setting("top_k", 0), 0), self.vocab_size),
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
        )

    def _prompt(self, source: Chat | Text, param: str) -> list[int]:
        if isinstance(source, Chat):
            tokens = self._encode(self._render(source), param, add_special_tokens=False)
        elif isinstance(source.prompt, str):
            tokens = self._encode(source.prompt, param, add_special_tokens=True)
        else:
            tokens = source.prompt
        if not tokens:
            raise InvalidRequestError(f"{param}: is empty", param)
        self._check_ids(tokens, param)
        return tokens

    def _render(self, chat: Chat) -> str:
        if not self.tokenizer.chat_template:
            advice = "send a prompt instead, or start the server with --chat-template"
            raise InvalidRequestError(f"messages: the model has no chat template; {advice}", "messages")
        messages = [message.model_dump(exclude_none=True) for message in chat.messages]
        try:
            return cast(str, self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and refuses a conversation in any way it likes
            raise InvalidRequestError(f"messages: the chat template says: {first_line(error)}", "messages") from error

    def _encode(self, text: str, param: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self.max_model_len:
            raise self._too_long(param, f"the prompt has {len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{param}: has a lone surrogate, which is not valid Unicode", param) from None
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _check_ids(self, tokens: Sequence[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise InvalidRequestError(f"{param}: {token} is outside the vocabulary of {self.vocab_size}", param)

    def _too_long(self, param: str, detail: str) -> InvalidRequestError:
        message = f"{param}: the maximum context length is {self.max_model_len} tokens, but {detail}"
        return InvalidRequestError(message, param, "context_length_exceeded")
