"""LoRA adapters that the real `peft` makes for the tiny checkpoints, and the logits that it computes with them."""

import json
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

TENSORS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def save_adapter(folder, base, *, loader=AutoModelForCausalLM, saving=None, **options):
    """Everything that would be trained is moved at random. `saving` has arguments for `save_pretrained`."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng():
        warnings.simplefilter("ignore")  # peft has advice on tied layers and the like
        torch.manual_seed(0)
        model = get_peft_model(loader.from_pretrained(base), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.07 * torch.randn_like(parameter)
        model.save_pretrained(folder, **saving or {})
    return str(folder)


def rewrite(adapter, change=dict, **settings):
    """`change` is given the adapter's tensors, and returns new ones. `settings` go into its config."""
    folder = Path(adapter)
    tensors = change({name: tensor.clone() for name, tensor in load_file(folder / TENSORS).items()})
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / TENSORS)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | settings))


def load_with_peft(base, adapter, loader=AutoModelForCausalLM, dtype=torch.float32):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PeftModel.from_pretrained(loader.from_pretrained(base, dtype=dtype), adapter)


@torch.no_grad()
def peft_logits(base, adapter, tokens, loader=AutoModelForCausalLM):
    """With the adapter unmerged, as it was in training."""
    return load_with_peft(base, adapter, loader)(input_ids=torch.tensor([tokens])).logits[0]
