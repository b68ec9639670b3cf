"""Linear attention by the gated delta rule, a token at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider.kernels.layout import Span, StateLayout
from outrider.kernels.operations import DeltaNetSpec
from outrider.kernels.reference.linear import copy_norm, rms_norm


class _State(NamedTuple):
    memory: Tensor  # [value_heads, key_dim, value_dim]
    recent: Tensor  # [taps - 1, channels]: the convolution's latest inputs, the oldest first


class ReferenceDeltaNet:
    def __init__(self, spec: DeltaNetSpec, device: torch.device) -> None:
        self._spec, self._norm = spec, copy_norm(spec.norm, device)
        self._convolution, self._decay_rates, self._decay_bias = (
            tensor.to(device, torch.float32, copy=True).contiguous()
            for tensor in (spec.convolution, spec.decay_rates, spec.decay_bias)
        )
        self._memories = torch.empty((spec.slots, spec.value_heads, spec.key_dim, spec.value_dim), device=device)
        self._recent = torch.empty((spec.slots, spec.convolution.shape[1] - 1, spec.channels), device=device)
        self._nodes = torch.empty((spec.slots, spec.max_nodes, spec.inputs), device=device)
        self.pools: Sequence[Tensor] = [self._memories, self._recent, self._nodes]

    def __call__(self, x: Tensor, layout: StateLayout) -> Tensor:
        by_sequence = x.float().split([span.rows for span in layout.spans])
        outputs = [y for span, rows in zip(layout.spans, by_sequence, strict=True) for y in self._sequence(span, rows)]
        return torch.stack(outputs).to(x.dtype)

    def _sequence(self, span: Span, rows: Tensor) -> list[Tensor]:
        use, outputs = span.state, []
        state, nodes = _State(self._memories[use.slot], self._recent[use.slot]), self._nodes[use.slot]
        if span.start == 0:
            state = _State(*map(torch.zeros_like, state))

        committed = [*(nodes[node] for node in use.accepted), *rows[: span.plain]]
        for position, row in enumerate(committed, span.start - len(use.accepted)):
            state, output = self._step(state, row)
            if position >= span.start:
                outputs.append(output)
            if use.checkpoint_slot is not None and position + 1 == use.checkpoint_at:
                self._memories[use.checkpoint_slot], self._recent[use.checkpoint_slot] = state
        self._memories[use.slot], self._recent[use.slot] = state

        nodes[span.stored : span.stored + len(span.tree_masks)] = rows[span.plain :]
        for mask in span.tree_masks:
            along_path = state
            for node in range(mask.bit_length()):
                if mask >> node & 1:
                    along_path, output = self._step(along_path, nodes[node])
            outputs.append(output)
        return outputs

    def _step(self, state: _State, row: Tensor) -> tuple[_State, Tensor]:
        spec, key_width = self._spec, self._spec.key_heads * self._spec.key_dim
        qkv, z, b, a = row.split([spec.channels, spec.outputs, spec.value_heads, spec.value_heads])
        window = torch.cat([state.recent, qkv[None]])
        q, k, v = functional.silu((window * self._convolution.T).sum(0)).split([key_width, key_width, spec.outputs])
        q, k, v = self._unit_heads(q) / spec.key_dim**0.5, self._unit_heads(k), v.view(spec.value_heads, -1)

        decay = torch.exp(-self._decay_rates * functional.softplus(a + self._decay_bias))
        memory = state.memory * decay[:, None, None]
        update = (v - torch.einsum("hkv,hk->hv", memory, k)) * torch.sigmoid(b)[:, None]
        memory = memory + k[:, :, None] * update[:, None, :]
        read = torch.einsum("hkv,hk->hv", memory, q)
        return _State(memory, window[1:]), rms_norm(read, self._norm).flatten() * functional.silu(z)

    def _unit_heads(self, x: Tensor) -> Tensor:
        """[value_heads, key_dim], each of length 1."""
        heads = x.view(self._spec.key_heads, -1)
        heads = heads * torch.rsqrt(heads.square().sum(1, keepdim=True) + 1e-6)
        return heads.repeat_interleave(self._spec.value_heads // self._spec.key_heads, dim=0)
