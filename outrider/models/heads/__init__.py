"""Draft heads, which read the target's hidden states, in their publishers' checkpoint layouts."""

from dataclasses import dataclass
from pathlib import Path

from outrider.models.heads.eagle import EagleConfig
from outrider.models.heads.files import HeadTensors, Target
from outrider.models.heads.medusa import MedusaConfig
from outrider.models.heads.redrafter import RedrafterConfig
from outrider.models.loading.hub import Source

HeadConfig = EagleConfig | MedusaConfig | RedrafterConfig
HEADS: tuple[type[HeadConfig], ...] = (MedusaConfig, RedrafterConfig, EagleConfig)
"""The first that recognises a config.json reads it."""


@dataclass(frozen=True)
class Head:
    config: HeadConfig
    file: Path
    target: Target
    source: Source

    def tensors(self) -> HeadTensors:
        return HeadTensors(self.file, self.config.rename)
