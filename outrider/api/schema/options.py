"""The request fields that control generation: sampling, stopping, beams, formats and speculation."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, Strict, model_validator

from outrider.api.schema.base import FieldError, JsonObject, Schema, decoded_json, one_error
from outrider.api.schema.drafts import ExternalDraft, Prediction
from outrider.shapes import WIDEST_DRAFT

MAX_CHOICES = 128
MAX_BEAM_WIDTH = 64
MAX_TOP_LOGPROBS = 100


def _as_list(value: object) -> object:
    if isinstance(value, list):
        return value
    return [] if value == "" else [value]


_one_or_many = BeforeValidator(_as_list)
_Phrase = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[list[_Phrase], _one_or_many, Field(max_length=64)]
_TopN = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Speculation(Schema):
    max_draft_len: int | None = Field(default=None, ge=0)
    draft_len: int | None = Field(default=None, ge=0)
    draft_width: int | None = Field(default=None, ge=1, le=WIDEST_DRAFT)


class JsonSchemaFormat(Schema):
    IGNORED = frozenset({"name", "description"})

    json_schema: JsonObject = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise FieldError("json_schema", "is required")
        return self


class StructuredOutputs(Schema):
    json_schema: JsonObject | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, max_length=65536, fail_fast=True)
    grammar: str | None = None
    structural_tag: JsonObject | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice, grammar and structural_tag")
        return self


class ReasoningConfig(Schema):
    start: _Phrase = "<think>"
    end: _Phrase = "</think>"
    separator: str = Field(default="\n\n", max_length=256)
    answer_tags: list[_Phrase] = Field(default=[], max_length=16)


class SamplingDefaults(Schema):
    """The fields that default to the model's generation_config.json."""

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)


class RequestOptions(SamplingDefaults):
    EQUIVALENTS: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["guided_json", "json_schema", "format"], "structured_outputs.json"),
        **dict.fromkeys(["guided_regex", "regex"], "structured_outputs.regex"),
        **dict.fromkeys(["guided_grammar", "grammar", "ebnf"], "structured_outputs.grammar"),
        "guided_choice": "structured_outputs.choice",
        "structural_tag": "structured_outputs.structural_tag",
        **dict.fromkeys(["n_predict", "num_predict", "max_new_tokens"], "max_tokens"),
        **dict.fromkeys(["max_output_tokens", "max_completion_tokens"], "max_tokens"),
        "min_new_tokens": "min_tokens",
        "repeat_penalty": "repetition_penalty",
        "stop_sequences": "stop",
        "no_stop_trim": "include_stop_str_in_output",
        "random_seed": "seed",
        "do_sample": "temperature, which is greedy at 0",
        "n_probs": "logprobs and top_logprobs",
        "num_return_sequences": "n",
        "num_beams": "use_beam_search and beam_width",
        "thinking_budget": "thinking_token_budget",
        "num_speculative_tokens": "speculation.draft_len",
        "extra_body": "its fields at the top level of the request",
    }

    model: str | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    speculation: Speculation = Speculation()
    prediction: Prediction | None = None
    external_draft: ExternalDraft | None = None
    return_token_origins: bool = False
    timeout: float | None = Field(default=None, gt=0, le=86400)
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, lt=2**31)

    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    stop: Stops = Field(default=[])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, fail_fast=True
    )
    bad_words: list[_Phrase] = Field(default=[], max_length=1024)

    logprobs: Annotated[bool | _TopN, one_error(f"must be true, false or from 0 to {MAX_TOP_LOGPROBS}")] = False
    top_logprobs: _TopN = 0
    prompt_logprobs: _TopN | None = None

    use_beam_search: bool = False
    beam_width: Annotated[list[Annotated[int, Field(ge=1, le=MAX_BEAM_WIDTH)]], _one_or_many] = Field(
        default=[], max_length=1024
    )
    length_penalty: float = Field(default=1, ge=-10, le=10)
    early_stopping: Annotated[
        bool | Literal["never"],
        one_error('must be true, false or "never"'),
        BeforeValidator(lambda value: value == "true" if value in ("true", "false") else value),
    ] = False

    response_format: Annotated[ResponseFormat, BeforeValidator(decoded_json)] = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    reasoning_config: ReasoningConfig | None = None
    thinking_token_budget: int | None = Field(default=None, ge=0, lt=2**31)

    @property
    def sequences(self) -> int:
        """The largest number of sequences that one prompt has at any time."""
        return max([self.n, *self.beam_width])

    @property
    def top_n(self) -> int | None:
        """The number of alternatives to report for each output token, or None for no log probabilities.

        Chat sends `logprobs` as a flag, with `top_logprobs`. Completions send the number in `logprobs`.
        """
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs else None
        return max(self.logprobs, self.top_logprobs)

    @property
    def prompt_top_n(self) -> int | None:
        return self.prompt_logprobs

    @property
    def needs_output(self) -> bool:
        return self.prompt_logprobs is None

    @model_validator(mode="before")
    @classmethod
    def _bounded_bias(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(bias := fields.get("logit_bias"), dict) and len(bias) > 65536:
            raise FieldError("logit_bias", "may have at most 65536 entries")
        return fields

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.max_tokens == 0 and self.needs_output:
            raise FieldError("max_tokens", "must be 1 or more, except to score a prompt")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError("min_tokens", "is above max_tokens")
        if self.top_logprobs and self.logprobs is False:
            raise FieldError("top_logprobs", "needs logprobs")
        if self.beam_width and not self.use_beam_search:
            raise FieldError("beam_width", "needs use_beam_search")
        final_width = self.beam_width[-1] if self.beam_width else self.n
        if self.use_beam_search and self.n > min(final_width, MAX_BEAM_WIDTH):
            raise FieldError("n", "is above the beam width")
        if self.structured_outputs and self.response_format.type != "text":
            raise FieldError("structured_outputs", "cannot be combined with response_format")
        if self.external_draft:
            if self.prediction:
                raise FieldError("external_draft", "cannot be combined with prediction")
            if self.external_draft.acceptance == "classic" and (self.n > 1 or self.use_beam_search):
                raise FieldError("external_draft.acceptance", "can be classic for one sample only, not for n or beams")
        return self
