"""Telling from a checkpoint's file names that it is in a format that cannot be served."""

from collections.abc import Collection
from fnmatch import fnmatch

from outrider.errors import StartupError

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model*.safetensors", "adapter_model*.bin", "*adapters.safetensors")
_QUANTIZATION_FILES = (
    "hf_quant_config.json",  # ModelOpt
    "quantize_config.json",  # GPTQ
    "quant_config.json",  # AWQ
    "quantization_config.json",  # EXL3, AutoRound
    "quant_model_description.json",  # ModelSlim
)


def gguf_error(name: str) -> StartupError:
    return StartupError(f"{name} is in the GGUF format, which is not supported: use the model's safetensors checkpoint")


def check_format(name: str, files: Collection[str]) -> None:
    """For models and draft heads alike. `files` are paths within the checkpoint."""
    top = sorted(file for file in files if "/" not in file)
    if adapter := [file for pattern in _ADAPTER_FILES for file in top if fnmatch(file, pattern)]:
        raise StartupError(
            f"{name} holds a LoRA or other PEFT adapter ({adapter[0]}), and adapters are not supported: "
            "merge it into its base model, and use a folder without the adapter's files"
        )
    if any(file.lower().endswith(".gguf") for file in files) and not any(file.endswith(_WEIGHTS) for file in top):
        raise gguf_error(name)
    if quantization := [file for file in top if file in _QUANTIZATION_FILES]:
        raise StartupError(
            f"{name} is quantised (it has {quantization[0]}), which is not supported: "
            "weights must be float32, float16 or bfloat16"
        )
