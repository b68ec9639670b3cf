"""Reading adapter_config.json strictly: each key is applied, known to change nothing, or refused."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from outrider.errors import StartupError

T = TypeVar("T")

_INERT_KEYS = frozenset(
    {
        # Bookkeeping, and settings that matter only in training.
        *("auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "merge_weights"),
        # Details of a feature, which is accepted or refused by the key that turns it on.
        *("megatron_core", "qalora_group_size", "layers_pattern"),
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        # The biases that were trained are among the tensors.
        "bias",
        # peft overrides it by the class of each layer, and native models have no transposed (Conv1D) layers.
        "fan_in_fan_out",
    }
)
_UNMERGEABLE = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA) applies to only some tokens, so it cannot be merged",
    "arrow_config": "Arrow routes each token among several adapters, so it cannot be merged",
    "layer_replication": "it adds layers to the model",
}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # these leave the base weights alone
_BASE_CHANGING_INITS = re.compile(r"pissa.*|corda.*|astra.*|olora|loftq|lora_ga", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """The fields have peft's names. A module's or parameter's `name` is as it was in the model that was trained."""

    r: int
    lora_alpha: float
    rank_pattern: tuple[tuple[re.Pattern[str], int], ...]
    alpha_pattern: tuple[tuple[re.Pattern[str], float], ...]
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    ensure_weight_tying: bool
    target_modules: str | tuple[str, ...]
    exclude_modules: str | tuple[str, ...]
    layers_to_transform: tuple[int, ...]
    target_parameters: tuple[str, ...]
    modules_to_save: tuple[str, ...]
    trainable_token_indices: Mapping[str, tuple[int, ...]]  # by the end of an embedding's name
    base_model_name_or_path: str
    revision: str
    peft_version: str

    @classmethod
    def parse(cls, described: Mapping[str, Any]) -> Self:
        left = {key: value for key, value in described.items() if value is not None}
        _check_kind(left.pop("peft_type", None), left.pop("task_type", "CAUSAL_LM"))
        _check_init(left.pop("init_lora_weights", True))

        def take(key: str, convert: Callable[[Any], T], default: object) -> T:
            try:
                return convert(left.pop(key, default))
            except (ValueError, re.error) as error:
                raise StartupError(f"its {key} is not valid: {error}") from None

        config = cls(
            r=take("r", _rank, 8),
            lora_alpha=take("lora_alpha", _number, 8),
            rank_pattern=take("rank_pattern", lambda value: _patterns(value, _index), {}),
            alpha_pattern=take("alpha_pattern", lambda value: _patterns(value, _number), {}),
            use_rslora=take("use_rslora", _boolean, False),
            use_dora=take("use_dora", _boolean, False),
            lora_bias=take("lora_bias", _boolean, False),
            ensure_weight_tying=take("ensure_weight_tying", _boolean, False),
            target_modules=take("target_modules", _regex_or_names, []),
            exclude_modules=take("exclude_modules", _regex_or_names, []),
            layers_to_transform=take("layers_to_transform", _indices, []),
            target_parameters=take("target_parameters", _names, []),
            modules_to_save=take("modules_to_save", _names, []),
            trainable_token_indices=take("trainable_token_indices", _token_indices, {}),
            base_model_name_or_path=take("base_model_name_or_path", str, ""),
            revision=take("revision", str, ""),
            peft_version=take("peft_version", str, ""),
        )
        for key, value in left.items():
            is_off = value is False or value in ("", [], {})
            if not is_off and key not in _INERT_KEYS:
                reason = _UNMERGEABLE.get(key, "it could change what the adapter computes")
                raise StartupError(f"its option {key} is not supported: {reason}")
        return config

    def rank(self, name: str) -> int:
        return _first_match(self.rank_pattern, name, self.r)

    def scale(self, name: str) -> float:
        """What the product of the two factors is multiplied by."""
        alpha, rank = _first_match(self.alpha_pattern, name, self.lora_alpha), self.rank(name)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _selects(self.target_parameters, name)

    def leaves_out(self, name: str) -> bool:
        """Whether the config says that this module has no LoRA."""
        if _selects(self.exclude_modules, name):
            return True
        layer = re.search(r"\blayers\.(\d+)\.", name)
        if layer and self.layers_to_transform and int(layer[1]) not in self.layers_to_transform:
            return name not in self.target_modules
        return self.target_modules not in ((), "all-linear") and not _selects(self.target_modules, name)

    def targets_module(self, name: str) -> bool:
        """Whether the config says that this module has a LoRA."""
        is_selected = _selects(self.target_modules, name) and not self.leaves_out(name)
        return is_selected and self.rank(name) > 0 and not self.saves_contents(name)

    def saves_contents(self, name: str) -> bool:
        """Whether `modules_to_save` has this module, or one that it is in, in every version of peft."""
        return any(_selects(self.modules_to_save, name[: dot.start()]) for dot in re.finditer(r"\.|$", name))

    def saves_module(self, name: str) -> bool:
        return name.endswith(self.modules_to_save)

    def token_indices(self, name: str) -> tuple[int, ...]:
        return next((indices for end, indices in self.trainable_token_indices.items() if name.endswith(end)), ())


def _check_kind(peft_type: object, task_type: object) -> None:
    if peft_type is None:
        raise StartupError("its adapter_config.json has no peft_type, so it was not saved by peft")
    if peft_type != "LORA":
        raise StartupError(f"its peft_type is {peft_type}, and only LORA is supported")
    if task_type != "CAUSAL_LM":
        raise StartupError(f"its task_type is {task_type}, and only CAUSAL_LM is supported")


def _check_init(init: object) -> None:
    if isinstance(init, str) and _BASE_CHANGING_INITS.fullmatch(init):
        raise StartupError(
            f"its init_lora_weights is {init}, which changed the base model's weights before training: "
            "convert it to a plain LoRA adapter with peft, or serve the model that peft merges"
        )
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise StartupError(f"its init_lora_weights is {init!r}, which is not supported")


def _selects(selection: str | tuple[str, ...], name: str) -> bool:
    """peft takes a string as a regular expression for the whole name, and a list as the names' last parts."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, name))
    return f".{name}".endswith(tuple(f".{end}" for end in selection))


def _first_match(patterns: tuple[tuple[re.Pattern[str], T], ...], name: str, default: T) -> T:
    return next((value for pattern, value in patterns if pattern.match(name)), default)


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is neither true nor false")
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a number")
    return float(value)


def _index(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a whole number")
    return value


def _rank(value: object) -> int:
    if (rank := _index(value)) == 0:
        raise ValueError("it must be 1 or more")
    return rank


def _indices(value: object) -> tuple[int, ...]:
    return tuple(map(_index, value if isinstance(value, list) else [value]))


def _token_indices(value: object) -> dict[str, tuple[int, ...]]:
    by_module = value if isinstance(value, dict) else {"embed_tokens": value}
    return {name: _indices(indices) for name, indices in by_module.items()}


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{value!r} is not a list of names")
    return tuple(sorted(value))  # peft writes them in any order


def _regex_or_names(value: object) -> str | tuple[str, ...]:
    return re.compile(value).pattern if isinstance(value, str) else _names(value)


def _patterns(value: object, convert: Callable[[Any], T]) -> tuple[tuple[re.Pattern[str], T], ...]:
    """Each key is a regular expression for the last parts of a name."""
    if not isinstance(value, dict):
        raise ValueError(f"{value!r} is not an object")
    return tuple((re.compile(rf"(.*\.)?({key})$"), convert(number)) for key, number in value.items())
