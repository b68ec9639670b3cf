import math

import pytest
import torch
from scipy import stats

from outrider.decoding.history import History
from outrider.kernels import noise
from outrider.kernels.reference import ReferenceKernels
from outrider.wire.worker_pb2 import Sampling, SequenceSettings
from tests.support.sampling import DrawRule, draw

FILTERS = [(0, 1, 0), (1, 1, 0), (0.5, 0.8, 0), (2, 1, 7), (1.3, 0.6, 40), (1e-5, 1, 0), (1, 1e-9, 0), (1, 1, 1)]


def noise_key(seed, choice, index):
    return History(SequenceSettings(sampling=Sampling(seed=seed), choice=choice), None, 1, None).noise_key([0] * index)


@pytest.mark.parametrize("vocab", [1, 13, 5003])
def test_draws_match_the_reference(cpu, vocab):
    rules = [
        DrawRule(*filters, noise_key(seed, 0, 0), min_p=seed % 3 * 0.1) for filters in FILTERS for seed in range(25)
    ]
    logits = (torch.randn(len(rules), vocab + 3) * 3)[:, :vocab]
    logits[:, 1::5] = -torch.inf
    ours, expected = draw(cpu, logits, rules, 3), draw(ReferenceKernels(torch.device("cpu")), logits, rules, 3)
    possible = expected.confidences > 0
    assert possible[:, 0].all()
    assert torch.equal(ours.tokens[possible], expected.tokens[possible])
    torch.testing.assert_close(ours.confidences, expected.confidences, atol=1e-4, rtol=0)


@pytest.mark.parametrize("spread", [0, 0.01, 3, 40])
@pytest.mark.parametrize("step", [2**-20, 1], ids=["distinct", "tied"])
def test_filters_find_their_cutoff_however_the_scores_are_spread(cpu, spread, step):
    filters = [(1, 0.9, 0), (1, 1, 30), (1, 1, 9000), (0.7, 0.5, 3000), (1e-5, 1, 4)]
    rules = [DrawRule(*f, noise_key(seed, 0, 0)) for seed, f in enumerate(filters)]
    logits = (torch.randn(len(rules), 20_000) * spread / step).round() * step
    ours, expected = draw(cpu, logits, rules, 8), draw(ReferenceKernels(torch.device("cpu")), logits, rules, 8)
    possible = expected.confidences > 1e-20
    assert torch.equal(ours.tokens[possible], expected.tokens[possible])
    torch.testing.assert_close(ours.confidences, expected.confidences, atol=1e-20, rtol=1e-3)


@pytest.mark.parametrize(
    ("top_p", "top_k", "kept"), [(1, 0, 6), (1, 3, 3), (0.7, 0, 3), (0.6, 0, 2), (0.75, 3, 2), (1, 4, 5)]
)
def test_draws_follow_the_filtered_distribution(kernels, top_p, top_k, kept):
    probabilities = torch.tensor([0.4, 0.25, 0.15, 0.08, 0.08, 0.04])
    rules = [DrawRule(0.5, top_p, top_k, noise_key(7, 0, index)) for index in range(3000)]
    draws = draw(kernels, (probabilities.log() / 2).repeat(len(rules), 1), rules)
    counts = draws.tokens[:, 0].bincount()
    assert len(counts) == kept
    expected = probabilities[:kept].double()
    assert stats.chisquare(counts, expected / expected.sum() * len(rules)).pvalue > 1e-3


def test_greedy_takes_the_first_of_equals(kernels):
    assert draw(kernels, torch.tensor([[0.0, 2, 2, 1]]), [DrawRule()], 3).tokens.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("rule", [DrawRule(), DrawRule(1.0), DrawRule(1.0, 0.9, 2)])
def test_logits_that_allow_no_draw_are_reported(kernels, rule):
    logits = torch.tensor([[0, math.nan, 1], [-math.inf] * 3, [0, math.inf, 1]])
    for token, confidence in zip(*draw(kernels, logits, [rule] * 3), strict=True):
        assert math.isnan(confidence)
        assert 0 <= token < 3


def test_noise_is_gumbel():
    assert stats.kstest(noise.gumbel_noise(noise_key(1, 0, 0), torch.arange(100_000)), "gumbel_r").pvalue > 1e-3


def test_the_extreme_hashes_give_finite_noise(monkeypatch):
    monkeypatch.setattr(noise, "_scramble", lambda words: words)
    assert noise.gumbel_noise(0, torch.tensor([0, 2**32 - 1])).isfinite().all()
