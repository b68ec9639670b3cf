"""The Triton draw against the reference, on rows of several blocks."""

import math
import random

import numpy as np
import pytest
import torch

from outrider.kernels.gpu import draw as draw_kernels
from outrider.kernels.interface import Draws
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.reference.logits import filtered_scores
from tests.support import sampling
from tests.support.gpu import DEVICE, HAS_GPU, needs_gpu, slow_without_gpu
from tests.support.sampling import DrawRule

REFERENCE = ReferenceKernels(torch.device("cpu"))
VOCAB = 128256 if HAS_GPU else 2500  # the last block is partial
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about lanes that are masked

RULES = [
    DrawRule(top_p=0.1, top_k=1, min_p=0.9),
    DrawRule(1.0),
    DrawRule(0.7, top_p=0.9),
    DrawRule(2.0, top_k=2),
    DrawRule(1.3, top_p=0.6, top_k=200, min_p=0.01),
]
SHAPES = {
    "normal": lambda vocab: torch.randn(vocab) * 3,
    "flat": lambda vocab: torch.randn(vocab) * 0.01,
    "peaked": lambda vocab: torch.randn(vocab).exp() * 2,
    "tied": lambda vocab: (torch.randn(vocab) * 2).round(),
    "equal": lambda vocab: torch.full((vocab,), -3.0),
    "masked": lambda vocab: torch.randn(vocab).masked_fill(torch.arange(vocab) % 1800 < 1500, -math.inf),
    "lowered": lambda vocab: torch.randn(vocab).masked_fill(torch.arange(vocab) % 3 == 0, -1e30),
}


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """Scratch and outputs begin as garbage, as they do when the allocator reuses memory."""
    new_empty, generator = torch.Tensor.new_empty, torch.Generator(DEVICE).manual_seed(0)

    def new_dirty(tensor, *arguments, **options):
        made = new_empty(tensor, *arguments, **options)
        if not (HAS_GPU and torch.cuda.is_current_stream_capturing()):
            made.view(torch.uint8).random_(generator=generator)
        return made

    monkeypatch.setattr(torch.Tensor, "new_empty", new_dirty)
    torch.manual_seed(0)


def keyed(rules):
    rng = random.Random(0)
    return [rule._replace(noise_key=rng.getrandbits(64)) for rule in rules]


def inputs(rules):
    """The settings are in reverse order, in part of a wider table, and the slots are a column of another."""
    table = torch.full((len(rules) + 1, 7), math.nan)
    slots = torch.arange(len(rules), 0, -1, dtype=torch.int32)
    table[slots, 1:5] = torch.tensor([(r.temperature, r.top_k, r.top_p, r.min_p) for r in rules]).view(-1, 4)
    keys = np.array([rule.noise_key for rule in rules], np.uint64).view(np.int32).reshape(-1, 2)
    return table.to(DEVICE)[:, 1:6], slots[:, None].repeat(1, 3).to(DEVICE)[:, 1], torch.tensor(keys, device=DEVICE)


def draw(scores, rules, count):
    return Draws(*(part.cpu() for part in draw_kernels.draw(scores.to(DEVICE), *inputs(rules), count)))


def assert_matches_the_reference(scores, rules, count):
    ours, expected = draw(scores, rules, count), sampling.draw(REFERENCE, scores, rules, count)
    possible = expected.confidences > 1e-30
    assert possible[:, 0].all()
    assert torch.equal(ours.tokens[possible], expected.tokens[possible])
    assert ((ours.tokens >= 0) & (ours.tokens < scores.shape[1])).all()
    torch.testing.assert_close(ours.confidences, expected.confidences, atol=1e-30, rtol=1e-3)


def assert_same_bits(one, other):
    assert torch.equal(one.tokens, other.tokens)
    assert torch.equal(one.confidences, other.confidences)


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[] if shape in ("tied", "masked") else slow_without_gpu) for shape in SHAPES]
)
def test_draws_match_the_reference(shape):
    assert_matches_the_reference(torch.stack([SHAPES[shape](VOCAB) for _ in RULES]), keyed(RULES), 4)


@slow_without_gpu
@pytest.mark.parametrize("vocab", [49152, 128256, 151936])
def test_draws_match_the_reference_at_real_sizes(vocab):
    rules = keyed([DrawRule(), DrawRule(0.7, top_p=0.9), DrawRule(1.0, top_p=0.95, top_k=40)])
    assert_matches_the_reference(torch.randn(len(rules), vocab) * 4, rules, 2)


@slow_without_gpu
def test_extreme_settings():
    rules = [
        DrawRule(1.0, top_k=VOCAB),
        DrawRule(1.0, top_k=2**31 - 1, top_p=0.5),
        DrawRule(1.0, top_k=VOCAB - 1),
        DrawRule(1e-5, top_k=50, top_p=0.9),
        DrawRule(1e-30, top_p=0.9),
        DrawRule(100.0, top_k=1),
        DrawRule(100.0, top_p=1e-9),
        DrawRule(1.0, top_p=0.0),
        DrawRule(1.0, top_p=1 - 2**-24),
        DrawRule(1.0, min_p=1.0),
    ]
    assert_matches_the_reference(torch.randn(len(rules), VOCAB) * 3, keyed(rules), 2)


