"""The model as the front ends see it, and the conversion of a request's fields to tokens and sampling settings."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from outrider.api import limits, tokenizing
from outrider.api.body_size import TOO_LARGE, max_text_bytes
from outrider.api.chat.template import ChatTemplate
from outrider.api.constraints import AnswerSpec
from outrider.api.reasoning import reasoning_of
from outrider.api.schema.options import ReasoningConfig, RequestOptions, SamplingDefaults
from outrider.api.schema.prompts import Chat, Message, RawPrompt
from outrider.cluster.requests.request import BeamSettings, Request
from outrider.errors import InvalidRequestError, UnknownModelError
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import Distribution, ExternalDraft, Sampling, SequenceSettings, TokenSequence

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: PreTrainedTokenizerBase
    template: ChatTemplate
    vocabulary: Vocabulary
    defaults: SamplingDefaults
    reasoning: ReasoningConfig | None  # from --reasoning-config
    max_model_len: int  # no more than the KV pool holds
    max_draft_len: int
    request_timeout: float | None
    fingerprint: str

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise UnknownModelError(f"model: {name!r} does not exist; this server has {self.name!r}")

    def as_user_turn(self, text: str) -> Chat | RawPrompt:
        """Wraps `text` as a user's message if the model has a chat template, and otherwise as a raw prompt."""
        return Chat(messages=[Message(role="user", content=text)]) if self.template.source else RawPrompt(prompt=text)

    def tokenize(self, source: Chat | RawPrompt) -> list[int]:
        return self._prompt(source, must_fit=False)[0]

    def detokenize(self, tokens: list[int], param: str = "tokens") -> str:
        self._check_ids(tokens, param)
        limit, pieces = max_text_bytes(self.max_model_len), self.vocabulary.pieces
        if sum(len(pieces[token]) for token in tokens) > limit:
            raise InvalidRequestError(f"{param}: they spell more than {limit:,} bytes", param, TOO_LARGE)
        return tokenizing.decode(self.tokenizer, tokens)

    def requests(
        self,
        sources: Sequence[Chat | RawPrompt],
        options: RequestOptions,
        answer: AnswerSpec,
        default_max_tokens: int | None,
    ) -> list[Request]:
        """Returns a request for each prompt, without its grammar.

        Anything that could fail in a worker is refused here.
        """
        self.check_name(options.model)
        self._check_ids(options.stop_token_ids, "stop_token_ids")
        self._check_ids(options.logit_bias, "logit_bias")
        if (options.speculation.draft_len or 0) > self.max_draft_len:
            param = "speculation.draft_len"
            raise InvalidRequestError(f"{param}: the server's --max-draft-len is {self.max_draft_len}", param)

        # `ignore_eos` does not apply under a grammar, because nothing can follow the grammar's end.
        eos = frozenset() if options.ignore_eos and not answer.grammar else self.vocabulary.eos
        shared = SequenceSettings(
            sampling=self._sampling(options, eos),
            logprobs=options.top_n,
            report_forced=options.return_token_origins,
            external_draft=self._external_draft(options),
        )
        limits.check_settings(len(sources), shared.ByteSize())
        beams = BeamSettings(tuple(options.beam_width or [options.n]), options.length_penalty, options.early_stopping)
        common = Request(
            prompt=(),
            max_tokens=0,
            settings=shared,
            n=options.n,
            beams=beams if options.use_beam_search else None,
            eos_token_ids=eos,
            stop_token_ids=frozenset(options.stop_token_ids),
            stop=tuple(options.stop),
            include_stop=options.include_stop_str_in_output,
            skip_special_tokens=options.skip_special_tokens,
            split_reasoning=isinstance(sources[0], Chat),
            prompt_logprobs=options.prompt_top_n,
            timeout=min(filter(None, [options.timeout, self.request_timeout]), default=None),
            priority=options.priority,
            cache_salt=options.cache_salt or "",
            max_draft_len=0 if options.use_beam_search else options.speculation.max_draft_len,
            draft_len=options.speculation.draft_len,
            draft_width=options.speculation.draft_width,
        )

        requests = {}
        prompt_tokens = output_tokens = 0
        keep = self._tokens_to_keep(options, default_max_tokens)
        # The longest prompt goes first: it is the likeliest to be refused, which saves tokenising the others.
        for index, source in sorted(enumerate(sources), key=lambda each: -_length(each[1])):
            prompt, turn = self._prompt(source, must_fit=keep is None)
            if keep and len(prompt) > keep:
                prompt = prompt[-keep:]
                turn = turn if isinstance(source, Chat) else self._prompt_text(prompt)
            max_tokens = self._max_tokens(source, len(prompt), options, default_max_tokens)
            prompt_tokens, output_tokens = prompt_tokens + len(prompt), output_tokens + max_tokens
            limits.check_prompt(len(prompt), len(shared.external_draft.tokens), options)
            limits.check_totals(prompt_tokens, output_tokens, options)
            reasoning = reasoning_of(source, options, self.reasoning, self.template, turn, answer)
            settings = SequenceSettings(prompt_len=len(prompt), reasoning=reasoning)
            settings.MergeFrom(shared)
            settings.sampling.seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
            requests[index] = replace(common, prompt=tuple(prompt), max_tokens=max_tokens, settings=settings)
        return [requests[index] for index in range(len(sources))]

    def _tokens_to_keep(self, options: RequestOptions, default_max_tokens: int | None) -> int | None:
        """Returns how many tokens to keep from the end of a prompt, or None if prompts are not truncated."""
        if (keep := options.truncate_prompt_tokens) == 0:
            param = "truncate_prompt_tokens"
            raise InvalidRequestError(f"{param}: must be at least 1, or -1 for as many as there is room for", param)
        if keep != -1:
            return keep
        output = max(default_max_tokens or 1, options.min_tokens) if options.max_tokens is None else options.max_tokens
        return max(self.max_model_len - output, 1)

    def _max_tokens(self, source: Chat | RawPrompt, length: int, options: RequestOptions, default: int | None) -> int:
        """Returns the limit on the output after a prompt of `length` tokens."""
        room = self.max_model_len - length
        if not length:
            raise InvalidRequestError(f"{_param(source)}: is empty", _param(source))
        if room < 0 or (room == 0 and options.max_tokens != 0):
            raise self._too_long(_param(source), f"the prompt has {length} and leaves none for output")
        if options.max_tokens is None:
            wanted = default or limits.longest_output(length, options) or room
            return min(room, max(wanted, options.min_tokens))
        if options.max_tokens > room:
            raise self._too_long("max_tokens", f"{length} of prompt and {options.max_tokens} of output are more")
        return options.max_tokens

    def _sampling(self, options: RequestOptions, eos: Collection[int]) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            candidates = (getattr(options, name), getattr(self.defaults, name), neutral)
            return next(value for value in candidates if value is not None)

        temperature, repetition_penalty = setting("temperature", 1.0), setting("repetition_penalty", 1.0)
        spellings = set(options.bad_words)
        for word in options.bad_words:
            bare = word.lstrip(" ")
            spellings.update([bare, f" {bare}"])
        bad_words = [self._encode(word, "bad_words") for word in sorted(spellings)]
        return Sampling(
            temperature=temperature if temperature >= _GREEDY_BELOW else 0,
            top_p=max(setting("top_p", 1.0), 1e-9),
            top_k=min(max(setting("top_k", 0), 0), len(self.vocabulary)),
            min_p=setting("min_p", 0.0),
            logit_bias=options.logit_bias,
            repetition_penalty=None if repetition_penalty == 1 else repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            bad_words=[TokenSequence(tokens=tokens) for tokens in bad_words if tokens],
            min_tokens=options.min_tokens,
            end_tokens={*eos, *options.stop_token_ids},
        )

    def _external_draft(self, options: RequestOptions) -> ExternalDraft | None:
        if options.prediction:
            tokens = self._encode(options.prediction.content, "prediction.content")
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

    def _prompt(self, source: Chat | RawPrompt, must_fit: bool) -> tuple[list[int], str]:
        """Returns the prompt's tokens, and the text at its end from which the model continues."""
        if isinstance(source, Chat):
            tokenizing.check_characters(_length(source), "messages", self.max_model_len)  # before rendering copies it
            text, turn, placed = self.template.render(source)
            controls = self.template.controls
            tokens = tokenizing.encode_chat(self.tokenizer, controls, text, placed, self.max_model_len, must_fit)
            self._check_ids(tokens, "messages")
            return tokens, turn
        if isinstance(source.prompt, str):
            return self._encode(source.prompt, "prompt", source.add_special_tokens, must_fit), source.prompt
        self._check_ids(source.prompt, "prompt")
        return source.prompt, self._prompt_text(source.prompt)

    def _prompt_text(self, prompt: Sequence[int]) -> str:
        """Returns the prompt's text, or an empty string if the prompt is too long to be served."""
        return self.vocabulary.spell(prompt).decode(errors="replace") if len(prompt) <= self.max_model_len else ""

    def _encode(self, text: str, param: str, add_special_tokens: bool = False, must_fit: bool = True) -> list[int]:
        tokens = tokenizing.encode(self.tokenizer, text, param, add_special_tokens, self.max_model_len, must_fit)
        self._check_ids(tokens, param)
        return tokens

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = len(self.vocabulary)
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise InvalidRequestError(f"{param}: {token} is outside the vocabulary of {size}", param)

    def _too_long(self, param: str, detail: str) -> InvalidRequestError:
        return tokenizing.too_long_error(param, self.max_model_len, detail)


def _length(source: Chat | RawPrompt) -> int:
    """Returns the length in characters, or in tokens for a prompt that is given as ids."""
    if isinstance(source, Chat):
        return sum(len(message.content or "") for message in source.messages)
    return len(source.prompt)


def _param(source: Chat | RawPrompt) -> str:
    return "messages" if isinstance(source, Chat) else "prompt"
