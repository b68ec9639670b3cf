"""Reading a small checkpoint that is one file of tensors: a draft head or an adapter."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from outrider.errors import StartupError, first_line


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """The file is safetensors, or a pickle that holds nothing but tensors. It is mapped into memory."""
    try:
        loaded = load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except pickle.UnpicklingError:
        raise StartupError(f"{path.name} is damaged, or holds more than weights") from None
    except (OSError, SafetensorError, RuntimeError, EOFError, ValueError, IndexError, KeyError) as error:
        raise StartupError(f"cannot read {path.name}: {first_line(error)}") from None
    if not isinstance(loaded, Mapping) or not all(isinstance(value, Tensor) for value in loaded.values()):
        raise StartupError(f"{path.name} is not a plain state dict")
    return {str(name): tensor.detach() for name, tensor in loaded.items()}


def _unpickle(path: Path) -> object:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
