"""A head's accepted length as greedy chains of 3: as served, without the prompt's features, and with shuffled ones.

The workers run in this process, behind gRPC, so that the features can be tampered with on their way.
"""

import argparse
import asyncio
import random
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.hosts import Host, access
from outrider.acceptance import mean_accepted_length
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, Message
from outrider.bench.prompts import read_prompts
from outrider.cluster.worker_client import Deadlines
from outrider.config import EngineConfig
from outrider.kernels.cpu import CpuKernels
from outrider.results import SpeculationStats
from outrider.startup.model_setup import ModelSetup
from outrider.startup.wiring import coordinate
from outrider.wire.worker_pb2 import ProposeRequest
from outrider.workers.assembly import build_worker
from outrider.workers.draft import DraftWorker
from outrider.workers.runtime.resources import usable_cores
from outrider.workers.runtime.service import WorkerServer
from outrider.workers.sequences import CachedSequence

PAGES = 512


class Shuffling(DraftWorker):
    """Gives each position the features of a random earlier one."""

    def __init__(self, worker: DraftWorker) -> None:
        vars(self).update(vars(worker))
        self._random = random.Random(0)
        self._seen: list[torch.Tensor] = []

    def _receive_states(self, request: ProposeRequest, sequences: Sequence[CachedSequence]) -> None:
        earlier = [len(sequence.states) for sequence in sequences]
        super()._receive_states(request, sequences)
        for sequence, first in zip(sequences, earlier, strict=True):
            for index, run in enumerate(sequence.states[first:], first):
                rows = list(run.states)
                shuffled = torch.stack(self._random.choices(self._seen or rows, k=len(rows)))
                sequence.states[index] = run._replace(states=shuffled)
                self._seen += rows


async def measure(setup: ModelSetup, texts: list[str], max_tokens: int, shuffled: bool) -> list[float]:
    """The second figure is for each prompt sent again, which hits the prefix cache."""
    target, draft = (
        build_worker(setup.worker(role), CpuKernels(usable_cores()), PAGES) for role in ("target", "draft")
    )
    assert isinstance(draft, DraftWorker)
    servers = [WorkerServer(worker, access()) for worker in (target, Shuffling(draft) if shuffled else draft)]
    hosts = [Host(server.endpoint) for server in servers]
    options = RequestOptions.parse({"temperature": 0, "max_tokens": max_tokens, "speculation": {"draft_len": 3}})
    async with coordinate(setup, {"target": hosts[:1], "draft": hosts[1:]}, Deadlines()) as engine:
        chats = [Chat(messages=[Message(role="user", content=text)]) for text in texts]
        stats = [[(await engine.complete(chat, options)).speculation for _ in range(2 - shuffled)] for chat in chats]
    for server in servers:
        server.stop()
    totals = [SpeculationStats.total(run) for run in zip(*stats, strict=True)]
    return [mean_accepted_length(total.accepted, total.rounds) for total in totals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("head")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--quantization", default="none")
    args = parser.parse_args()

    setup = ModelSetup.open(EngineConfig(model=args.model, draft=args.head, quantization=args.quantization))
    texts = [prompt.text for prompt in read_prompts(args.prompts)[: args.limit]]
    served, cached = asyncio.run(measure(setup, texts, args.max_tokens, shuffled=False))
    [shuffled] = asyncio.run(measure(setup, texts, args.max_tokens, shuffled=True))
    print(f"served {served:.2f}, after a prefix-cache hit {cached:.2f}, with shuffled features {shuffled:.2f}")


if __name__ == "__main__":
    main()
