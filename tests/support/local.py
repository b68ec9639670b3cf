"""Workers in this process, behind real gRPC but without Ray."""

import asyncio
import contextlib
import functools
import random

import torch

from outrider.api.schema import Options, Text
from outrider.cluster.link import Deadlines
from outrider.config import EngineConfig
from outrider.kernels.cpu import CpuKernels
from outrider.kernels.layout import Span
from outrider.launch import coordinate
from outrider.models.checkpoint import Checkpoint
from outrider.models.transformer import Transformer
from outrider.models.weights import Weights
from outrider.pages import pages_for
from outrider.results import Completion
from outrider.wire.worker_pb2 import Proposal, Tree
from outrider.workers.draft import DraftWorker
from outrider.workers.drafters.model import ModelDrafter
from outrider.workers.service import WorkerServer
from outrider.workers.target import TargetWorker
from tests.support.tiny import VOCAB

open_checkpoint = functools.cache(Checkpoint.open)


def load(name, kernels=None, pages=64, int8=False):
    checkpoint = open_checkpoint(name)
    checkpoint.download_weights()
    config = checkpoint.config
    return Transformer(
        config,
        Weights(checkpoint.folder),
        kernels or CpuKernels(2),
        pages=pages,
        max_len=config.max_positions,
        int8=int8,
    )


def logits_of(model, tokens):
    pages = range(pages_for(len(tokens)))
    return model.forward(tokens, [Span(pages, 0, len(tokens))], range(len(tokens))).logits


def random_tokens(count, seed=0, vocab=VOCAB):
    return torch.randint(2, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


class Branching(ModelDrafter):
    """Hides a random part of the model's chain among decoys, so that accepted paths leave the first branch."""

    def __init__(self, model, vocab_size):
        super().__init__(model, vocab_size)
        self.random = random.Random(0)
        self.vocab_size = vocab_size

    def propose(self, jobs, hit_rates):
        return [self.disguise(proposal.tree.tokens) for proposal in super().propose(jobs, hit_rates)]

    def disguise(self, chain):
        tokens, parents, parent = [], [], 0
        for token in chain[: self.random.choice([len(chain), self.random.randint(0, len(chain))])]:
            decoys = self.random.sample(range(self.vocab_size), self.random.randint(0, 3))
            siblings = list({token, *decoys})
            self.random.shuffle(siblings)
            parents += [parent] * len(siblings)
            parent = len(tokens) + 1 + siblings.index(token)
            tokens += siblings
        return Proposal(tree=Tree(tokens=tokens, parents=parents), bands=[9] * len(tokens))


class LocalHost:
    def __init__(self, make_worker):
        self.make_worker = make_worker
        self.replacements = 0
        self.start()

    def start(self):
        self.worker = self.make_worker()
        self.server = WorkerServer(self.worker)
        self.address = self.server.address

    async def replace(self):
        self.server._server.stop(None)
        self.start()
        self.replacements += 1


class LocalEngine:
    def __init__(self, engine, hosts):
        self.engine, self.hosts = engine, hosts

    async def start(self, prompt, **fields):
        return await self.engine.generate(Text(prompt=prompt), Options.parse({"temperature": 0} | fields))

    async def complete(self, prompt, **fields):
        return await finish(await self.start(prompt, **fields))

    async def plain(self, prompt, **fields):
        return await self.complete(prompt, **fields | {"speculation": {"max_draft_len": 0}})

    async def assert_idle(self):
        await until(lambda: not self.engine.status().running and not self.engine.status().waiting)
        assert [worker.kv_tokens_in_use for worker in self.engine.status().workers] == [0] * len(self.hosts)


async def finish(generation):
    return Completion.of([response async for response in generation])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def local_engine(target, draft=None, *, drafter=ModelDrafter, pages=256, deadlines=None, **flags):
    config = EngineConfig(model=target, draft=draft, **flags)
    checkpoint = open_checkpoint(target)
    model = functools.partial(load, pages=pages, int8=config.quantization == "int8")
    hosts = {"target": LocalHost(lambda: TargetWorker(model(target), checkpoint.vocab_size))}
    if draft:
        hosts["draft"] = LocalHost(lambda: DraftWorker(drafter(model(draft), checkpoint.vocab_size)))
    try:
        async with coordinate(config, checkpoint, hosts, deadlines or Deadlines(retry=0.01)) as engine:
            yield LocalEngine(engine, hosts)
    finally:
        for host in hosts.values():
            host.server.stop()
