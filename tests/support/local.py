"""Workers in this process, behind real gRPC but without Ray."""

import asyncio
import contextlib
import functools
import random
from dataclasses import replace

import torch

from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, RawPrompt
from outrider.cluster.worker_client import Deadlines
from outrider.config import EngineConfig
from outrider.grammars.build import GrammarBuilder
from outrider.grammars.source import GrammarSource
from outrider.kernels.cpu import CpuKernels
from outrider.kernels.layout import RowLayout, Span
from outrider.models.loading.checkpoint import Checkpoint
from outrider.models.loading.weights import Weights
from outrider.models.transformer import Transformer
from outrider.pages import pages_for
from outrider.results import Completion
from outrider.startup.model_setup import ModelSetup
from outrider.startup.wiring import coordinate
from outrider.wire.transport import Access
from outrider.wire.worker_pb2 import Proposal, ProposeReply, Tree
from outrider.workers.assembly import build_worker
from outrider.workers.draft import DraftWorker
from outrider.workers.runtime.service import WorkerServer
from tests.support.calls import long_reply, long_request, short_reply
from tests.support.tiny import EOS, VOCAB, cache_groups, weight_format

open_checkpoint = functools.cache(Checkpoint.open)


def load(name, kernels=None, pages=64, int8=False):
    checkpoint = open_checkpoint(name)
    checkpoint.source.fetch_weights()
    config = checkpoint.config
    return Transformer(
        config,
        Weights(checkpoint.folder),
        kernels or CpuKernels(2),
        groups=cache_groups(config, pages),
        max_len=config.max_positions,
        format=weight_format(int8),
    )


def logits_of(model, tokens):
    pages = range(pages_for(len(tokens)))
    return model.forward(tokens, [Span(pages, 0, len(tokens))], range(len(tokens))).logits


