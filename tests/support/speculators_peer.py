"""Run in an environment that has `speculators`: write a random EAGLE-3 head for a target, and its draft logits."""

import json
import sys

import torch
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig, AutoModelForCausalLM

target, folder, case = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
torch.manual_seed(0)
torch.set_grad_enabled(False)
verifier = AutoModelForCausalLM.from_pretrained(target)
shape = {name: getattr(verifier.config, name) for name in ("vocab_size", "hidden_size", "intermediate_size")}
layer = AutoConfig.for_model(
    **shape, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, head_dim=16, **case["layer"]
)
ids = torch.randperm(layer.vocab_size)[:200].sort().values
head = Eagle3DraftModel.from_training_args(
    layer,
    t2d=torch.isin(torch.arange(layer.vocab_size), ids),
    d2t=ids - torch.arange(len(ids)),
    draft_vocab_size=len(ids),
    verifier_name_or_path=target,
    draft_attn_impl="eager",
    ttt_steps=3,
    **case["head"],
)
for name, weight in head.named_parameters():
    if weight.requires_grad:
        weight.normal_("norm" in name, 0.15)
head.save_pretrained(folder)

tokens, steps = torch.tensor([case["tokens"]]), []
states = verifier(tokens[:, :-1], output_hidden_states=True).hidden_states
head.lm_head.register_forward_hook(lambda _module, _inputs, logits: steps.append(logits[0]))
features = torch.cat([states[index] for index in head.target_layer_ids], dim=2)
head.eval()(features, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=3)
torch.save({"ids": ids, "logits": torch.stack(steps)}, f"{folder}/expected.pt")
