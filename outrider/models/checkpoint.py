"""Everything about a language model's checkpoint but its weights."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from outrider.errors import StartupError
from outrider.models.config import GenericConfig, ModelConfig, is_native
from outrider.models.hub import Source, explained
from outrider.models.weights import shard_names


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: ModelConfig | GenericConfig
    tokenizer: PreTrainedTokenizerBase
    generation: Mapping[str, Any]  # generation_config.json
    eos_token_ids: frozenset[int]

    @classmethod
    def open(cls, name: str, revision: str | None = None, trusted: bool = False) -> "Checkpoint":
        return cls.at(Source.find(name, revision, trusted))

    @classmethod
    def at(cls, source: Source) -> "Checkpoint":
        described = source.read_json("config.json")
        model_type, has_code = described.get("model_type"), "AutoModelForCausalLM" in (described.get("auto_map") or ())
        has_defaults = (source.folder / "generation_config.json").exists()
        generation = source.read_json("generation_config.json") if has_defaults else {}
        with explained(f"cannot load {source.name}"):
            unsupported = f"the architecture {model_type!r} is not supported: it is no causal model of transformers"
            if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (has_code and source.trusted):
                raise StartupError(unsupported + "; --trust-remote-code runs the checkpoint's own code" * has_code)
            config = AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trusted)
            is_encoder = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
            if config.is_encoder_decoder or is_encoder:
                raise StartupError(unsupported)
            if quantization := getattr(config, "quantization_config", None):
                raise StartupError(f"the model's quantization_config is not supported: {quantization}")
            model_config = (ModelConfig if is_native(config) else GenericConfig).from_transformers(config)
        with explained(f"cannot load the tokenizer of {source.name}"):
            if not source.has_tokenizer:
                raise StartupError("there is no tokenizer.json")  # transformers would make up an empty one
            tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=source.trusted)
        listed = (generation.get("eos_token_id"), getattr(config, "eos_token_id", None), tokenizer.eos_token_id)
        eos = {token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None}
        return cls(source, model_config, tokenizer, generation, frozenset(eos))

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def vocab_size(self) -> int:
        """Ids from here up only pad the model's matrices, and are never drawn."""
        return min(len(self.tokenizer), self.config.vocab_size)

    def digest(self) -> str:
        """Tells versions of a model apart without reading gigabytes: its small files, and samples of the rest."""
        digest = hashlib.sha256(repr((self.config, self.generation, self.tokenizer.chat_template)).encode())
        if self.source.on_hub:  # the folder is named after the commit, and the weights may be on other hosts only
            digest.update(self.folder.name.encode())
        for shard in [] if self.source.on_hub else shard_names(self.folder):
            with (self.folder / shard).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                for offset in range(0, size, max(4096, size // 256)):
                    digest.update(os.pread(file.fileno(), 4096, offset))
        return digest.hexdigest()

    def check_drafts_for(self, target: "Checkpoint") -> None:
        ours, theirs = self.tokenizer.get_vocab(), target.tokenizer.get_vocab()
        if ours != theirs:
            token = min(ours.items() ^ theirs.items(), key=lambda item: (item[1], item[0]))[0]
            raise StartupError(
                f"the tokenizers of {self.name} and {target.name} differ: the id of {token!r} is "
                f"{ours.get(token, 'missing')} in the drafter's and {theirs.get(token, 'missing')} in the target's"
            )
        if self.vocab_size < target.vocab_size:
            raise StartupError(f"{self.name} embeds {self.vocab_size} tokens, but the target has {target.vocab_size}")
