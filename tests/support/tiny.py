"""Tiny random checkpoints with a real tokenizer."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from outrider.kernels.weights import WeightFormat

VOCAB = 320
EOS = 0
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = ["the rider rides ahead of the herd, and the herd follows where the road is right; user assistant thinking"]


def weight_format(int8):
    return WeightFormat.INT8 if int8 else WeightFormat.DENSE


@functools.cache
def tokenizer():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=["<|end|>", "<|start|>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([*CORPUS, "quick brown foxes jump over lazy dogs"], trainer)
    assert bpe.get_vocab_size() == VOCAB
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|end|>", chat_template=TEMPLATE)


def cache_groups(config, pages, ranks=1, window=None):
    """Every group with as many pages, or states."""
    return [group._replace(size=pages) for group in config.cache_groups(window, ranks, max_nodes=48)]


def _mean_of(name, model_type):
    if model_type.startswith("qwen3_5") and name.endswith("A_log"):
        return -3  # so that the recurrent state remembers for tens of tokens
    if model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.5  # its scores are not scaled down
    stores_offset = model_type.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
    return 1 if ("norm" in name and not stores_offset) or name.endswith(("scale", "scalar")) else 0


def save_model(folder, model_type="llama", *, dtype=torch.float32, noise=0.0, shard="1GB", branch_scale=1, **options):
    """The same arguments give the same model. With `noise`, it agrees with that one only part of the time.

    With a small `branch_scale`, the next token depends mostly on the last.
    """
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": EOS,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | options))
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for index, (name, weight) in enumerate([*model.named_parameters(), *scalars]):
            seeded = torch.Generator().manual_seed(index)
            weight.normal_(_mean_of(name, model_type), 0.15, generator=seeded)
            weight *= branch_scale if "o_proj" in name or "down_proj" in name else 1
            weight += noise * torch.randn(weight.shape, generator=seeded)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save_pretrained(folder)
    return str(folder)
