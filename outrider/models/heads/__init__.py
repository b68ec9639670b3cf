"""Draft heads, which read the target's hidden states, in their publishers' checkpoint layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from outrider.models.heads.files import HeadTensors, Shapes, Target
from outrider.models.loading.hub import Source


class HeadConfig(Protocol):
    """The class describes one checkpoint layout, and an instance holds the sizes of one checkpoint."""

    FILES: ClassVar[tuple[str, ...]]  # the names that the file of weights may have

    @staticmethod
    def recognises(config: Mapping[str, Any], source: Source) -> bool:
        """Whether the checkpoint with this config.json has this layout."""

    @staticmethod
    def rename(name: str) -> str:
        """The name under which `shapes` lists a tensor of the file."""

    @classmethod
    def read(cls, config: Mapping[str, Any], tensors: HeadTensors, target: Target) -> Self:
        """Raises `StartupError` for an option or a tensor that is not implemented, or does not fit the target."""

    def shapes(self) -> Shapes: ...

    @property
    def layers(self) -> tuple[int, ...]:
        """The target's layers whose hidden states the head reads, numbered as in the wire's `Features`."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def kv_bytes_per_token(self) -> int: ...


Config = TypeVar("Config", bound=HeadConfig, covariant=True)


@dataclass(frozen=True)
class Head(Generic[Config]):
    config: Config
    file: Path
    target: Target
    source: Source

    def tensors(self) -> HeadTensors:
        return HeadTensors(self.file, self.config.rename)
