"""The heads as trainable modules. Their parameters have the published names.

All train on the commonest tokens only, with one more row of the output matrix for all the others together.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from outrider.training.corpus import Batch

Export = tuple[dict[str, Any], dict[str, Tensor]]


@dataclass(frozen=True)
class HeadSpec:
    """The sizes and the target's matrices that a head is built from."""

    depth: int
    layers: tuple[int, ...]  # of the target: those that the head reads
    layer_count: int
    embedding: Tensor  # the target's: [vocab, hidden]
    vocabulary: Tensor  # the commonest ids, ascending
    output: Tensor  # the rows of the target's output matrix for those ids
    scales: Tensor  # [layers and the last, hidden]: the usual size of each hidden state

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def vocab_size(self) -> int:
        return len(self.embedding)

    def output_layer(self, inputs: int) -> nn.Linear:
        """A new output layer, initialised from the target's."""
        layer = nn.Linear(inputs, len(self.output) + 1, bias=False)
        with torch.no_grad():
            layer.weight.zero_()
            layer.weight[:-1, : self.hidden_size] = self.output
            layer.weight[-1, : self.hidden_size] = self.output.mean(0)
        return layer

    def over_all_tokens(self, matrix: Tensor) -> Tensor:
        """Expands an output matrix to the whole vocabulary. Every token that was not trained gets the last row."""
        return matrix[-1].repeat(self.vocab_size, 1).index_copy_(0, self.vocabulary, matrix[:-1])


class TrainableHead(nn.Module, ABC):
    FILE: ClassVar[str] = "model.safetensors"
    LEARNING_RATE: ClassVar[float] = 1e-3  # for a hidden size of 512; it falls as that grows

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.spec = spec

    @staticmethod
    def layers(layer_count: int) -> tuple[int, ...]:
        """The target's layers whose hidden states it reads, besides the last hidden state."""
        return ()

    @abstractmethod
    def forward(self, batch: Batch, wanted: Tensor) -> list[Tensor]:
        """For each depth k, logits for the token k + 2 places after each `wanted` position, given those between."""

    @abstractmethod
    def export(self) -> Export:
        """Its config.json and its tensors."""

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.spec.embedding[tokens].float()


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.zeros_(self.linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.silu(self.linear(x))


def _expanded(tensors: Mapping[str, Tensor], spec: HeadSpec) -> dict[str, Tensor]:
    """Expands the output matrices, which are the weights that sit directly in a Sequential, to all tokens."""
    is_output = {name for name in tensors if name.split(".")[-2].isdigit()}
    return {name: spec.over_all_tokens(tensor) if name in is_output else tensor for name, tensor in tensors.items()}


class Medusa(TrainableHead):
    FILE = "medusa_lm_head.safetensors"

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        width = spec.hidden_size
        self.heads = nn.ModuleList(nn.Sequential(_Block(width), spec.output_layer(width)) for _ in range(spec.depth))

    def forward(self, batch: Batch, wanted: Tensor) -> list[Tensor]:
        return [head(batch.states[:, :, -1][wanted]) for head in self.heads]

    def export(self) -> Export:
        config = {"medusa_num_heads": len(self.heads), "medusa_num_layers": 1}
        return config, _expanded(self.heads.state_dict(), self.spec)


class Redrafter(TrainableHead):
    _BLOCKS = 2

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        hidden = spec.hidden_size
        self.rnn_u, self.rnn_w = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden, bias=False)
        self.lm_head = nn.Sequential(*(_Block(2 * hidden) for _ in range(self._BLOCKS)), spec.output_layer(2 * hidden))
        self._gain = 2 / float(spec.embedding[spec.vocabulary].float().std())  # export folds it into rnn_w

    def forward(self, batch: Batch, wanted: Tensor) -> list[Tensor]:
        hidden = batch.states[:, :, -1][wanted]
        state, logits = torch.zeros_like(hidden), []
        for depth in range(self.spec.depth):
            embedded = self._gain * self.embedded(batch.ahead(depth + 1)[wanted])
            state = functional.silu(self.rnn_w(embedded) + self.rnn_u(state))
            logits.append(self.lm_head(torch.cat([hidden, state], dim=1)))
        return logits

    def export(self) -> Export:
        config = {
            "architectures": ["Drafter"],
            "model_type": "recurrent_drafting_drafter",
            "vocab_size": self.spec.vocab_size,
            "hidden_size": self.spec.hidden_size,
            "exit_dim": 2 * self.spec.hidden_size,
            "num_draft_layers": self._BLOCKS,
            "rnn": True,
        }
        return config, _expanded(self.state_dict(), self.spec) | {"rnn_w.weight": self._gain * self.rnn_w.weight}
