"""Opening a draft head's checkpoint, and checking that it fits its target."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import EntryNotFoundError

from outrider.errors import StartupError
from outrider.models.heads import Head, HeadConfig
from outrider.models.heads.files import HeadTensors, Target
from outrider.models.loading.checkpoint import Checkpoint
from outrider.models.loading.hub import Source, explained

log = logging.getLogger(__name__)


def open_head(
    layout: type[HeadConfig], source: Source, config: Mapping[str, Any], target: Checkpoint
) -> Head[HeadConfig]:
    """`config` is the config.json of `source`."""
    with explained(f"cannot use {source.name} as a draft head for {target.name}"):
        _check_origin(config, source, target)
        file, fitted = _weights_file(source, layout), Target(target.folder, target.config)
        return Head(layout.read(config, HeadTensors(file, layout.rename), fitted), file, fitted, source)


def _weights_file(source: Source, kind: type[HeadConfig]) -> Path:
    for name in sorted(kind.FILES, key=lambda name: not (source.folder / name).exists()):
        with contextlib.suppress(EntryNotFoundError):
            if (path := source.fetch(name)).exists():
                return path
    raise StartupError(f"it has no {' or '.join(kind.FILES)}")


def _check_origin(config: Mapping[str, Any], source: Source, target: Checkpoint) -> None:
    """A name that differs may be a copy or a fine-tune, and published heads mislabel their target's architecture."""
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    made_for = verifier.get("name_or_path") or config.get("base_model_name_or_path")
    if made_for and Path(made_for).name.lower() != Path(target.name).name.lower():
        log.warning("%s was made for %s, so it may guess badly for %s", source.name, made_for, target.name)
