"""Reading tensors from a checkpoint's safetensors files."""

import json
import math
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from outrider.errors import StartupError, first_line

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    return sorted(set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()))


class Weights:
    """A file is mapped only while one of its tensors is in use, so loading never holds a model twice."""

    def __init__(self, folder: Path, on_progress: Callable[[float], None] = lambda _: None) -> None:
        self._folder = folder
        self._on_progress = on_progress
        self._files: dict[str, Path] = {}
        self._dtypes: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._read: set[str] = set()
        for path in (folder / name for name in shard_names(folder)):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not a dict)
                        self._files[name] = path
                        self._dtypes[name] = file.get_slice(name).get_dtype()
                        self._sizes[name] = math.prod(file.get_slice(name).get_shape())
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read the weights in {path}: {first_line(error)}") from error

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    @property
    def count(self) -> int:
        return sum(self._sizes.values())

    @property
    def main_dtype(self) -> torch.dtype:
        return self.dtype(max(self._sizes, key=self._sizes.__getitem__, default="at all"))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def dtype(self, name: str) -> torch.dtype:
        if name not in self:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        if self._dtypes[name] not in _DTYPES:
            raise StartupError(f"{name} is {self._dtypes[name]}, but weights must be {', '.join(_DTYPES)}")
        return _DTYPES[self._dtypes[name]]

    def read(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        self.dtype(name)
        with safe_open(self._files[name], "pt") as file:
            if (found := file.get_slice(name).get_shape()) != list(shape):
                raise StartupError(f"{name} has the shape {found}, but the config implies {list(shape)}")
            tensor: Tensor = file.get_tensor(name)[part]  # a view of the mapping, so the rest is never read
        self._read.add(name)
        self._on_progress(len(self._read) / len(self._files))
        return tensor
