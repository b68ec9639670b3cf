"""A request as the coordinator takes it: tokenised, checked, and with every default filled in."""

from dataclasses import dataclass

from outrider.wire.worker_pb2 import Sampling


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling
    eos_token_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    max_draft_len: int | None = None  # caps the draft length
    draft_len: int | None = None  # fixes it