def random_tokens(count, seed=0, vocab=VOCAB):
    return torch.randint(2, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@functools.cache
def vocabulary_of(name):
    return ModelSetup.open(EngineConfig(model=name)).vocabulary


class Branching(DraftWorker):
    """Hides a random part of a chain among decoys, so that accepted paths leave the first branch."""

    def __init__(self, worker, vocabulary):
        vars(self).update(vars(worker))
        self.random = random.Random(0)
        self.vocab_size = len(vocabulary)

    def propose(self, request):
        for task in (*request.tasks, *request.budgets.kinds):
            task.width, task.max_nodes = 1, min(task.max_len, task.max_nodes)
        reply = long_reply(super().propose(request))
        proposals = [self.disguise(proposal.tree.tokens) for proposal in reply.proposals]
        return short_reply(request, ProposeReply(proposals=proposals, steps=reply.steps))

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
    def __init__(self, make_worker, tls=False):
        self.make_worker, self.tls = make_worker, tls
        self.replacements = 0
        self.start()

    def start(self):
        self.worker = self.make_worker()
        self.server = WorkerServer(self.worker, Access("secret", self.tls))
        self.endpoint = self.server.endpoint

    async def replace(self):
        self.server._server.stop(None)
        self.start()
        self.replacements += 1


def outcome(completion):
    """Returns everything in a completion that speculation must not change."""
    unchanged = ("token_ids", "text", "reasoning", "logprobs", "prompt_logprobs", "finish_reason", "stop_reason")
    return [
        {name: getattr(choice, name) for name in (*unchanged, "cumulative_logprob")}
        | {"usage": replace(choice.usage, cached_tokens=0), "calls": [(c.name, c.arguments) for c in choice.tool_calls]}
        for choice in completion.choices
    ]


class LocalEngine:
    def __init__(self, engine, pools):
        self.engine, self.pools = engine, pools
        self.hosts = {role: pool[0] for role, pool in pools.items() if pool}

    async def start(self, prompt, **fields):
        """`prompt` may be a list of messages."""
        is_chat = isinstance(prompt[0], dict)
        chat = {name: fields.pop(name) for name in list(fields) if name in Chat.model_fields}
        source = Chat.parse({"messages": prompt} | chat) if is_chat else RawPrompt(prompt=prompt)
        return await self.engine.generate(source, RequestOptions.parse({"temperature": 0} | fields))

    async def complete(self, prompt, **fields):
        return await finish(await self.start(prompt, **fields))

    async def plain(self, prompt, **fields):
        return await self.complete(prompt, **fields | {"speculation": {"max_draft_len": 0}})

    async def assert_idle(self, epoch=None):
        """A worker that fails is reset and carries on, so pass `epoch` to check that none ever failed."""
        assert epoch is None or {host.worker.sequences._epoch for host in self.hosts.values()} == {epoch}
        await until(lambda: not self.engine.status().running and not self.engine.status().waiting)
        assert {worker.kv_tokens_in_use for worker in self.engine.status().workers} == {0}


async def finish(generation):
    return Completion.collect([response async for response in generation])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class InlineCompiler:
    """Runs the real builder in this process, which saves the seconds that a compiler process takes to start."""

    def __init__(self, vocabulary):
        self.builder = GrammarBuilder(vocabulary)

    async def compile(self, source, param):
        compiled = self.builder.build(GrammarSource.decode(source))
        compiled.grammar.key = source.decode()
        return compiled


def script(local, prompt_len, text):
    """Biases both models to write `text`, a list of tokens, and then end, whatever the prompt is."""
    for model in filter(None, (host.worker.model for host in local.hosts.values())):

        def forward(tokens, spans, logit_rows, *rest, model=model):
            output = Transformer.forward(model, tokens, spans, logit_rows, *rest)
            positions = RowLayout.of(spans, torch.device("cpu")).positions[logit_rows].tolist()
            logits = output.logits.clone()
            for row, position in enumerate(positions):
                index = position + 1 - prompt_len
                logits[row, text[index] if 0 <= index < len(text) else EOS] += 100
            return output._replace(logits=logits)

        model.forward = forward


def spy_on_drafter(local):
    """A list that fills with (a sequence's tokens, its task, its proposal)."""
    worker, seen = local.hosts["draft"].worker, []
    real = worker.propose

    def propose(request):
        tasks, reply = long_request(worker, request).tasks, real(request)
        for task, proposal in zip(tasks, long_reply(reply).proposals, strict=True):
            if task.max_len:
                seen.append((list(worker.sequences._sequences[task.sequence.id].history.tokens), task, proposal))
        return reply

    worker.propose = propose
    return seen


def spy_on_logits(local):
    """A list that fills with (a sequence's tokens, a node's path, the drafter's logits after it)."""
    pipeline, seen = local.hosts["draft"].worker.pipeline, []
    real = pipeline.guess

    def guess(logits, sites, count, columns):
        whole = logits if columns is None else logits[:, columns].masked_fill(columns < 0, -torch.inf)
        seen.extend((list(site.history.tokens), site.path, row.clone()) for site, row in zip(sites, whole, strict=True))
        return real(logits, sites, count, columns)

    pipeline.guess = guess
    return seen


@contextlib.asynccontextmanager
async def local_engine(target, draft=None, *, disguise=None, kernels=None, pages=256, deadlines=None, **flags):
    setup = ModelSetup.open(EngineConfig(model=target, draft=draft, **flags))

    def worker(role):
        config = setup.worker(role)
        scale = setup.config.targets_per_drafter if role == "draft" else 1
        built = build_worker(config, kernels(config) if kernels else CpuKernels(2), pages * scale)
        return disguise(built, setup.vocabulary) if disguise and role == "draft" else built

    counts = {"target": setup.config.data_parallel_size, "draft": setup.config.draft_replicas}
    if setup.has_resident_head:
        counts["draft"] = 0
    pools = {
        role: [LocalHost(functools.partial(worker, role), setup.config.worker_tls) for _ in range(count)]
        for role, count in counts.items()
    }
    try:
        async with coordinate(setup, pools, deadlines or Deadlines(retry=0.01)) as engine:
            yield LocalEngine(replace(engine, grammars=InlineCompiler(setup.vocabulary)), pools)
    finally:
        for host in (*pools["target"], *pools["draft"]):
            host.server.stop()


def intercept(host, method, before):
    """Call `before(request, count)` ahead of each call. What it returns, if anything, is the reply.

    It sees the request, and writes the reply, in the long form.
    """
    worker, real, calls = host.worker, getattr(host.worker, method), []

    def wrapper(request):
        calls.append(long_request(worker, request))
        reply = before(calls[-1], len(calls))
        return short_reply(request, reply) if reply else real(request)

    setattr(host.worker, method, wrapper)
    return calls


def crash():
    raise RuntimeError("injected")
