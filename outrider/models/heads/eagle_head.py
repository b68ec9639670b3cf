"""EAGLE-3's computation: one decoder layer over a token and the target's features."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.kernels.interface import StepSpec
from outrider.kernels.layout import Layout, Span
from outrider.kernels.program import HIDDEN, first_values, run
from outrider.models.blocks.attention import SelfAttention
from outrider.models.blocks.base import Instructions
from outrider.models.blocks.loader import Loader, RmsNorm
from outrider.models.blocks.mlp import Mlp
from outrider.models.building import OperationBuilder
from outrider.models.cache_groups import assign_group
from outrider.models.heads.builder import HeadBuilder
from outrider.models.heads.eagle import EagleConfig
from outrider.models.heads.files import HeadTensors, Target
from outrider.models.rotary import Rotary
from outrider.pages import CacheGroup, Window

_RESIDUAL = "residual"


class EagleHead:
    def __init__(
        self,
        config: EagleConfig,
        tensors: HeadTensors,
        target: Target,
        build: HeadBuilder,
        pages: int,
        max_entries: int,
    ) -> None:
        self.config, self.pages, self.max_entries = config, pages, max_entries
        self._device, self.dtype = build.kernels.device, build.kernels.activation_dtype(tensors.dtype)
        hidden, features = config.hidden_size, len(config.layers) * config.target_size
        own = "embed_tokens.weight" in tensors
        embedding = tensors.read("embed_tokens.weight", config.vocab_size, hidden) if own else target.embedding()
        self._embedding = embedding.to(self._device, copy=True)
        ids = config.target_ids(tensors)
        self.columns = torch.full((config.vocab_size,), -1).index_copy(0, ids, torch.arange(len(ids))).to(self._device)

        def norm(name: str, width: int) -> Callable[[Tensor], Tensor]:
            return build.rms_norm(RmsNorm(name, config.norm_eps), width)

        self._feature_norms = [norm("input_norm", features)] if config.norm_before_fc else []
        self._layer_norms = [
            norm(f"fc_norm.{i}", config.target_size) for i in range(len(config.layers)) if config.fc_norm
        ]
        self._fc = build.linear("fc", hidden, features)
        self._token_norm = norm("midlayer.input_layernorm", hidden)
        self._hidden_norm = norm("midlayer.hidden_norm", hidden)
        load = Loader(tensors, hidden, build.format, tensors.dtype, max_len=max_entries, device=self._device)
        self.groups = groups = [
            CacheGroup("windowed", pages, Window(config.window, 0)) if config.window else CacheGroup("full", pages)
        ]
        builder = OperationBuilder(build.kernels)
        self._layer = [builder.build(assign_group(each, groups), 0) for each in _layer(config, load.within("midlayer"))]
        self._last_norm = norm("norm", hidden)
        head_norm = None if config.norm_output else RmsNorm("norm", config.norm_eps)
        self._head = build.linear("lm_head", config.draft_vocab_size, hidden, head_norm)
        self._step = build.kernels.step(StepSpec(self._compute, 2 * hidden, self.dtype, groups, max_entries))

    def fuse(self, features: Tensor) -> Tensor:
        """[rows, layers * the target's hidden size] to [rows, hidden]."""
        features = features.to(self._device, self.dtype)
        for norm in self._feature_norms:
            features = norm(features)
        if norms := self._layer_norms:
            features = torch.cat(
                [norm(part) for norm, part in zip(norms, features.chunk(len(norms), 1), strict=True)], 1
            )
        return self._fc(features)

    @torch.inference_mode()
    def forward(self, tokens: Sequence[int], features: Tensor, spans: Sequence[Span]) -> Tensor:
        """Each token beside the fused features, or the output, of the position before it."""
        staged = self._step.stage(spans, (), [np.array(tokens)])
        return staged.run(self._inputs(staged.extras[0], features))[0].clone()

    def compute(self, tokens: Tensor, features: Tensor, layouts: Sequence[Layout]) -> Tensor:
        """The same, for a pass whose inputs are already on the device."""
        return self._step.compute(self._inputs(tokens, features), layouts)[0]

    def logits(self, outputs: Tensor) -> Tensor:
        """Over the draft vocabulary. `columns` finds the target's tokens in it."""
        return self._head(outputs)

    def _inputs(self, tokens: Tensor, features: Tensor) -> Tensor:
        return torch.cat([self._embedding.index_select(0, tokens).to(self.dtype), features], 1)

    def _compute(self, x: Tensor, layouts: Sequence[Layout], taps: Collection[int]) -> dict[int, Tensor]:
        embedded, features = x.chunk(2, 1)
        normed = self._hidden_norm(features)
        residual = normed if self.config.norm_before_residual else features.contiguous()
        values = first_values(x, layouts)
        values |= {HIDDEN: torch.cat([self._token_norm(embedded), normed], 1), _RESIDUAL: residual}
        run(self._layer, values)
        return {0: self._last_norm(values[HIDDEN]) if self.config.norm_output else values[HIDDEN]}


def _layer(config: EagleConfig, load: Loader) -> Instructions:
    """A Llama layer whose attention reads the token and the features side by side, each already normed."""
    attention = SelfAttention(
        norm=None,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        rotary=Rotary(config.rope, config.head_dim),
        window=config.window,
        q_norm=RmsNorm("self_attn.q_norm", config.norm_eps) if config.qk_norm else None,
        k_norm=RmsNorm("self_attn.k_norm", config.norm_eps) if config.qk_norm else None,
        input_size=2 * config.hidden_size,
    )
    mlp = Mlp(norm=RmsNorm("post_attention_layernorm", config.norm_eps), width=config.intermediate_size)
    return [*attention.instructions(load, HIDDEN, _RESIDUAL), *mlp.instructions(load, HIDDEN, HIDDEN)]
