"""Loading a model through `transformers`, which by itself makes up missing tensors and drops unknown ones."""

from typing import Any

import torch
import transformers

from outrider.errors import StartupError
from outrider.models.config import GenericConfig
from outrider.models.loading.hub import explained
from outrider.models.loading.inventory import check_unused, is_spare
from outrider.models.loading.weights import Weights


def load_module(config: GenericConfig, weights: Weights, dtype: torch.dtype, trusted: bool) -> Any:
    with explained(f"cannot load the checkpoint in {weights.folder}"):
        module, report = _from_pretrained(weights, dtype, trusted)
        if report["missing_keys"]:
            raise StartupError(f"it has no tensor {min(report['missing_keys'])}")
        if report["mismatched_keys"]:
            name, found, expected = min(report["mismatched_keys"])
            raise StartupError(f"{name} has the shape {list(found)}, but the config implies {list(expected)}")
        check_unused(report["unexpected_keys"], weights, config)
        _check_integers(module, weights, config)
        _check_aliases(module, weights)
    return module.requires_grad_(False).eval()


def _from_pretrained(weights: Weights, dtype: torch.dtype, trusted: bool) -> Any:
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would print a table of what the caller says in one line
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            weights.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=trusted,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported by name
        )
    except RuntimeError as error:
        if "CONVERSION" in str(error):  # the message only points to that table
            raise StartupError("tensors that have to be joined, such as a layer's experts, differ in shape") from error
        raise
    finally:
        transformers.logging.set_verbosity(verbosity)


def _check_integers(module: Any, weights: Weights, config: GenericConfig) -> None:
    """Integers are right for a table of indices. Anywhere else they were cast to floats, without their scales."""
    tables = {name.split(".")[-1] for name, tensor in module.state_dict().items() if not tensor.is_floating_point()}
    for name in sorted(weights.names):
        if weights.is_integer(name) and name.split(".")[-1] not in tables and not is_spare(name, config):
            weights.dtype(name)


def _check_aliases(module: Any, weights: Weights) -> None:
    """A name with and without the base model's prefix is one parameter, which gets only one of the two."""
    for name in sorted(weights.names):
        alias = f"{module.base_model_prefix}.{name}"
        if alias in weights and not weights.tensor(alias).equal(weights.tensor(name)):
            raise StartupError(f"{name} and {alias} are the same parameter, with different values")
