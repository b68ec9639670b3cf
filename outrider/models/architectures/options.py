"""A `transformers` config that notes which options an architecture reads, so that none is silently ignored."""

import dataclasses
from typing import Any

from transformers import PreTrainedConfig

from outrider.errors import StartupError

_WITHOUT_EFFECT = {
    # They matter only in training, or to how `transformers` returns its results.
    *("initializer_range", "attention_dropout", "router_aux_loss_coef", "router_jitter_noise", "pretraining_tp"),
    *("use_cache", "output_router_logits", "pad_token_id", "eos_token_id"),
    # The config has already turned these into `layer_types`, `sliding_window` and `no_rope_layers`.
    *("use_sliding_window", "max_window_layers", "no_rope_layer_interval"),
    # Text is causal, unless this says "all", which is refused for any back end.
    "use_bidirectional_attention",
}


class NotNativeError(Exception):
    """The model has to run on `transformers`. The message says why."""


class ModelOptions:
    def __init__(self, config: Any) -> None:
        self._config = config
        self._read: set[str] = set()
        self.confirmed: list[str] = []
        by_layer = config.to_dict().get("per_layer_config") or {}
        self._differing = {name for differences in by_layer.values() for name in differences}

    def __getattr__(self, name: str) -> Any:
        if name in self._differing:
            raise _differs(name)
        self._read.add(self._config.attribute_map.get(name, name))
        return getattr(self._config, name)

    def get(self, name: str, default: Any = None) -> Any:
        """For an option that not every config of the family has, or that may be None."""
        value = getattr(self, name, None)
        return default if value is None else value

    def defines(self, name: str) -> bool:
        """Whether the architecture has this option. A config also keeps any other key of its file."""
        return any(field.name == name for field in dataclasses.fields(self._config))

    def of_layer(self, index: int, name: str) -> Any:
        """For an option that differs between layers."""
        self._read.add(name)
        return getattr(self._config.per_layer_config[index], name)

    def ignore(self, *names: str) -> None:
        """For options that the architecture's own definition does not use either, as this model is set up."""
        self._read.update(names)

    def confirm(self, name: str, *values: object) -> None:
        """For a key that publishers write for other engines. It draws no warning if it has one of these values."""
        if getattr(self._config, name, None) in values:
            self.confirmed.append(name)

    def require(self, name: str, *values: object) -> None:
        """For such a key with which other engines would compute something else, although `transformers` ignores it."""
        if (value := getattr(self._config, name, None)) not in (None, *values):
            raise StartupError(f"{name} = {value!r} is not implemented for a {self._config.model_type} model")
        self.confirm(name, *values)

    def check_all_read(self) -> None:
        """An option that nothing has read must be at its default."""
        if unread := self._differing - self._read:
            raise _differs(min(unread))
        kind = type(self._config)
        common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
        accounted_for = self._read | common | _WITHOUT_EFFECT
        for field in dataclasses.fields(kind):
            if kind.attribute_map.get(field.name, field.name) in accounted_for:
                continue
            if (value := getattr(self._config, field.name)) != field.default:
                raise NotNativeError(f"the native definition does not implement {field.name} = {value!r}")


def _differs(name: str) -> NotNativeError:
    return NotNativeError(f"the native definition does not implement a {name} that differs between layers")
