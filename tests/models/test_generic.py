"""Models that run on `transformers`, and checkpoint and replay."""

import asyncio
import functools
import random
from dataclasses import astuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.startup.model_setup import ModelSetup
from outrider.wire import worker_pb2 as wire
from tests.support.calls import long_request, short_reply
from tests.support.families import save_family
from tests.support.local import local_engine, random_tokens, spy_on_logits
from tests.support.requests import random_request, result
from tests.support.tiny import VOCAB, save_model

OPTIONS = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "gemma2": {"head_dim": 16, "sliding_window": 8},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 8},
}
PROMPT, FIELDS = random_tokens(21), {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def make(kind, noise=0.0):
        return save_model(
            tmp_path_factory.mktemp(kind), kind, noise=noise, max_position_embeddings=1024, **OPTIONS[kind]
        )

    return make


def greedy(folder, count):
    model, tokens = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), list(PROMPT)
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item())
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize(
    ("kind", "replays"),
    [("gpt2", False), ("gpt_neox", False), ("gemma2", False), ("olmoe", False), ("mamba2", True), ("lfm2", True)],
)
async def test_partial_accepts_give_the_greedy_tokens_of_transformers(tiny, kind, replays, caplog):
    async with local_engine(tiny(kind), tiny(kind, noise=0.012), prefill_chunk=8) as local:
        first, second = [await local.complete(PROMPT, speculation={"draft_len": 4}, **FIELDS) for _ in range(2)]
        assert [worker.kernels for worker in local.engine.status().workers] == ["transformers"] * 2
        await local.assert_idle(epoch=1)
    assert first.token_ids == second.token_ids == greedy(tiny(kind), 40)
    assert 0 < first.speculation.accepted < first.speculation.drafted
    assert (first.speculation.replays > 0) == replays
    assert second.usage.cached_tokens == 0
    assert "singly" not in caplog.text


@pytest.mark.parametrize("kind", ["gemma2", "mamba2", "lfm2", "mamba"])
async def test_it_drafts_for_itself_without_a_miss_or_a_replay(tiny, kind):
    async with local_engine(tiny(kind), tiny(kind)) as local:
        stats = (await local.complete(PROMPT, speculation={"draft_len": 3}, **FIELDS)).speculation
    assert (stats.accepted, stats.replays) == (stats.drafted, 0)
    assert stats.drafted > 20


