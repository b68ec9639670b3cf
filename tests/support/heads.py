"""Random draft heads for the tiny models, written out by hand in their publishers' layouts."""

import json

import torch
from safetensors.torch import save_file

from tests.support.tiny import VOCAB

HIDDEN = 64
DRAFT_VOCAB = 200
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}


def random_tensors(shapes):
    seeded = torch.Generator().manual_seed(len(shapes))
    means = {name: 1 if "norm" in name else 0 for name in shapes}
    return {name: means[name] + 0.15 * torch.randn(shape, generator=seeded) for name, shape in shapes.items()}


def eagle(layer="midlayer", **more_shapes):
    shapes = {
        "fc.weight": (HIDDEN, 3 * HIDDEN),
        f"{layer}.self_attn.q_proj.weight": (HIDDEN, 2 * HIDDEN),
        f"{layer}.self_attn.k_proj.weight": (HIDDEN // 2, 2 * HIDDEN),
        f"{layer}.self_attn.v_proj.weight": (HIDDEN // 2, 2 * HIDDEN),
        f"{layer}.self_attn.o_proj.weight": (HIDDEN, HIDDEN),
        f"{layer}.mlp.gate_proj.weight": (96, HIDDEN),
        f"{layer}.mlp.up_proj.weight": (96, HIDDEN),
        f"{layer}.mlp.down_proj.weight": (HIDDEN, 96),
        f"{layer}.hidden_norm.weight": (HIDDEN,),
        f"{layer}.input_layernorm.weight": (HIDDEN,),
        f"{layer}.post_attention_layernorm.weight": (HIDDEN,),
        "norm.weight": (HIDDEN,),
        "lm_head.weight": (DRAFT_VOCAB, HIDDEN),
    }
    ids = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))[:DRAFT_VOCAB].sort().values
    mapping = {"d2t": ids - torch.arange(DRAFT_VOCAB), "t2d": torch.isin(torch.arange(VOCAB), ids)}
    config = LLAMA | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFT_VOCAB}
    return config, random_tensors(shapes | more_shapes) | mapping


def medusa(heads=3, blocks=1, prefix="", outputs=True):
    shapes = {}
    for head in range(heads):
        for block in range(blocks):
            shapes[f"{prefix}{head}.{block}.linear.weight"] = (HIDDEN, HIDDEN)
            shapes[f"{prefix}{head}.{block}.linear.bias"] = (HIDDEN,)
        shapes |= {f"{prefix}{head}.{blocks}.weight": (VOCAB, HIDDEN)} if outputs else {}
    return {"medusa_num_heads": 2, "medusa_num_layers": 1} | ({} if outputs else {"version": "2"}), random_tensors(
        shapes
    )


def redrafter(exit_dim=2 * HIDDEN, rnn=True):
    shapes = {"lm_head.2.weight": (VOCAB, exit_dim)}
    for block in range(2):
        shapes |= {f"lm_head.{block}.linear.weight": (exit_dim, exit_dim), f"lm_head.{block}.linear.bias": (exit_dim,)}
    if exit_dim != 2 * HIDDEN:
        shapes |= {"input_proj.weight": (exit_dim, 2 * HIDDEN), "input_proj.bias": (exit_dim,)}
    if rnn:
        shapes |= {"rnn_u.weight": (HIDDEN, HIDDEN), "rnn_u.bias": (HIDDEN,), "rnn_w.weight": (HIDDEN, HIDDEN)}
    config = {"model_type": "recurrent_drafting_drafter", "vocab_size": VOCAB, "hidden_size": HIDDEN}
    return config | {"exit_dim": exit_dim, "num_draft_layers": 2, "rnn": rnn}, random_tensors(shapes)


def save_head(folder, config, tensors, file=None):
    file = file or ("medusa_lm_head.safetensors" if "medusa_num_heads" in config else "model.safetensors")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith(".safetensors") else torch.save)(tensors, folder / file)
    return str(folder)
