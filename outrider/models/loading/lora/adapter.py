"""An adapter's files, and a checkpoint's weights with the adapter merged in."""

import hashlib
import socket
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from outrider.errors import StartupError
from outrider.models.config import ModelConfig
from outrider.models.loading.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from outrider.models.loading.hub import Source, explained
from outrider.models.loading.inventory import is_spare, outline
from outrider.models.loading.lora.config import LoraConfig
from outrider.models.loading.lora.edits import Edit
from outrider.models.loading.lora.layout import HEAD, CheckpointLayout, Index
from outrider.models.loading.lora.planning import Plan, plan_edits
from outrider.models.loading.state_dict import read_state_dict
from outrider.models.loading.weights import Weights

_PEFT_PREFIX = "base_model.model."
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter for a native model. It holds no tensors, so it can be sent to the workers."""

    source: Source
    config: LoraConfig
    model: ModelConfig
    file: str  # of its tensors
    sha256: str  # of that file

    @classmethod
    def open(cls, source: Source, model: ModelConfig) -> Self:
        config = LoraConfig.parse(source.read_json(ADAPTER_CONFIG))
        file = next(file for file in ADAPTER_WEIGHTS if file in source.files)
        return cls(source, config, model, file, _sha256(source.fetch(file)))

    def here(self) -> Self:
        """The same adapter on this host, which may have to download it."""
        source = self.source.here()
        with explained(f"cannot download the adapter {source.name}"):
            source.fetch(self.file)
        return replace(self, source=source)

    def check(self, stored_names: Collection[str]) -> list[str]:
        """Checks every tensor against the model's config, so the model's weights are not needed. Returns warnings."""
        tensors = self._read()
        for name, tensor in tensors.items():
            if tensor.dtype not in _DTYPES:
                raise StartupError(f"{name} is {tensor.dtype}, but an adapter's tensors must be unquantised floats")
            if not tensor.isfinite().all():
                raise StartupError(f"{name} has values that are NaN or infinite")
        plan = self._plan(tensors, stored_names, self.model.tied_embeddings)
        if not plan.edits:
            raise StartupError(f"its {self.file} has no tensor for the language model")
        warnings = []
        if unused := [name for name in tensors if is_spare(name, self.model)]:
            warnings.append(f"{len(unused)} of its tensors are for parts that are not served, such as {min(unused)}")
        if plan.untargeted:
            module = min(plan.untargeted)
            warnings.append(f"all its tensors are merged, although its {ADAPTER_CONFIG} leaves out {module}")
        if plan.unadapted:
            warnings.append(f"it has no tensors for {plan.unadapted[0]}, although its {ADAPTER_CONFIG} targets that")
        return warnings

    def plan(self, weights: Weights) -> Plan:
        with explained(f"cannot use the adapter {self.source.name}"):
            # Otherwise a restarted worker, or a host with a stale copy, would serve other weights than the rest.
            if _sha256(self.source.folder / self.file) != self.sha256:
                raise StartupError(f"its {self.file} on {socket.gethostname()} is not the one that the server opened")
            return self._plan(self._read(), weights.names, _is_tied(weights, self.model))

    def _read(self) -> dict[str, Tensor]:
        stored = read_state_dict(self.source.folder / self.file)
        tensors = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in stored.items()}
        if len(tensors) < len(stored):
            raise StartupError(f"it has {min(name for name in stored if _PEFT_PREFIX + name in stored)} twice")
        return tensors

    def _plan(self, tensors: dict[str, Tensor], stored_names: Collection[str], tied: bool) -> Plan:
        load = outline(self.model, stored_names)
        used = {name: tensor for name, tensor in tensors.items() if not is_spare(name, self.model)}
        return plan_edits(self.config, used, CheckpointLayout(load.tensors.shapes, load.skipped), tied)


class MergedWeights(Weights):
    """Merges each tensor as it is read, so the whole model is never in memory twice."""

    def __init__(self, folder: Path, adapter: Adapter, on_progress: Callable[[float], None] = lambda _: None) -> None:
        self._adapter_name = adapter.source.name
        self._edits: Mapping[str, list[tuple[Index, Edit]]] = {}  # none yet, while the stored tensors are examined
        self._aliases: dict[str, str] = {}
        super().__init__(folder, on_progress)
        self._edits = adapter.plan(self).edits
        embedding = self.embedding_name
        if embedding and not self.output_name and (embedding in self._edits or HEAD in self._edits):
            # The adapter may change the two tied layers differently, so the head becomes a tensor of its own.
            self._aliases[HEAD] = embedding
            self._headers[HEAD] = self._headers[embedding]

    def tensor(self, name: str) -> Tensor:
        stored = super().tensor(self._aliases.get(name, name))
        if name not in self._edits:
            return stored
        merged = stored.clone()
        for index, edit in self._edits[name]:
            edit.apply(merged[index])
            if not merged[index].isfinite().all():
                raise StartupError(f"{name} is not finite as {merged.dtype} once {self._adapter_name} is merged")
        return merged


def _is_tied(weights: Weights, model: ModelConfig) -> bool:
    """As in `transformers`, a stored head that differs from the embedding is not tied, whatever the config says."""
    embedding, head = weights.embedding_name, weights.output_name
    if not (embedding and head):
        return model.tied_embeddings
    return model.tied_embeddings and weights.tensor(head).equal(weights.tensor(embedding))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
