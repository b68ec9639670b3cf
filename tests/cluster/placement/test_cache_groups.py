"""A model with several cache groups through real Ray, sized from free memory and split between two ranks."""

import pytest

import outrider
from tests.support.families import save_family
from tests.support.local import load, logits_of, random_tokens
from tests.support.server import Server

PROMPT = random_tokens(75)
FIELDS = {"max_tokens": 45, "ignore_eos": True, "temperature": 0}
TREES = {"draft_len": 4, "draft_width": 3}


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_two_ranks_follow_trees_cache_hits_and_forks(tmp_path, family):
    target, draft = save_family(tmp_path / "target", family), save_family(tmp_path / "draft", family, noise=0.004)
    flags = ["--draft", draft, "--device", "cpu", "--tensor-parallel-size", 2, "--max-num-seqs", 4]
    with Server(target, *flags) as server, outrider.Client(server.wait_ready().grpc) as client:
        first = client.generate(PROMPT, speculation=TREES, **FIELDS)
        next_prompt = [*PROMPT, *first.token_ids, 7]
        second = client.generate(next_prompt, speculation=TREES, n=2, **FIELDS | {"temperature": 1, "top_k": 1})
        plain = client.generate(next_prompt, speculation={"draft_len": 0}, cache_salt="apart", **FIELDS)
        assert len(set(server.worker("target")["rank_pids"])) == 2
    assert 0 < first.speculation.accepted < first.speculation.drafted
    assert (second.usage.cached_tokens, plain.usage.cached_tokens) == (112, 0)
    assert [choice.token_ids for choice in second.choices] == [plain.token_ids] * 2

    logits = logits_of(load(target), next_prompt + plain.token_ids)
    for start, tokens in [(len(PROMPT), first.token_ids), (len(next_prompt), plain.token_ids)]:
        # One rank sums in another order, so a near-tie may go either way.
        assert max(row.max() - row[token] for row, token in zip(logits[start - 1 :], tokens, strict=False)) < 0.01
