"""Telling from a checkpoint's file names that it is in a format that cannot be served."""

import json
import shlex
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from outrider.errors import StartupError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
_ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model*.safetensors", "adapter_model*.bin", "*adapters.safetensors")
_QUANTIZATION_FILES = (
    "hf_quant_config.json",  # ModelOpt
    "quantize_config.json",  # GPTQ
    "quant_config.json",  # AWQ
    "quantization_config.json",  # EXL3, AutoRound
    "quant_model_description.json",  # ModelSlim
)


def gguf_error(name: str) -> StartupError:
    return StartupError(f"{name} is in the GGUF format, which is not supported: use the model's safetensors checkpoint")


def check_format(name: str, folder: Path, files: Collection[str]) -> None:
    """For models and draft heads alike. `files` are paths within the checkpoint."""
    top = sorted(file for file in files if "/" not in file)
    if adapter := [file for pattern in _ADAPTER_FILES for file in top if fnmatch(file, pattern)]:
        if any(file.endswith(_WEIGHTS) and file.startswith(("model", "pytorch_model")) for file in top):
            raise StartupError(
                f"{name} holds a LoRA adapter ({adapter[0]}) beside a model's weights: "
                "move the adapter's files to a folder of their own, and give that as --lora"
            )
        command = shlex.join(["outrider", "serve", _base_model(folder), "--lora", name])
        raise StartupError(f"{name} is a LoRA adapter, not a model: give it with its base model, as in `{command}`")
    if any(file.lower().endswith(".gguf") for file in files) and not any(file.endswith(_WEIGHTS) for file in top):
        raise gguf_error(name)
    if quantization := [file for file in top if file in _QUANTIZATION_FILES]:
        raise StartupError(
            f"{name} is quantised (it has {quantization[0]}), which is not supported: "
            "weights must be float32, float16 or bfloat16"
        )


def check_adapter_format(name: str, files: Collection[str]) -> None:
    if ADAPTER_CONFIG not in files:
        problem = f"{name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter"
        if nested := [file for file in files if file.endswith(f"/{ADAPTER_CONFIG}")]:
            problem += f", but its folder {Path(max(nested)).parent} is one"
        raise StartupError(problem)
    if not any(file in files for file in ADAPTER_WEIGHTS):
        raise StartupError(f"the adapter {name} has no {' or '.join(ADAPTER_WEIGHTS)}")


def _base_model(adapter_folder: Path) -> str:
    """The one that the adapter names, or else a placeholder."""
    try:
        name = json.loads((adapter_folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, LookupError, TypeError):
        name = None
    return name if name and isinstance(name, str) and name.isprintable() else "BASE_MODEL"
