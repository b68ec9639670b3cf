"""Reading a head's config and tensors strictly: whatever is not understood could change what it computes."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from outrider.errors import StartupError
from outrider.models.config import GenericConfig, ModelConfig
from outrider.models.loading.lora.adapter import Adapter, MergedWeights
from outrider.models.loading.state_dict import read_state_dict
from outrider.models.loading.weights import Weights

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_BOOKKEEPING = re.compile(
    r"_.*|.*_token_id|(im|text)_(start|end|newline)_id|pad_id|mask_init_id|.*_version|.*dropout.*|architectures|model_type|auto_map|(torch_)?dtype|initializer_range"
    r"|use_cache|return_dict|pretraining_tp|gradient_checkpointing|base_model_name_or_path"
)


@dataclass(frozen=True)
class Target:
    """What a head has to fit, and borrows from."""

    folder: Path
    config: ModelConfig | GenericConfig
    adapter: Adapter | None = None

    def embedding(self) -> Tensor:
        weights, config = self._weights(), self.config
        return weights.read(weights.embedding_name or "embed_tokens.weight", config.vocab_size, config.hidden_size)

    def output_matrix(self) -> Tensor:
        weights, config = self._weights(), self.config
        name = weights.output_name
        return weights.read(name, config.vocab_size, config.hidden_size) if name else self.embedding()

    def _weights(self) -> Weights:
        return MergedWeights(self.folder, self.adapter) if self.adapter else Weights(self.folder)


class HeadOptions:
    """Each key of a config must be taken, or else be unset or known not to matter."""

    def __init__(self, values: object) -> None:
        if not isinstance(values, Mapping):
            raise StartupError(f"its config has {values!r} where an object belongs")
        self._left = {key: value for key, value in values.items() if value is not None}

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        value = self._left.pop(key, default)
        if value is None:
            raise StartupError(f"its config has no {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind):
            raise StartupError(f"its {key} must be of type {kind.__name__}, not {value!r}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if (size := self.take(key, int, default)) < 1:
            raise StartupError(f"its {key} must be 1 or more, not {size}")
        return size

    def only(self, key: str, *implemented: object) -> None:
        if (value := self._left.pop(key, implemented[0])) not in implemented:
            raise StartupError(f"its option {key} is not implemented: {value!r}")

    def like_target(self, key: str, expected: int) -> None:
        if (value := self._left.pop(key, expected)) != expected:
            raise StartupError(f"it was made for another target: its {key} is {value}, and the target's is {expected}")

    def finish(self, *inert: str) -> None:
        for key, value in self._left.items():
            if value and key not in inert and not _BOOKKEEPING.fullmatch(key):
                raise StartupError(f"its option {key} is not implemented: {value!r}")


class HeadTensors:
    """One file, mapped into memory. A pickle may hold nothing but tensors."""

    def __init__(self, path: Path, rename: Callable[[str], str]) -> None:
        loaded = read_state_dict(path)
        self._spellings = {rename(name): name for name in loaded}
        if shadowed := [name for name in loaded if self._spellings[rename(name)] != name]:
            raise StartupError(f"it has one tensor twice, as {shadowed[0]} and {self._spellings[rename(shadowed[0])]}")
        self._tensors: dict[str, Tensor] = {name: loaded[spelling] for name, spelling in self._spellings.items()}
        matrices = [tensor for tensor in self._tensors.values() if tensor.is_floating_point()]
        self.dtype = max(matrices, key=Tensor.numel).dtype if matrices else torch.float32

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> Tensor:
        """Weights all come in one type."""
        return self.stored(name, *shape).to(self.dtype)

    def stored(self, name: str, *shape: int) -> Tensor:
        """In the file's own type."""
        if name not in self:
            raise StartupError(f"it has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            found = f"{self._spellings[name]} has the shape {list(tensor.shape)}"
            raise StartupError(f"{found}, but its config and the target imply {list(shape)}")
        return tensor

    def check(self, shapes: Shapes, ignored: Collection[str] = ()) -> None:
        if self.dtype not in _DTYPES:
            raise StartupError(f"its weights are {self.dtype}, but must be float32, float16 or bfloat16")
        for name, shape in shapes.items():
            if (dtype := self.stored(name, *shape).dtype) not in (*_DTYPES, torch.float64):
                raise StartupError(f"{name} is {dtype}: quantised heads are not implemented")
        if unknown := self.names - shapes.keys() - set(ignored):
            raise StartupError(f"it has a tensor that nothing implemented here uses: {self._spellings[min(unknown)]}")


def dense(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})
