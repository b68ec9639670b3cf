import pytest
import torch

from outrider.kernels.layout import Span
from tests.support.local import load, logits_of, open_checkpoint, random_tokens
from tests.support.oracle import PASSAGE, expected_logits, mean_kl
from tests.support.tiny import save_model
from tests.support.trees import DraftTree


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
WINDOWED = {"use_sliding_window": True, "sliding_window": 9}
VARIANTS = {
    "llama2": ("llama", {"num_key_value_heads": 4, "dtype": torch.float16}),
    "llama2-linear": ("llama", rope("linear", factor=4.0)),
    "llama2-dynamic": ("llama", rope("dynamic", factor=4.0)),
    "llama3-sharded": ("llama", {**LLAMA3, "dtype": torch.bfloat16, "shard": "40KB"}),
    "llama-proportional": ("llama", rope("proportional", partial_rotary_factor=0.5, factor=2.0)),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 2}),
    "smollm3-window": ("smollm3", {"no_rope_layer_interval": 2, **WINDOWED}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"max_window_layers": 1, **WINDOWED}),
    "qwen2.5-yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "head_dim": 32}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    model_type, options = VARIANTS[request.param]
    return save_model(tmp_path_factory.mktemp("variant"), model_type, **options)


def test_logits_match_transformers(variant, kernels):
    tokens = random_tokens(90)
    actual = logits_of(load(variant, kernels), tokens)
    torch.testing.assert_close(actual, expected_logits(variant, tokens), atol=0.01, rtol=0)  # KV is in 16 bits


@pytest.mark.parametrize("int8", [False, True])
def test_logits_are_the_same_bits_alone_in_a_chunk_in_a_batch_and_on_a_branch(variant, cpu, int8):
    model, tokens, pages = load(variant, cpu, int8=int8), random_tokens(40), [9, 3, 7, 5]
    alone = torch.cat([model.forward([token], [Span(pages, i, 1)], [0]).logits for i, token in enumerate(tokens)])

    assert torch.equal(logits_of(model, tokens), alone)

    first = model.forward(tokens[:21], [Span(pages, 0, 21)], range(21)).logits
    spans = [Span([20], 0, 7), Span(pages, 21, 15), Span([21], 0, 1)]
    batch = model.forward([*random_tokens(7, 1), *tokens[21:36], 5], spans, range(7, 22)).logits
    assert torch.equal(torch.cat([first, batch]), alone[:36])

    tree = DraftTree((8, 9, tokens[37], 10, tokens[38], 11, tokens[39]), (0, 1, 0, 3, 3, 4, 5))
    branch = model.forward([tokens[36], *tree.tokens], [Span(pages, 36, 0, tree.masks)], [0, 3, 5, 7]).logits
    assert torch.equal(branch, alone[36:])


def test_the_real_smollm2_matches_transformers(kernels):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = open_checkpoint(name).tokenizer.encode(PASSAGE)[:80]
    expected, actual = expected_logits(name, tokens), logits_of(load(name, kernels), tokens)
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)
    assert mean_kl(expected, actual) < 1e-5


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_int8_keeps_the_real_1_7b_close_to_float32():
    name = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    tokens = open_checkpoint(name).tokenizer.encode(PASSAGE)
    divergence = mean_kl(expected_logits(name, tokens), logits_of(load(name, int8=True), tokens))
    print(f"mean KL over {len(tokens)} tokens: {divergence:.5f}")
    assert divergence <= 0.002


@pytest.mark.parametrize("int8", [False, True])
def test_all_layers_in_one_call_give_the_bits_of_one_call_each(target, cpu, int8):
    model, tokens = load(target, cpu, int8=int8), random_tokens(13)
    spans = [Span([0], 0, 9), Span([1], 0, 1, [1, 3, 5])]
    apart = model.forward(tokens, spans, range(13), taps=[0]).logits  # which only Python can supply
    assert torch.equal(model.forward(tokens, spans, range(13)).logits, apart)
    with pytest.raises(ValueError, match="page 64"):
        model.forward([1], [Span([64], 0, 1)], [0])


def test_a_move_reads_every_source_before_it_writes(target, kernels):
    model, tokens = load(target, kernels), random_tokens(33)
    model.forward(tokens[:32], [Span([0, 1], 0, 32)], [])
    expected = model.forward(tokens[32:], [Span([0, 1, 2], 32, 1)], [0]).logits
    model.move(range(32), [*range(16, 32), *range(16)])
    assert torch.equal(model.forward(tokens[32:], [Span([1, 0, 2], 32, 1)], [0]).logits, expected)
    with pytest.raises((ValueError, IndexError)):
        model.move([0], [64 * 16])
