"""What the front ends know about the model, and how they turn a request's fields into tokens and settings."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from outrider.api.chat_template import ChatTemplate
from outrider.api.constraints import Answer, reasoning_of
from outrider.api.schema.options import Options, ReasoningConfig, SamplingDefaults
from outrider.api.schema.prompts import Chat, Message, Text
from outrider.cluster.request import BeamSettings, Request
from outrider.errors import InvalidRequestError, UnknownModelError
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Distribution, ExternalDraft, Sampling, SequenceSettings, TokenSequence

_GREEDY_BELOW = 1e-5
_MOST_CHARACTERS_PER_TOKEN = 128


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: PreTrainedTokenizerBase
    template: ChatTemplate
    vocabulary: Vocabulary
    defaults: SamplingDefaults
    reasoning: ReasoningConfig | None
    max_model_len: int  # no more than the KV pool holds
    max_draft_len: int
    request_timeout: float | None
    fingerprint: str

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise UnknownModelError(f"model: {name!r} does not exist; this server has {self.name!r}")

    def asked(self, text: str) -> Chat | Text:
        """As a user's message, if the model has a chat template."""
        return Chat(messages=[Message(role="user", content=text)]) if self.template.source else Text(prompt=text)

    def tokenize(self, source: Chat | Text) -> list[int]:
        return self._prompt(source)[0]

    def detokenize(self, tokens: list[int], param: str = "tokens") -> str:
        self._check_ids(tokens, param)
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def request(self, source: Chat | Text, options: Options, answer: Answer, default_max_tokens: int | None) -> Request:
        """Everything that could go wrong in a worker is refused here. The grammar is still to be added."""
        self.check_name(options.model)
        self._check_ids(options.stop_token_ids, "stop_token_ids")
        self._check_ids(options.logit_bias, "logit_bias")
        if (options.speculation.draft_len or 0) > self.max_draft_len:
            param = "speculation.draft_len"
            raise InvalidRequestError(f"{param}: the server's --max-draft-len is {self.max_draft_len}", param)

        prompt, turn = self._prompt(source)
        room = self.max_model_len - len(prompt)
        if not prompt:
            raise InvalidRequestError(f"{_param(source)}: is empty", _param(source))
        if room < (options.max_tokens != 0):
            raise self._too_long(_param(source), f"the prompt has {len(prompt)} and leaves none for output")
        if options.max_tokens and options.max_tokens > room:
            raise self._too_long("max_tokens", f"{len(prompt)} of prompt and {options.max_tokens} of output are more")
        default_max_tokens = min(room, max(default_max_tokens or room, options.min_tokens))

        # A grammar ends with an end of sequence, and nothing can follow that.
        eos = frozenset() if options.ignore_eos and not answer.structure else self.vocabulary.eos
        settings = SequenceSettings(
            prompt_len=len(prompt),
            sampling=self._sampling(options, eos),
            logprobs=options.top_n,
            report_forced=options.return_token_origins,
            external_draft=self._external_draft(options),
            reasoning=reasoning_of(source, options, self.reasoning, turn, answer, self.template.tool_format.trigger),
        )
        beams = BeamSettings(tuple(options.beam_width or [options.n]), options.length_penalty, options.early_stopping)
        return Request(
            prompt=tuple(prompt),
            max_tokens=default_max_tokens if options.max_tokens is None else options.max_tokens,
            settings=settings,
            n=options.n,
            beams=beams if options.use_beam_search else None,
            eos_token_ids=eos,
            stop_token_ids=frozenset(options.stop_token_ids),
            stop=tuple(options.stop),
            split_reasoning=isinstance(source, Chat),
            prompt_logprobs=options.prompt_top_n,
            timeout=min(filter(None, [options.timeout, self.request_timeout]), default=None),
            max_draft_len=0 if options.use_beam_search else options.speculation.max_draft_len,
            draft_len=options.speculation.draft_len,
            draft_width=options.speculation.draft_width,
        )

    def _sampling(self, options: Options, eos: Collection[int]) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            candidates = (getattr(options, name), getattr(self.defaults, name), neutral)
            return next(value for value in candidates if value is not None)

        temperature, repetition_penalty = setting("temperature", 1.0), setting("repetition_penalty", 1.0)
        spellings = {space + word.lstrip(" ") for word in options.bad_words for space in ("", " ")} | {
            *options.bad_words
        }
        bad_words = [self._encode(word, "bad_words", add_special_tokens=False) for word in sorted(spellings)]
        return Sampling(
            temperature=temperature if temperature >= _GREEDY_BELOW else 0,
            top_p=max(setting("top_p", 1.0), 1e-9),
            top_k=min(max(setting("top_k", 0), 0), len(self.vocabulary)),
            min_p=setting("min_p", 0.0),
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            logit_bias=options.logit_bias,
            repetition_penalty=None if repetition_penalty == 1 else repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            bad_words=[TokenSequence(tokens=tokens) for tokens in bad_words if tokens],
            min_tokens=options.min_tokens,
            end_tokens={*eos, *options.stop_token_ids},
        )

    def _external_draft(self, options: Options) -> ExternalDraft | None:
        if options.prediction:
            tokens = self._encode(options.prediction.content, "prediction.content", add_special_tokens=False)
            draft = ExternalDraft(tokens=tokens)
        elif given := options.external_draft:
            self._check_ids(given.token_ids, "external_draft.token_ids")
            for index, sparse in enumerate(given.distributions):
                self._check_ids(sparse.token_ids, f"external_draft.distributions.{index}.token_ids")
            distributions = given.distributions if given.acceptance == "classic" else []
            draft = ExternalDraft(
                tokens=given.token_ids,
                distributions=[Distribution(tokens=d.token_ids, probabilities=d.normalized) for d in distributions],
            )
        else:
            return None
        if len(draft.tokens) > self.max_model_len:
            raise self._too_long(
                "prediction" if options.prediction else "external_draft", f"it has {len(draft.tokens)}"
            )
        return draft

    def _prompt(self, source: Chat | Text) -> tuple[list[int], str]:
        """The tokens, and the text that the model is to go on from."""
        if isinstance(source, Chat):
            text, turn = self.template.render(source)
            return self._encode(text, "messages", add_special_tokens=False), turn
        if isinstance(source.prompt, str):
            return self._encode(source.prompt, "prompt", source.add_special_tokens), source.prompt
        self._check_ids(source.prompt, "prompt")
        return source.prompt, self.vocabulary.spell(source.prompt).decode(errors="replace")

    def _encode(self, text: str, param: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * max(self.max_model_len, 8192):
            raise self._too_long(param, f"it has {len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{param}: has a lone surrogate, which is not valid Unicode", param) from None
        tokens = list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        self._check_ids(tokens, param)
        return tokens

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = len(self.vocabulary)
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise InvalidRequestError(f"{param}: {token} is outside the vocabulary of {size}", param)

    def _too_long(self, param: str, detail: str) -> InvalidRequestError:
        message = f"{param}: the maximum context length is {self.max_model_len} tokens, but {detail}"
        return InvalidRequestError(message, param, "context_length_exceeded")


def _param(source: Chat | Text) -> str:
    return "messages" if isinstance(source, Chat) else "prompt"
