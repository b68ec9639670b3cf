"""Opening `--lora` for a checkpoint, before that has been downloaded: the checks, and the adapter's tokenizer."""

import copy
import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from outrider.errors import StartupError
from outrider.models.config import GenericConfig
from outrider.models.loading.checkpoint import Checkpoint
from outrider.models.loading.formats import ADAPTER_CONFIG
from outrider.models.loading.hub import Source, explained
from outrider.models.loading.lora.adapter import Adapter
from outrider.models.loading.tokenizer import load_tokenizer
from outrider.models.loading.weights import read_index

log = logging.getLogger(__name__)

_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "additional_chat_templates",
)
_UNUSED_FILES = ("config.json", "generation_config.json", "chat_template.json", "model.safetensors")


def open_adapter(name: str, base: Checkpoint, revision: str | None) -> tuple[Adapter, Checkpoint]:
    """Also returns `base` with the adapter's tokenizer and chat template, if it has any. `revision` is the base's."""
    if isinstance(base.config, GenericConfig):
        raise StartupError(f"--lora needs a native model, and {base.name} runs on transformers: {base.config.reason}")
    source = Source.find(name, trusted=base.source.trusted, is_adapter=True)
    with explained(f"cannot use the adapter {name} with {base.name}"):
        adapter = Adapter.open(source, base.config)
        if warning := _other_base(adapter, base, revision):  # said first, since it may explain an error
            log.warning("the adapter %s: %s", name, warning)
        warnings = adapter.check(read_index(base.folder).keys())
        adapted = _with_tokenizer(base, source, warnings)
    for warning in warnings:
        log.warning("the adapter %s: %s", name, warning)
    return adapter, adapted


def adapter_digest(adapter: Adapter) -> str:
    """Tells adapters apart by their contents, wherever they are."""
    digest = hashlib.sha256(adapter.sha256.encode())
    for file in (ADAPTER_CONFIG, *_TOKENIZER_FILES):
        if (path := adapter.source.folder / file).is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _other_base(adapter: Adapter, base: Checkpoint, revision: str | None) -> str | None:
    """Only a warning, because another name may be a copy, or the quantised form that QLoRA trains on."""
    trained_on = adapter.config.base_model_name_or_path
    if trained_on and _model_name(trained_on) != _model_name(base.name):
        return f"it was trained on {trained_on}, so it may work badly with {base.name}"
    served = (revision or "main", base.folder.name)  # the folder is named after the commit
    if base.source.on_hub and adapter.config.revision and adapter.config.revision not in served:
        return f"it was trained on the revision {adapter.config.revision} of {base.name}; see --revision"
    return None


def _model_name(name_or_path: str) -> str:
    """The last part of a hub name or a path. The hub's cache has models--OWNER--NAME/snapshots/COMMIT."""
    path = Path(name_or_path).absolute()
    if path.parent.name == "snapshots":
        path = path.parent.parent
    return path.name.rpartition("--")[2].lower()


def _with_tokenizer(base: Checkpoint, source: Source, warnings: list[str]) -> Checkpoint:
    """Trainers save the tokenizer that they used, often with a new chat template or end-of-sequence token."""
    unused = list(_UNUSED_FILES)
    if source.has_tokenizer and "tokenizer_config.json" in source.files:
        with explained("its tokenizer cannot be loaded"):
            tokenizer = load_tokenizer(source)
        tokenizer.chat_template = tokenizer.chat_template or base.tokenizer.chat_template
        if changed := tokenizer.get_vocab().items() ^ base.tokenizer.get_vocab().items():
            token, _ = min(changed, key=lambda item: (item[1], item[0]))
            warnings.append(f"its tokenizer is used, and has other tokens than the model's, such as {token!r}")
        eos = set() if tokenizer.eos_token_id is None else {tokenizer.eos_token_id}
        base = replace(base, tokenizer=tokenizer, eos_token_ids=base.eos_token_ids | eos)
        log.info("using the tokenizer of the adapter %s", source.name)
    else:
        unused += _TOKENIZER_FILES
        if _TEMPLATE_FILE in source.files:
            base = replace(base, tokenizer=copy.copy(base.tokenizer))
            base.tokenizer.chat_template = (source.folder / _TEMPLATE_FILE).read_text(encoding="utf-8-sig")
            log.info("using the chat template of the adapter %s", source.name)
    if files := [file for file in unused if file in source.files]:
        warnings.append(f"these files of it are not used: {', '.join(files)}")
    return base
