"""Outrider, a speculative-decoding LLM server: the same tokens, sooner."""

import importlib
from typing import TYPE_CHECKING, Any

from outrider.errors import (
    AuthenticationError,
    InvalidRequestError,
    OutriderError,
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
    UnknownModelError,
)
from outrider.version import __version__

if TYPE_CHECKING:
    from outrider.client import AsyncClient, Client
    from outrider.llm import LLM
    from outrider.results import Chunk, Completion

__all__ = [
    "LLM",
    "AsyncClient",
    "AuthenticationError",
    "Chunk",
    "Client",
    "Completion",
    "InvalidRequestError",
    "OutriderError",
    "OverloadedError",
    "RequestError",
    "StartupError",
    "UnavailableError",
    "UnknownModelError",
    "__version__",
]

# Imported on first use, so that models and kernels can be used where gRPC is not installed.
_LAZY = {"LLM": "llm", "AsyncClient": "client", "Client": "client", "Chunk": "results", "Completion": "results"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"outrider.{_LAZY[name]}"), name)
