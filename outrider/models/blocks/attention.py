"""Softmax attention."""

from dataclasses import dataclass
from functools import partial

from outrider.errors import StartupError
from outrider.kernels.operations import AttentionSpec, GateSpec, Norm
from outrider.kernels.program import HIDDEN, Instruction
from outrider.kernels.weights import Split
from outrider.models.blocks.base import LAYOUT, Block, Instructions, with_residual
from outrider.models.blocks.loader import Loader, Projection, RmsNorm
from outrider.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Block):
    norm: RmsNorm | None
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    q_norm: RmsNorm | None = None
    k_norm: RmsNorm | None = None
    v_norm: RmsNorm | None = None
    score_scale: float | None = None  # if it is not 1 / sqrt(head_dim)
    output_scale: float = 1.0
    output_gate: bool = False  # within each head, q_proj holds the query and then a gate for the head's output
    sink_logits: bool = False
    values_from_keys: bool = False  # there is no v_proj, and k_proj serves as both
    kv_layer: int | None = None  # an earlier layer whose keys and values it reads, having none of its own
    input_size: int | None = None  # if it is not the hidden size

    def __post_init__(self) -> None:
        if self.score_scale is not None and not self.score_scale > 0:
            raise StartupError(f"the scale of attention scores must be positive, and is {self.score_scale}")

    def instructions(self, load: Loader, output: str, residual: str | None) -> Instructions:
        queries, gate = self._queries(load)
        qkv = load.linear([queries, *self._keys_and_values(load)], Split.OUTPUTS, norm=self.norm)
        instructions: Instructions = [
            Instruction(qkv, (HIDDEN,), "qkv"),
            Instruction(self._spec(load), ("qkv", LAYOUT), "attended"),
        ]
        if gate:
            width = len(gate.weight)
            instructions += [
                Instruction(load.linear([gate], Split.OUTPUTS, norm=self.norm), (HIDDEN,), "gate"),
                Instruction(GateSpec(width, gate_width=width), ("attended", "gate"), "attended"),
            ]
        whole = load.projection("self_attn.o_proj", load.hidden_size, self.heads * self.head_dim, self.output_bias)
        own = whole.inputs(partial(load.part.heads, count=self.heads, kind="attention heads"))
        o_proj = load.linear([own], Split.INPUTS, scale=self.output_scale)
        return [*instructions, Instruction(o_proj, with_residual(("attended",), residual), output)]

    def _queries(self, load: Loader) -> tuple[Projection, Projection | None]:
        """And the gate, if there is one."""
        whole = self._projection(load, "q_proj", 2 * self.heads if self.output_gate else self.heads)
        own = whole.outputs(partial(load.part.heads, count=self.heads, kind="attention heads"))
        if not self.output_gate:
            return own, None
        by_head = own.outputs(lambda rows: rows.unflatten(0, (-1, 2, self.head_dim)))
        return (
            by_head.outputs(lambda heads: heads[:, 0].flatten(0, 1)),
            by_head.outputs(lambda heads: heads[:, 1].flatten(0, 1)),
        )

    def _keys_and_values(self, load: Loader) -> list[Projection]:
        if self.kv_layer is not None:
            for name in ("k_proj.weight", "v_proj.weight", "k_proj.bias", "v_proj.bias", "k_norm.weight"):
                load.skip(f"self_attn.{name}")
            return []
        own = partial(load.part.shared_heads, count=self.kv_heads, kind="KV heads")
        names = ("k_proj", "k_proj" if self.values_from_keys else "v_proj")
        return [self._projection(load, name, self.kv_heads).outputs(own) for name in names]

    def _projection(self, load: Loader, name: str, heads: int) -> Projection:
        inputs = self.input_size or load.hidden_size
        return load.projection(f"self_attn.{name}", heads * self.head_dim, inputs, self.qkv_bias)

    def _spec(self, load: Loader) -> AttentionSpec:
        def head_norm(norm: RmsNorm | None) -> Norm | None:
            return load.norm(norm, self.head_dim) if norm else None

        sink_logits, has_own_kv = None, self.kv_layer is None
        if self.sink_logits:
            sink_logits = load.part.heads(load.tensor("self_attn.sinks", self.heads), self.heads, "attention heads")
        return AttentionSpec(
            heads=self.heads // load.part.ranks,
            kv_heads=max(1, self.kv_heads // load.part.ranks),
            head_dim=self.head_dim,
            pages=0,  # its cache group decides
            dtype=load.dtype,
            rotary=load.rotary(self.rotary) if self.rotary else None,
            rotary_distance=self.rotary.pair_distance if self.rotary else None,
            window=self.window,
            q_norm=head_norm(self.q_norm),
            k_norm=head_norm(self.k_norm) if has_own_kv else None,
            v_norm=head_norm(self.v_norm) if has_own_kv else None,
            scale=self.score_scale,
            sink_logits=sink_logits,
            kv_layer=self.kv_layer,
        )
