"""What a model is made of: a native one's blocks, or the few sizes of one that `transformers` runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from outrider.kernels.operations import Columns, LinearSpec
from outrider.kernels.program import HIDDEN, INPUT, Instruction
from outrider.kernels.weights import Split
from outrider.models.blocks.base import Block, Instructions
from outrider.models.blocks.loader import Loader, RmsNorm, Tensors
from outrider.models.cache_groups import cache_groups
from outrider.models.outline import OutlineLoader
from outrider.pages import CacheGroup, Window

_UNLIMITED_POSITIONS = 32768  # what a model that names no limit is served with

# A language model alone, as part of a multimodal one in its two namings, and saved without its output head.
_MODEL_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "")
_HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")


class Embedding(NamedTuple):
    name: str
    width: int
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[tuple[Block, ...], ...]  # each block in turn adds to the residual stream
    final_norm: RmsNorm
    max_positions: int
    tied_embeddings: bool
    first_token: int  # one that sequences tend to start with
    embedding_scale: float = 1.0
    layer_embeddings: Embedding | None = None  # a second table, which blocks read from the pass's input
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    overflows_float16: bool = False  # its activations can exceed 65,504
    mtp_layers: int = 0  # stored after the model's own, and not used
    confirmed_options: tuple[str, ...] = ()  # keys of config.json that are for other engines, and agree with all this

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def embeddings(self) -> list[Embedding]:
        """A pass's input has a token's row of each, side by side."""
        tokens = Embedding("embed_tokens", self.hidden_size, self.embedding_scale)
        return [tokens, self.layer_embeddings] if self.layer_embeddings else [tokens]

    def read_embedding(self, embedding: Embedding, load: Loader) -> Tensor:
        """Ranks split the vocabulary."""
        return load.part.width(load.tensor(f"{embedding.name}.weight", self.vocab_size, embedding.width))

    def read_layers(self, load: Loader) -> Iterator[Instructions]:
        """One at a time, so that no more than a layer's tensors need be in memory."""
        for index, blocks in enumerate(self.layers):
            instructions: Instructions = []
            if index == 0:
                instructions.append(Instruction(Columns(0, self.hidden_size), (INPUT,), HIDDEN))
            for block in blocks:
                instructions += block.instructions(load.within(f"layers.{index}"), HIDDEN, residual=HIDDEN)
            yield instructions

    def read_head(self, load: Loader) -> LinearSpec:
        """The final norm and the output head. A stored head is used even if the embeddings are said to be tied."""
        usual = load.stored_name("embed_tokens.weight") if self.tied_embeddings else _HEAD_NAMES[0]
        name = next((name for name in _HEAD_NAMES if name in load.tensors), usual)
        head = replace(load, model_prefix="").projection(
            name.removesuffix(".weight"), self.vocab_size, self.hidden_size
        )
        return load.linear([head.outputs(load.part.width)], Split.OUTPUTS, norm=self.final_norm, scale=self.logit_scale)

    def cache_groups(
        self, window: Window | None = None, ranks: int = 1, max_nodes: int = 1, is_fp8: bool = False
    ) -> list[CacheGroup]:
        """Without their sizes. `window` is `--attention-window`, and `max_nodes` counts a tree's root."""
        layers = self.read_layers(OutlineLoader.of(self.hidden_size, ranks=ranks))
        return cache_groups([spec for layer in layers for spec, _, _ in layer], window, max_nodes, is_fp8)


def model_prefix(tensors: Tensors) -> str:
    """What the names of the language model's tensors start with."""
    return next((prefix for prefix in _MODEL_PREFIXES if f"{prefix}embed_tokens.weight" in tensors), _MODEL_PREFIXES[0])


@dataclass(frozen=True)
class GenericConfig:
    """The little that has to be known of a model that `transformers` runs."""

    vocab_size: int
    hidden_size: int
    layer_count: int
    max_positions: int
    kv_bytes_per_token: int  # an upper estimate
    options: str  # all the rest, to tell versions apart
    reason: str  # why it does not run natively
    tied_embeddings: bool = False
    mtp_layers: int = 0

    @classmethod
    def from_transformers(cls, whole: Any, reason: str) -> "GenericConfig":
        config = whole.get_text_config(decoder=True)
        is_uniform = not getattr(config, "is_heterogeneous", False)  # in Gemma 4, layers differ in their heads
        layers = [config if is_uniform else config.per_layer_config[i] for i in range(config.num_hidden_layers)]
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this, a pass's frequencies would depend on where it ends
            positions = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            layer_count=config.num_hidden_layers,
            max_positions=positions if positions > 0 else _UNLIMITED_POSITIONS,
            kv_bytes_per_token=sum(_kv_width(layer) for layer in layers) * 2 * 4,
            options=whole.to_json_string(),
            reason=reason,
            tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
            mtp_layers=mtp_layer_count(config),
        )


def _kv_width(layer: Any) -> int:
    if not (heads := getattr(layer, "num_attention_heads", None)):
        return 0
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int((getattr(layer, "num_key_value_heads", None) or heads) * width)


def mtp_layer_count(config: Any) -> int:
    return getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