@pytest.mark.parametrize(
    "rule", [DrawRule(1.0, top_k=3), DrawRule(1.0, top_k=9), DrawRule(1.0, 0.3), DrawRule(1.0, 0.8, top_k=12)]
)
def test_a_filter_keeps_exactly_the_tokens_that_the_reference_keeps(rule):
    """The leading scores come in equal pairs, and are so close that each cutoff falls inside a coarse bin."""
    scores = torch.randn(VOCAB) - 30
    scores[torch.randperm(VOCAB)[:20]] = torch.arange(20) // 2 * -1e-5
    tokens, confidences = draw(scores[None], [rule], 14)
    assert sorted(tokens[confidences > 0].tolist()) == filtered_scores(scores, rule).isfinite().nonzero()[:, 0].tolist()


def test_many_runners_up_can_come_from_one_block():
    scores = torch.randn(1, VOCAB)
    scores[0, 1100:1160] += 10
    assert_matches_the_reference(scores, keyed([DrawRule(1.0)]), 64)


def test_runners_up_beyond_the_allowed_tokens_have_no_confidence():
    scores = torch.full((2, VOCAB), -math.inf)
    scores[:, [0, VOCAB - 1]] = torch.tensor([-1.0, 1.0])
    assert_matches_the_reference(scores, keyed([DrawRule(), DrawRule(1.0, 0.99, 5)]), 4)


def test_greedy_takes_equal_scores_in_order():
    scores = torch.full((1, VOCAB), -1.0)
    scores[0, [7, 8, 1500, VOCAB - 1]] = torch.tensor([-0.0, 0.0, -0.0, 0.0])
    assert draw(scores, [DrawRule()], 5).tokens.tolist() == [[7, 8, 1500, VOCAB - 1, 0]]


@pytest.mark.parametrize("rule", [DrawRule(), DrawRule(1.0, 0.9, 2)])
def test_a_row_that_allows_no_draw_fails_alone(rule):
    scores = torch.randn(4, VOCAB)
    scores[0, -1], scores[1], scores[2, 1500] = math.nan, -math.inf, math.inf
    tokens, confidences = draw(scores, [rule] * 4, 5)
    assert confidences[:3].isnan().all()
    assert not tokens[:3].any()
    assert tokens[3, 0] == sampling.draw(REFERENCE, scores[3:], [rule]).tokens[0, 0]


def test_a_row_has_the_same_bits_alone_and_in_any_batch(monkeypatch):
    rules, scores = keyed(RULES[2::2]), (torch.randn(2, VOCAB + 3) * 3).to(DEVICE)[:, 1:-2]
    alone = [draw(row[None].clone(), [rule], 2) for row, rule in zip(scores, rules, strict=True)]
    monkeypatch.setattr(draw_kernels, "_PROGRAMS", 2 * len(rules))  # as in a large batch, a program has several blocks
    assert_same_bits(draw(scores, rules, 2), Draws(*map(torch.cat, zip(*alone, strict=True))))


@pytest.mark.skipif(HAS_GPU, reason="reorders the interpreter's programs")
def test_the_order_of_the_programs_does_not_matter(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    rules, scores = keyed(RULES[-1:]), torch.randn(1, VOCAB)
    in_order, set_index = draw(scores, rules, 3), builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_index(x, builder.grid_dim[1] - 1 - y, z))
    assert_same_bits(draw(scores, rules, 3), in_order)


@needs_gpu
def test_replays_of_a_large_batch_repeat_each_row_exactly():
    """A race between programs would show here."""
    rules, scores = keyed(RULES), torch.randn(len(RULES), VOCAB, device=DEVICE) * 3
    expected = Draws(*(part.repeat(256, 1) for part in draw(scores, rules, 8)))
    batch, given = torch.zeros(len(rules) * 256, VOCAB, device=DEVICE), inputs(rules * 256)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        draws = draw_kernels.draw(batch, *given, 8)
    batch.copy_(scores.repeat(256, 1))
    for _ in range(50):
        graph.replay()
        assert_same_bits(Draws(*(part.cpu() for part in draws)), expected)


def test_no_rows():
    assert draw(torch.zeros(0, VOCAB), [], 3).tokens.shape == (0, 3)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("scores", lambda scores: scores.half()),
        ("scores", lambda scores: scores[:, ::2]),
        ("settings", lambda settings: settings[:, :3]),
        ("slots", lambda slots: slots.long()),
        ("keys", lambda keys: keys[:1]),
        ("count", lambda _: 0),
    ],
)
def test_bad_input_is_named(name, spoil):
    given = dict(zip(("settings", "slots", "keys"), inputs(RULES[:2]), strict=True))
    given |= {"scores": torch.zeros(2, 8, device=DEVICE), "count": 1}
    with pytest.raises(ValueError, match=name):
        draw_kernels.draw(**given | {name: spoil(given[name])})
