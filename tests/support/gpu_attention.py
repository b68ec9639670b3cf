"""Attention layers and their inputs, for tests/gpu."""

from dataclasses import replace

import torch

from outrider.kernels.layout import RowLayout
from outrider.kernels.operations import AttentionSpec, Norm
from outrider.models.rotary import rotary_table
from tests.support.gpu import DEVICE
from tests.support.trees import DraftTree


def attention_spec(heads, kv_heads, head_dim, window=None, sinks=0, pages=64):
    rotary = rotary_table({"rope_type": "default", "rope_theta": 1e4}, head_dim, 512) if heads != 2 else None
    norms = [Norm(torch.randn(head_dim), 1e-6) if heads == 6 else None for _ in range(2)]
    return AttentionSpec(heads, kv_heads, head_dim, pages, torch.float32, rotary, window, sinks, *norms)


def on_device(spec):
    return replace(spec, rotary=None if spec.rotary is None else spec.rotary.to(DEVICE))


def poisoned(kernels, spec):
    built = kernels.attention(on_device(spec))
    built.keys.fill_(torch.nan)
    built.values.fill_(torch.nan)
    return built


def random_masks(rng, nodes):
    return DraftTree((0,) * nodes, tuple(rng.randint(i // 3, i) for i in range(nodes))).masks


def random_qkv(spec, rows, dtype=torch.float32):
    return torch.randn(rows, spec.inputs).to(dtype)


def attend(layer, qkv, *spans):
    return layer(qkv.to(layer.keys.device, copy=True), RowLayout.of(spans, layer.keys.device))
