"""Any causal language model, run by `transformers`: one sequence at a time, each with a cache of its own."""

import copy
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from outrider.errors import StartupError
from outrider.kernels.interface import Kernels
from outrider.kernels.layout import Span
from outrider.kernels.transfer import upload_packed
from outrider.models.config import GenericConfig
from outrider.models.interface import Abilities, Indices, Moves, Output
from outrider.models.loading.generic import load_module
from outrider.models.loading.hub import explained
from outrider.models.loading.weights import Weights
from outrider.pages import Private

_CACHE_ARGUMENTS = ("cache", "state", "cache_params", "past_key_values")
_TRIAL_TOKENS = 8


@dataclass
class _State:
    cache: Any = None
    tokens: list[int] = field(default_factory=list)  # those that the cache has seen
    checkpoint: tuple[int, Any] = (0, None)  # an earlier length, and the cache as it was then


class GenericModel:
    """Takes chains only. A cache that cannot be cut back is copied before a draft, and restored after a rejection."""

    def __init__(
        self,
        config: GenericConfig,
        weights: Weights,
        kernels: Kernels,
        *,
        pages: int,
        max_len: int,
        trusted: bool = False,
        warnings: Sequence[str] = (),
    ) -> None:
        self.kernels = kernels
        self.progress, self.vocab_size = 0, config.vocab_size
        self._pages, self._max_len = pages, max_len
        self._warnings = warnings
        dtype = kernels.activation_dtype(weights.main_dtype)
        self._module = load_module(config, weights, dtype, trusted).to(kernels.device)
        self._arguments = inspect.signature(self._module.forward).parameters
        self._name = self._module.config.model_type
        if not (names := [name for name in _CACHE_ARGUMENTS if name in self._arguments]):
            raise StartupError(f"the architecture {self._name!r} is not supported: it keeps no cache")
        self._cache_argument = names[0]
        for layers in self._module.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._count_layer)
        self._crops, self._steps_singly = False, True
        with explained(f"transformers cannot run the model in {weights.folder}"):
            self._choose_shortcuts()

    def abilities(self) -> Abilities:
        warning = (
            f"transformers gives wrong logits when a {self._name} model is fed several tokens at once, "
            "so it is fed them singly, and cannot gain from speculation"
        )
        cache: Literal["private", "checkpointed"] = "private" if self._crops else "checkpointed"
        warnings = [*self._warnings, warning] if self._steps_singly else self._warnings
        return Abilities(self._pages, self._max_len, cache, "transformers", warnings)

    @torch.no_grad()
    def forward(
        self,
        tokens: Indices,
        spans: Sequence[Span],
        logit_rows: Indices,
        taps: Sequence[int] = (),
        moves: Moves | None = None,
        extras: Sequence[NDArray[Any]] = (),
    ) -> Output:
        tokens, logit_rows = np.asarray(tokens).tolist(), np.asarray(logit_rows).tolist()
        logits: dict[int, Tensor] = {}
        states: list[dict[int, Tensor]] = []
        for span, end in zip(spans, itertools.accumulate(span.rows for span in spans), strict=True):
            first = end - span.rows
            wanted = end - min((row for row in logit_rows if first <= row < end), default=end - 1)
            output = self._extend(span, list(tokens[first:end]), wanted, taps)
            logits.update(zip(range(end - wanted, end), output.logits, strict=True))
            states.append(output.hidden_states)
        stacked = torch.stack([logits[row] for row in logit_rows]) if logit_rows else output.logits[:0]
        return Output(stacked, _joined(states), extras=upload_packed(extras, self.kernels.device))

    def move(self, sources: Sequence[int], destinations: Sequence[int], group: int = 0) -> None:
        """There is nothing to move: its pages only account for memory."""

    def _extend(self, span: Span, tokens: list[int], wanted: int, taps: Sequence[int]) -> Output:
        """The logits of the last `wanted` tokens, and the hidden states of all."""
        if any(mask.bit_count() != mask.bit_length() for mask in span.tree_masks):  # in a chain, no mask has gaps
            raise ValueError("a model that runs on transformers takes chains only")
        state = (span.private or Private()).get(_State)
        replayed = self._rewind(state, span.start)
        if not self._crops and span.stored <= 1 < span.stored + len(span.tree_masks):  # a draft's first nodes
            state.checkpoint = len(state.tokens), copy.deepcopy(state.cache)

        fed = replayed + tokens
        pieces = [[token] for token in fed] if self._steps_singly and state.tokens else [fed]
        outputs = [self._feed(state, piece, min(wanted, len(piece)), taps) for piece in pieces]
        states = _joined([output.hidden_states for output in outputs])
        logits = torch.cat([output.logits for output in outputs[-wanted:]])
        return Output(logits, {layer: rows[len(replayed) :] for layer, rows in states.items()})

    def _rewind(self, state: _State, length: int) -> list[int]:
        """Go back to `length` tokens, or else further. Returns those that then have to be fed again."""
        if length > len(state.tokens):
            raise ValueError(f"cannot keep {length} of {len(state.tokens)} tokens")
        if length == len(state.tokens):
            return []
        kept = length
        if self._crops:
            state.cache.crop(length - len(state.tokens))
        else:
            kept, state.cache = state.checkpoint if state.checkpoint[0] <= length else (0, None)
            state.checkpoint = (0, None)
        replayed = state.tokens[kept:length]
        del state.tokens[kept:]
        return replayed

    def _feed(self, state: _State, tokens: list[int], wanted: int, taps: Sequence[int]) -> Output:
        if self._crops and state.cache is None:
            state.cache = DynamicCache()  # given a config, it would drop what leaves a sliding window
        arguments = {self._cache_argument: state.cache, "use_cache": True, "output_hidden_states": bool(taps)}
        positions = torch.arange(len(state.tokens), len(state.tokens) + len(tokens), device=self.kernels.device)
        optional = {"logits_to_keep": wanted, "position_ids": positions[None]}
        arguments |= {name: value for name, value in optional.items() if name in self._arguments}
        output = self._module(torch.tensor([tokens], device=self.kernels.device), **arguments)
        if (cache := output.get(self._cache_argument)) is None:
            raise StartupError(f"the architecture {self._name!r} is not supported: it returns no cache")
        state.cache = cache
        state.tokens += tokens
        return Output(output.logits[0, -wanted:], {layer: output.hidden_states[layer][0] for layer in taps})

    @torch.no_grad()
    def _choose_shortcuts(self) -> None:
        """Try cutting the cache back, and feeding several tokens at once. Use each if it gives single steps' logits."""
        vocab_size = self._module.get_input_embeddings().num_embeddings
        count = min(_TRIAL_TOKENS, self._max_len)
        tokens, half = [(101 + 37 * i) % vocab_size for i in range(count)], count // 2
        state = _State()
        expected = torch.cat([self._feed(state, [token], 1, ()).logits for token in tokens])[half:].float()
        tolerance = (2e-4 if self._module.dtype == torch.float32 else 0.1) * expected.std()

        def agrees() -> bool:
            private = Private()
            try:
                self._extend(Span((), 0, half, private=private), tokens[:half], 1, ())
                for fed in (tokens[: half - 1 : -1], tokens[half:]):  # the first is a draft, and is rejected
                    chain = [2**nodes - 1 for nodes in range(1, len(fed) + 1)]
                    logits = self._extend(Span((), half, 0, chain, private=private), fed, len(fed), ()).logits
            except (RuntimeError, ValueError, IndexError, AttributeError):  # some models do raise
                return False
            return bool((logits - expected).square().mean().sqrt() <= tolerance)

        layers = {type(layer) for layer in getattr(state.cache, "layers", [None])}
        self._crops, self._steps_singly = layers <= {DynamicLayer, DynamicSlidingWindowLayer}, False
        self._crops = self._crops and agrees()
        self._steps_singly = not self._crops and not agrees()

    def _count_layer(self, *_: object) -> None:
        self.progress += 1


def _joined(states: Sequence[dict[int, Tensor]]) -> dict[int, Tensor]:
    return {layer: torch.cat([part[layer] for part in states]) for layer in states[0]}
