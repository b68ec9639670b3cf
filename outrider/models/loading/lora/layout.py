"""Finding an adapter's parameters among a checkpoint's tensors.

An adapter names parameters as the model did in memory during training. That depends on the version of `transformers`
and on whether the model was loaded with its vision tower, and can differ from how the checkpoint stores them.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

_RENAMINGS = [
    (re.compile(old), new)
    for old, new in {
        r"^(model\.|language_model\.)+": "",
        r"\.block_sparse_moe\.": ".mlp.",
        # Granite
        r"\.input_linear\.weight$": ".experts.gate_up_proj",
        r"\.output_linear\.weight$": ".experts.down_proj",
        r"\.router\.layer\.weight$": ".router.weight",
        # Mixtral
        r"\.w1\.weight$": ".gate_proj.weight",
        r"\.w3\.weight$": ".up_proj.weight",
        r"\.w2\.weight$": ".down_proj.weight",
    }.items()
]
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""A fused tensor is [experts, outputs, inputs], with these matrices one after the other along the outputs."""


def canonical_name(name: str) -> str:
    """The same for all the names that one parameter can have."""
    for pattern, new in _RENAMINGS:
        name = pattern.sub(new, name)
    return name


class Piece(NamedTuple):
    """`parameter[source]` is stored as `checkpoint[tensor][destination]`."""

    tensor: str
    destination: Index = ()
    source: Index = ()


class Parameter(NamedTuple):
    shape: Shape
    pieces: tuple[Piece, ...]  # one for each matrix, if it holds those of several experts
    is_transposed: bool = False  # experts as [experts, inputs, outputs], as in gpt-oss


class CheckpointLayout:
    """Offers experts both fused and one by one, whichever way the checkpoint has them."""

    def __init__(self, shapes: Mapping[str, Shape], skipped: Collection[str] = ()) -> None:
        """`shapes` has the tensors that the model reads. Those in `skipped` play no part in it."""
        self._skipped = set(map(canonical_name, skipped))
        self._parameters = {canonical_name(name): Parameter(shape, (Piece(name),)) for name, shape in shapes.items()}
        if HEAD not in self._parameters:  # it is tied to the embedding
            self._parameters[HEAD] = Parameter(self._parameters[EMBEDDING].shape, (Piece(HEAD),))
        for name in list(self._parameters):
            if name.endswith(".experts.down_proj"):
                self._add_single_experts(name.removesuffix(".down_proj"))
            elif name.endswith(".experts.0.down_proj.weight"):
                self._add_fused_experts(name.removesuffix(".0.down_proj.weight"))

    def find(self, name: str) -> Parameter | None:
        return self._parameters.get(canonical_name(name))

    def names_outside_experts(self) -> list[str]:
        """Canonical names. Which modules hold the experts depends on the version of `transformers`."""
        return [name for name in self._parameters if ".experts." not in name]

    def skips(self, name: str) -> bool:
        return canonical_name(name) in self._skipped

    def _add_single_experts(self, experts: str) -> None:
        gate_up, down = self._parameters[f"{experts}.gate_up_proj"], self._parameters[f"{experts}.down_proj"]
        is_transposed = gate_up.shape[1:] != (2 * down.shape[2], down.shape[1])
        for fused, matrices in _FUSED.items():
            shape, [whole], _ = self._parameters[f"{experts}.{fused}"]
            pieces = tuple(Piece(whole.tensor, (expert,), (expert,)) for expert in range(shape[0]))
            self._parameters[f"{experts}.{fused}"] = Parameter(shape, pieces, is_transposed)
            if is_transposed:  # no version of `transformers` has these one by one
                continue
            rows = shape[1] // len(matrices)
            for expert in range(shape[0]):
                for position, matrix in enumerate(matrices):
                    piece = Piece(whole.tensor, destination=(expert, slice(position * rows, (position + 1) * rows)))
                    self._parameters[f"{experts}.{expert}.{matrix}.weight"] = Parameter((rows, shape[2]), (piece,))

    def _add_fused_experts(self, experts: str) -> None:
        count = 0
        while f"{experts}.{count}.down_proj.weight" in self._parameters:
            count += 1
        for fused, matrices in _FUSED.items():
            rows, columns = self._parameters[f"{experts}.0.{matrices[0]}.weight"].shape
            pieces = []
            for expert in range(count):
                for position, matrix in enumerate(matrices):
                    [whole] = self._parameters[f"{experts}.{expert}.{matrix}.weight"].pieces
                    pieces.append(Piece(whole.tensor, source=(expert, slice(position * rows, (position + 1) * rows))))
            self._parameters[f"{experts}.{fused}"] = Parameter((count, len(matrices) * rows, columns), tuple(pieces))
