"""What a training run is started with."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from outrider.config import Device, Quantization
from outrider.errors import OutriderError

Method = Literal["eagle3", "medusa", "redrafter"]


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """Each field is the command-line flag of the same name."""

    model: str
    prompts: Path
    output: Path
    method: Method = "eagle3"
    answers: Path | None = None
    max_tokens: int = 256
    max_model_len: int = 2048
    depth: int = 3
    draft_vocab_size: int = 8192
    epochs: float = 4.0
    max_minutes: float | None = None
    batch_size: int = 8
    learning_rate: float | None = None
    held_out: float = 0.05
    seed: int = 0
    revision: str | None = None
    lora: str | None = None
    quantization: Quantization = "none"
    device: Device = "auto"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise OutriderError(f"--{name.replace('_', '-')} must be a number, not {value}")
