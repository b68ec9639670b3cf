"""Experts, hybrids, Gemma and Granite: the logits of `transformers`, and the same bits however rows are grouped."""

import functools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.bench.prompts import BUILT_IN
from outrider.kernels.layout import Span, StateUse
from outrider.kernels.reference import ReferenceKernels
from tests.support.families import FAMILIES, save_family
from tests.support.local import load, logits_of, open_checkpoint, random_tokens
from tests.support.oracle import PASSAGE, expected_logits, mean_kl
from tests.support.trees import DraftTree

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = random_tokens(70)  # three and a half windows
cached_logits = functools.cache(lambda folder: expected_logits(folder, TOKENS))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("family"), request.param)


def test_logits_match_transformers(family, kernels):
    actual = logits_of(load(family, kernels), TOKENS)
    torch.testing.assert_close(actual, cached_logits(family), atol=0.02, rtol=0)  # KV is in 16 bits


def test_int8_stays_close_and_is_exact_for_the_first_token(family, kernels):
    tokens = [open_checkpoint(family).config.first_token, *TOKENS]
    exact, rounded = (logits_of(load(family, kernels, int8=int8), tokens) for int8 in (False, True))
    errors = (rounded - exact).abs().amax(1)
    assert errors[0] < errors.median() / 5
    assert errors.median() < 0.2  # not the mean: in a random model, rounding often changes a token's experts


@pytest.mark.parametrize("int8", [False, True])
def test_logits_are_the_same_bits_alone_in_a_chunk_in_a_batch_and_on_a_branch(family, cpu, int8):
    model, tokens, pages = load(family, cpu, int8=int8), TOKENS[:42], [9, 3, 7, 5]
    alone = torch.cat([model.forward([token], [Span(pages, i, 1)], [0]).logits for i, token in enumerate(tokens)])

    assert torch.equal(logits_of(model, tokens), alone)

    first = model.forward(tokens[:21], [Span(pages, 0, 21)], range(21)).logits
    spans = [Span([20], 0, 7, state=StateUse(1)), Span(pages, 21, 15), Span([21], 0, 1, state=StateUse(2))]
    batch = model.forward([*random_tokens(7, 1), *tokens[21:36], 5], spans, range(7, 22)).logits
    assert torch.equal(torch.cat([first, batch]), alone[:36])

    tree, path = DraftTree((8, 9, tokens[37], 10, tokens[38], 11, tokens[39]), (0, 1, 0, 3, 3, 4, 5)), [0, 3, 5, 7]
    branch = model.forward([tokens[36], *tree.tokens], [Span(pages, 36, 0, tree.masks)], path).logits
    assert torch.equal(branch, alone[36:40])

    for group, (kind, *_) in enumerate(model.groups):  # accept that branch: its entries are in the third page
        if kind != "recurrent":
            model.move([7 * 16 + 4 + node for node in path], [7 * 16 + 4 + depth for depth in range(4)], group)
    after = model.forward(tokens[40:], [Span(pages, 40, 0, [1, 3], state=StateUse(accepted=path))], [0, 1]).logits
    assert torch.equal(after, alone[40:])


def test_one_native_call_gives_the_bits_of_a_call_for_each_operation(family, cpu):
    model = load(family, cpu)
    spans = [Span([0], 0, 9), Span([1], 0, 1, [1, 3, 5], state=StateUse(1))]
    apart = model.forward(TOKENS[:13], spans, range(13), taps=[0]).logits  # only Python can supply hidden states
    assert torch.equal(model.forward(TOKENS[:13], spans, range(13)).logits, apart)


def test_the_sizes_that_are_worked_out_before_loading_are_those_that_are_loaded(family):
    model = load(family, ReferenceKernels(torch.device("cpu")))
    for group, layers in zip(model.groups, model.caches, strict=True):
        is_recurrent = group.kind == "recurrent"
        pools = [pool for layer in layers for pool in (layer.pools if is_recurrent else (layer.keys, layer.values))]
        assert sum(pool.nbytes for pool in pools) == group.size * group.unit_bytes


def test_a_pass_reports_the_experts_that_it_read(tmp_path, kernels):
    model = load(save_family(tmp_path, "granitemoe"), kernels)
    total, per_row, share = model.abilities().experts
    assert (total, per_row) == (2 * 6, 2 * 3)
    assert 0.6 < share < 0.7
    for rows, expected in [(1, per_row), (60, total), (1, per_row)]:
        assert model.forward(TOKENS[:rows], [Span(range(4), 0, rows)], []).experts_read == expected


def greedy_answer(model, prompt, count):
    """The prompt and the answer, and the logits from which each token of the answer was drawn."""
    tokens, start, logits = list(prompt), 0, []
    for _ in range(count):
        rows = len(tokens) - start
        logits.append(model.forward(tokens[start:], [Span(range(64), start, rows)], [rows - 1]).logits[0])
        start = len(tokens)
        tokens.append(int(logits[-1].argmax()))
    return tokens, torch.stack(logits)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("int8", "bound"), [(False, 0.001), (True, 0.005)])
@torch.no_grad()
def test_the_real_granite_matches_transformers(int8, bound):
    model, tokenizer = load(GRANITE, int8=int8), open_checkpoint(GRANITE).tokenizer
    oracle = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    passage = tokenizer.encode(PASSAGE)
    on_passage = mean_kl(oracle(torch.tensor([passage])).logits[0], logits_of(model, passage))

    system, on_answers = {"role": "system", "content": "You are a helpful assistant."}, []  # the default has a date
    for line in BUILT_IN.read_text().splitlines():
        chat = [system, {"role": "user", "content": json.loads(line)["prompt"]}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        tokens, logits = greedy_answer(model, prompt, 64)
        on_answers.append(mean_kl(oracle(torch.tensor([tokens[:-1]])).logits[0, -64:], logits))
    print(f"mean KL: {on_passage:.5f} on the passage, {sum(on_answers) / len(on_answers):.5f} on the answers")
    assert on_passage <= bound
    assert sum(on_answers) / len(on_answers) <= bound
