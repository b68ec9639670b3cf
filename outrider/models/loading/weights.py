"""Reading tensors from a checkpoint's safetensors files."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, KeysView
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from outrider.errors import StartupError, first_line

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MTP_TENSOR = re.compile(r"(^|\.)mtp(_layers)?\.")
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embeddings?|word_embeddings|embed_in)\.weight")
_OUTPUT = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor. It is empty for a checkpoint without an index."""
    if not (path := folder / INDEX_FILE).exists():
        return {}
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not files or not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise StartupError(f"{path} has no weight_map from tensors to files")
    return files


def shard_names(folder: Path) -> list[str]:
    return sorted(set(read_index(folder).values())) or [SINGLE_FILE]


class _Header(NamedTuple):
    file: Path
    dtype: str
    shape: list[int]


def _read_headers(path: Path) -> dict[str, _Header]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            return {name: _Header(path, part.get_dtype(), part.get_shape()) for name, part in slices.items()}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read the weights in {path}: {first_line(error)}") from error


def _map_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


class Weights:
    """A file is mapped only while one of its tensors is in use, so loading never holds a model twice."""

    def __init__(self, folder: Path, on_progress: Callable[[float], None] = lambda _: None) -> None:
        self.folder = folder
        self._on_progress = on_progress
        self._headers: dict[str, _Header] = {}
        self._read: set[str] = set()
        self._open_experts: tuple[tuple[Path, str], safe_open] | None = None
        for shard in shard_names(folder):
            for name, header in _read_headers(folder / shard).items():
                if name in self and not self._is_copy(name, header):
                    raise StartupError(f"{name} has different values in {self._headers[name].file} and {shard}")
                self._headers[name] = header
        for name, shard in read_index(folder).items():
            if name not in self:
                raise StartupError(f"{folder / INDEX_FILE} lists {name} in {shard}, but no shard has that tensor")

    @property
    def names(self) -> KeysView[str]:
        return self._headers.keys()

    @property
    def count(self) -> int:
        return sum(map(self._size, self.names))

    @property
    def main_dtype(self) -> torch.dtype:
        """The type that most of the weights have."""
        sizes: Counter[str] = Counter()
        for name, header in self._headers.items():
            sizes[header.dtype] += self._size(name)
        if floats := [dtype for dtype, _ in sizes.most_common() if dtype in _DTYPES]:
            return _DTYPES[floats[0]]
        return self.dtype(min(self.names, default="at all"))  # which raises, naming what the checkpoint has instead

    @property
    def embedding_name(self) -> str | None:
        """The token embedding, in any architecture."""
        return self._own_tensor(_EMBEDDING)

    @property
    def output_name(self) -> str | None:
        return self._own_tensor(_OUTPUT)

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def is_integer(self, name: str) -> bool:
        return self._headers[name].dtype.startswith(("I", "U", "BOOL"))

    def dtype(self, name: str) -> torch.dtype:
        if name not in self:
            raise StartupError(f"the checkpoint in {self.folder} has no tensor {name}")
        if (dtype := self._headers[name].dtype) not in _DTYPES:
            raise StartupError(f"{name} is {dtype}, but weights must be unquantised: {', '.join(_DTYPES)}")
        return _DTYPES[dtype]

    def check(self, name: str, *shape: int) -> None:
        self.dtype(name)
        if (found := self._headers[name].shape) != list(shape):
            raise StartupError(f"{name} has the shape {found}, but the config implies {list(shape)}")

    def tensor(self, name: str) -> Tensor:
        """The tensor as it is stored, with no check of its type or shape."""
        file, (layer, is_expert, _) = self._headers[name].file, name.rpartition(".experts.")
        if not is_expert:
            return _map_tensor(file, name)
        # Opening a file parses its whole header, which can list ten thousand experts, so a layer's share one opening.
        if self._open_experts is None or self._open_experts[0] != (file, layer):
            self._open_experts = (file, layer), safe_open(file, "pt")
        tensor: Tensor = self._open_experts[1].get_tensor(name)
        return tensor

    def read(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        self.check(name, *shape)
        self._read.add(name)
        self._on_progress(len(self._read) / len(self._headers))
        return self.tensor(name)[part]  # a view of the mapping, so the rest is never read

    def _own_tensor(self, pattern: re.Pattern[str]) -> str | None:
        """Longer matches belong to encoders and extra heads. Multi-token prediction layers may have shorter ones."""
        names = (name for name in self.names if pattern.fullmatch(name) and not MTP_TENSOR.search(name))
        return min(names, key=len, default=None)

    def _size(self, name: str) -> int:
        return math.prod(self._headers[name].shape)

    def _is_copy(self, name: str, header: _Header) -> bool:
        return header.dtype == self._headers[name].dtype and self.tensor(name).equal(_map_tensor(header.file, name))
