"""Several ranks give one rank's logits. They are plain processes here: on GPUs if there are enough, or else on CPUs."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.multiprocessing

from outrider.kernels import select_kernels
from outrider.kernels.layout import Span, StateUse
from outrider.kernels.steps import StepLimits
from outrider.kernels.weights import WeightFormat
from outrider.models.loading.weights import Weights
from outrider.models.parallel.ranks import Membership, Ranks
from outrider.models.parallel.sharding import Shard
from outrider.models.transformer import Transformer
from outrider.workers.group import Leader, follow
from tests.support.families import FAMILIES
from tests.support.local import open_checkpoint, random_tokens
from tests.support.tiny import VOCAB, cache_groups, save_model

TOKENS = [0, *random_tokens(29)]  # int8 is exact for that first token
MODELS = {  # a width that the ranks do not divide, biases, tied and normed variants
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 101, "vocab_size": VOCAB + 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 24, "shard": "40KB"}),
    **FAMILIES,
    "gpt_oss": ("gpt_oss", FAMILIES["gpt_oss"][1] | {"intermediate_size": 41}),
}


def exercise(model):
    """A prefill, a tree, and a step after its second branch has been moved up."""
    outputs = [model.forward(TOKENS[:1], [Span([1, 0], 0, 1)], [0])]
    outputs += [model.forward(TOKENS[1:5], [Span([1, 0], 1, 4)], [])]
    outputs += [model.forward(TOKENS[5:20], [Span([1, 0], 5, 15)], range(15), [1, 2])]
    outputs += [model.forward(TOKENS[20:24], [Span([1, 0], 20, 0, [1, 3, 5, 13])], range(4))]
    for group, (kind, *_) in enumerate(model.abilities().groups):
        model.move(*(([0], [3]) if kind == "recurrent" else ([6, 7], [5, 6])), group)
    outputs += [model.forward(TOKENS[24:25], [Span([1, 0], 23, 0, [1], state=StateUse(3, accepted=[0, 2, 3]))], [0])]
    tensors = [t for logits, states, *_ in outputs for t in (logits[:, :VOCAB], *(states[i] for i in sorted(states)))]
    return [tensor.cpu() for tensor in tensors]


def rank_main(rank, size, folders, scratch):
    device = torch.device("cuda", rank) if torch.cuda.device_count() >= size else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    ranks = Ranks(Membership(rank, size, f"{scratch}/meeting"), device, ordered=True)
    store = torch.distributed.distributed_c10d._get_default_store()  # what NCCL's monitor polls
    store.set(f"rank {rank}", "here")
    ranks.agree(True)
    assert store.check([f"rank {other}" for other in range(size)])
    assert not Path(scratch, "meeting").exists()
    kernels = select_kernels(device, 1, VOCAB, graphs=StepLimits(2, 9))
    if rank == 1:
        kernels.warnings.append("it fell back")
    for (index, (folder, config)), format in itertools.product(enumerate(folders), WeightFormat):
        groups = cache_groups(config, 8, size)
        shard = Shard(config, Weights(folder), kernels, ranks, groups=groups, max_len=64, format=format)
        assert groups[-1].unit_bytes < config.cache_groups(max_nodes=48)[-1].unit_bytes
        assert len(shard._embeddings[0]) == -(-config.vocab_size // size)
        if rank == 0:
            assert shard.abilities()[3:5] == (kernels.name, ["rank 1: it fell back"])
            torch.save(exercise(Leader(shard, ranks)), f"{scratch}/{index}-{format.name}.pt")
            ranks.broadcast(b"\xff")  # no command, so the others stop following
        else:
            with pytest.raises(Exception, match="parsing message"):
                follow(shard, ranks)
    assert kernels.warnings == ["it fell back"] * (rank == 1)


@pytest.mark.parametrize("size", [2, 4])  # the second is more than the KV heads
def test_ranks_give_one_ranks_logits(tmp_path, size):
    checkpoints = [
        open_checkpoint(save_model(tmp_path / name, kind, **options)) for name, (kind, options) in MODELS.items()
    ]
    folders = [(checkpoint.folder, checkpoint.config) for checkpoint in checkpoints]
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that the imports are paid for once
    torch.multiprocessing.start_processes(rank_main, (size, folders, tmp_path), size, start_method="forkserver")
    for index, (folder, config) in enumerate(folders):
        whole = Transformer(
            config,
            Weights(folder),
            select_kernels(torch.device("cpu"), 1, VOCAB),
            groups=cache_groups(config, 8),
            max_len=64,
        )
        expected, rounded = exercise(whole), torch.load(tmp_path / f"{index}-INT8.pt")
        torch.testing.assert_close(torch.load(tmp_path / f"{index}-DENSE.pt"), expected, atol=5e-3, rtol=0)
        torch.testing.assert_close(rounded[0], expected[0], atol=0.02, rtol=0)
        assert (rounded[2] - expected[2]).abs().amax(1).median() < 0.2  # rounding may change a few tokens' experts
    assert not (tmp_path / "meeting").exists()
