"""The request fields with which a caller supplies its own draft of the output."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from outrider.api.schema.base import FieldError, Schema
from outrider.api.schema.prompts import text_of

_ROUNDING = 0.01  # the sum of 16-bit probabilities can exceed 1 by this much


class Prediction(Schema):
    type: Literal["content"] = "content"
    content: Annotated[str, BeforeValidator(lambda content: text_of(content, separator=""))]


class Distribution(Schema):
    token_ids: list[int] = Field(fail_fast=True)
    probabilities: list[Annotated[float, Field(ge=0, le=1)]] = Field(fail_fast=True)

    @property
    def normalized(self) -> list[float]:
        total = math.fsum(self.probabilities)
        return [probability / total for probability in self.probabilities]

    @model_validator(mode="after")
    def _is_a_distribution(self) -> Self:
        if len(self.probabilities) != len(self.token_ids):
            raise FieldError("probabilities", f"needs one for each of the {len(self.token_ids)} token_ids")
        if len(set(self.token_ids)) < len(self.token_ids):
            raise FieldError("token_ids", "has a token twice")
        if (total := math.fsum(self.probabilities)) > 1 + _ROUNDING:
            raise FieldError("probabilities", f"sum to {total:g}, which is more than 1")
        return self


class ExternalDraft(Schema):
    token_ids: list[int] = Field(default=[], fail_fast=True)
    distributions: list[Distribution] = Field(default=[], fail_fast=True)
    acceptance: Literal["exact", "classic"] = "exact"

    @model_validator(mode="after")
    def _could_have_been_sampled(self) -> Self:
        if (self.distributions or self.acceptance == "classic") and len(self.distributions) != len(self.token_ids):
            raise FieldError("distributions", f"needs one for each of the {len(self.token_ids)} token_ids")
        for index, (token, sparse) in enumerate(zip(self.token_ids, self.distributions, strict=False)):
            if token not in sparse.token_ids or not sparse.probabilities[sparse.token_ids.index(token)]:
                raise FieldError(f"distributions.{index}", f"gives no probability to its own token, {token}")
        return self
