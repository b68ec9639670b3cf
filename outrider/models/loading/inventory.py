"""Accounting for every tensor of a language model's checkpoint: it is used, known to change nothing, or refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import replace

from outrider.errors import StartupError
from outrider.models.config import GenericConfig, ModelConfig, model_prefix
from outrider.models.loading.weights import MTP_TENSOR, Weights
from outrider.models.outline import OutlineLoader

_LORA = re.compile(r"\.lora_(embedding_)?[ab](\.|$)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"[._](weight_scale(_inv|_2)?|weight_(packed|zero_point|global_scale)|input_scale|qweight|qzeros|g_idx|absmax|SCB)$"
)
_RECOMPUTED = re.compile(
    r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|position_ids|embed_positions"
    r"|(attn|attention|crossattention)\.(bias|masked_bias|causal_mask))$"
)
"""Buffers that older versions of `transformers` saved: rotary tables and causal masks."""

_MTP = "multi-token prediction layers"
_OTHER_PARTS = {
    "vision and audio encoders": re.compile(
        r"(^|\.)(visual|(vision|audio)_(tower|model|encoder|embedder)|embed_(vision|audio)"
        r"|(multi_modal|mm)_projector|image_newline)(\.|$)"
    ),
    _MTP: MTP_TENSOR,
    "heads for other tasks": re.compile(r"^(v_head|multiple_choice_head|medusa_heads?)\."),
}
"""Parts of a checkpoint that play no part in predicting the next token of a text."""


def check_names(names: Iterable[str]) -> None:
    """This needs only the index, so it can run before the download."""
    for name in sorted(names):
        if _LORA.search(name):
            raise StartupError(
                f"{name} belongs to a LoRA adapter: save the adapter apart from its base model, and give it as --lora"
            )
        if _QUANTIZATION.search(name):
            raise StartupError(f"{name} belongs to quantised weights, which are not supported")


def check_tensors(weights: Weights, config: ModelConfig | GenericConfig) -> None:
    """Reads the files' headers. Which tensors a generic model needs is known only once `transformers` loads it."""
    check_names(weights.names)
    if isinstance(config, GenericConfig):
        names = [name for name in sorted(weights.names) if not is_spare(name, config)]
        for name in names:
            if name.endswith((".weight", ".bias")) or not weights.is_integer(name):
                weights.dtype(name)
        _check_experts(names)
        return
    load = outline(config, weights.names)
    for name, shape in load.tensors.shapes.items():
        weights.check(name, *shape)
    check_unused(weights.names - load.tensors.shapes.keys() - load.skipped, weights, config)


def outline(config: ModelConfig, names: Container[str]) -> OutlineLoader:
    """Learns which tensors the model would read from a checkpoint that has these names, and their shapes."""
    load = OutlineLoader.of(config.hidden_size, names=names)
    load = replace(load, model_prefix=model_prefix(load.tensors))
    for embedding in config.embeddings:
        config.read_embedding(embedding, load)
    list(config.read_layers(load))
    config.read_head(load)
    return load


def check_unused(names: Iterable[str], weights: Weights, config: ModelConfig | GenericConfig) -> None:
    """`names` are the tensors that the model has no place for."""
    for name in sorted(names):
        is_zero_bias = name.endswith(".bias") and name in weights and not weights.tensor(name).any()
        if not is_zero_bias and not is_spare(name, config):
            raise StartupError(f"the checkpoint has a tensor that the model in its config.json does not use: {name}")


def tensor_warnings(weights: Weights, config: ModelConfig | GenericConfig) -> list[str]:
    parts: Mapping[str, list[str]] = defaultdict(list)
    for name in sorted(weights.names):
        if part := _other_part(name, config):
            parts[part].append(name)
    warnings = [f"the checkpoint's {part} are not used (such as {names[0]})" for part, names in parts.items()]
    embedding, head = weights.embedding_name, weights.output_name
    if config.tied_embeddings and embedding and head and not weights.tensor(head).equal(weights.tensor(embedding)):
        warnings.append(f"config.json sets tie_word_embeddings, but {head} differs from {embedding}, so both are used")
    return warnings


def is_spare(name: str, config: ModelConfig | GenericConfig) -> bool:
    return bool(_RECOMPUTED.search(name) or _other_part(name, config))


def _other_part(name: str, config: ModelConfig | GenericConfig) -> str | None:
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    if layer and 0 <= int(layer[1]) - config.layer_count < config.mtp_layers:
        return _MTP
    return next((part for part, pattern in _OTHER_PARTS.items() if pattern.search(name)), None)


def _check_experts(names: Collection[str]) -> None:
    """`transformers` stacks whichever experts it finds, whatever their numbers."""
    counts: dict[str, int] = defaultdict(int)
    tensors = set()
    for match in filter(None, (re.fullmatch(r"(.*\.experts)\.(\d+)\.(.*)", name) for name in names)):
        counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
        tensors.add((match[1], match[3]))
    present = set(names)
    for layer, tensor in sorted(tensors):
        for expert in range(counts[layer]):
            if f"{layer}.{expert}.{tensor}" not in present:
                raise StartupError(f"the checkpoint has no tensor {layer}.{expert}.{tensor}, as other experts have")