@pytest.mark.parametrize("kind", ["gemma2", "mamba2", "lfm2", "mamba"])
async def test_rejected_guesses_leave_no_trace_in_a_drafter(tiny, kind):
    model, guess = AutoModelForCausalLM.from_pretrained(tiny(kind, noise=0.012)), greedy(tiny(kind), 40)
    guess[::5] = [7] * 8  # so that some passes take several guessed tokens at once
    async with local_engine(tiny(kind), tiny(kind, noise=0.012)) as local:
        seen = spy_on_logits(local)
        for more in ({}, {"external_draft": {"token_ids": guess}}):
            stats = (await local.complete(PROMPT, speculation={"draft_len": 3}, **more, **FIELDS)).speculation
            assert 0 < stats.accepted < stats.drafted
    for tokens, path, logits in seen[::3]:
        expected = model(torch.tensor([[*tokens, *path]]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


async def test_a_model_that_is_wrong_on_several_tokens_steps_singly_and_says_so(tiny, caplog):
    async with local_engine(tiny("mamba"), tiny("mamba", noise=0.012), prefill_chunk=8) as local:
        completion = await local.complete(PROMPT, speculation={"draft_len": 4}, **FIELDS)
    assert completion.token_ids == greedy(tiny("mamba"), 40)
    assert "cannot gain from speculation" in caplog.text


@pytest.mark.parametrize(("kind", "replays"), [("llama", 0), ("gpt2", 0), ("mamba2", 2), ("lfm2", 2)])
async def test_three_drafts_of_four_with_two_four_and_none_accepted(tiny, kind, replays):
    truth, accepts = [*PROMPT, *greedy(tiny(kind), 30)], iter([2, 4, 0])

    def scripted(worker, _):
        real = worker.propose

        def propose(request):
            [task] = long_request(worker, request).tasks
            real(request)
            right = next(accepts, None) if task.max_len else None
            tokens = [
                (token + (i >= right)) % VOCAB
                for i, token in enumerate(truth[task.sequence.end :][:4])
                if right is not None
            ]
            tree = wire.Tree(tokens=tokens, parents=range(len(tokens)))
            proposal = wire.Proposal(tree=tree, bands=[0] * len(tokens))
            return short_reply(request, wire.ProposeReply(proposals=[proposal]))

        worker.propose = propose
        return worker

    async with local_engine(tiny(kind), "ngram", disguise=scripted) as local:
        completion = await local.complete(PROMPT, speculation={"draft_len": 4}, max_tokens=20, ignore_eos=True)
    assert completion.token_ids == truth[len(PROMPT) :][:20]
    assert astuple(completion.speculation)[:7] == (3, 12, 6, [2, 2, 1, 1], replays, 0.5, 3.0)
    tokens = len(completion.token_ids)
    assert (completion.speculation.tokens, completion.speculation.passes) == (tokens, tokens - 6)


async def test_a_preempted_replay_is_neither_counted_nor_passed_on(tiny):
    async with local_engine(tiny("lfm2"), "ngram") as local:
        [replica] = local.engine.coordinator.replicas
        real, flagged = replica._commit_one, []

        def commit(work, outcome):
            committed = real(work, outcome)
            if work.state.replay:
                flagged.append(work)
                replica.scheduler._preempt_last()
            return committed

        replica._commit_one = commit
        guess = {"token_ids": [5] * 40}
        completion = await local.complete(PROMPT, speculation={"draft_len": 2}, external_draft=guess, **FIELDS)
    assert completion.token_ids == greedy(tiny("lfm2"), 40)
    assert len(flagged) > 5
    assert completion.speculation.replays == 0


@pytest.mark.parametrize(("kind", "drafter"), [("lfm2", "lfm2"), ("gpt2", "llama"), ("llama", "mamba2")])
async def test_random_features_in_a_tight_pool(tiny, kind, drafter):
    rng = random.Random(kind)
    requests = [random_request(rng) for _ in range(14)]

    def tokens(outcome):  # log probabilities differ in their last bits
        return outcome if isinstance(outcome, str) else [(choice["token_ids"], choice["usage"]) for choice in outcome]

    async with local_engine(tiny(kind), tiny(drafter, noise=0.01), pages=50, draft_ngram=True) as local:
        plain = [await result(local, p, f | {"speculation": {"max_draft_len": 0}}) for p, f in requests]
        lengths = [{"speculation": {"draft_len": i % 4} if i % 4 else {}} for i in range(len(requests))]
        drafted = await asyncio.gather(*(result(local, p, f | n) for (p, f), n in zip(requests, lengths, strict=True)))
        await local.assert_idle(epoch=1)
    assert [tokens(outcome) for outcome, _ in drafted] == [tokens(outcome) for outcome, _ in plain]
    assert sum(accepted for _, accepted in drafted) > 0


@pytest.mark.parametrize("kind", ["gpt2", "mamba2"])
async def test_beams_and_prompt_scores_match_transformers(tiny, kind):
    model = AutoModelForCausalLM.from_pretrained(tiny(kind)).requires_grad_(False)
    inputs = torch.tensor([PROMPT])
    async with local_engine(tiny(kind), prefill_chunk=8) as local:
        beams = await local.complete(PROMPT, use_beam_search=True, beam_width=3, max_tokens=8, prompt_logprobs=0)
    assert (
        beams.token_ids
        == model.generate(inputs, num_beams=3, max_new_tokens=8, use_cache=False)[0, len(PROMPT) :].tolist()
    )
    expected = model(inputs).logits[0, :-1].log_softmax(1).gather(1, inputs[0, 1:, None])[:, 0]
    assert [entry.logprob for entry in beams.prompt_logprobs[1:]] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "flags", [{"quantization": "int8"}, {"attention_window": 64}, {"draft": "lookahead"}, {"draft_width": 2}]
)
def test_what_needs_a_native_model_is_refused(tiny, flags):
    with pytest.raises(StartupError, match="needs a native model"):
        ModelSetup.open(EngineConfig(model=tiny("gpt2"), **flags))


def test_longrope_is_served_only_while_its_frequencies_are_fixed(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    assert ModelSetup.open(EngineConfig(model=folder)).worker("target").max_len == 32


async def test_a_missing_tensor_is_not_made_up(tmp_path):
    folder, file = save_model(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(file).items() if "h.1.mlp.c_fc.weight" not in name}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(StartupError, match=r"no tensor transformer\.h\.1\.mlp\.c_fc\.weight"):
        async with local_engine(folder):
            pass


async def test_a_model_that_transformers_cannot_run_stops_the_start(tmp_path):
    folder = save_family(tmp_path, "qwen3_5", layer_types=["linear_attention"] * 3)
    with pytest.raises(StartupError, match="transformers cannot run the model in"):
        async with local_engine(folder):
            pass
