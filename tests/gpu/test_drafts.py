"""Drafts that are grown on the device, on the Triton back end: by a resident head, and by a draft model's worker."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

try:
    from outrider.wire import worker_pb2 as wire
except Exception as error:  # as on a GPU host whose protobuf is older than the generated code
    pytest.skip(f"cannot import the wire messages: {error}", allow_module_level=True)

from triton.runtime.interpreter import GridExecutor

from outrider.decoding.pipeline import LogitsPipeline
from outrider.kernels import graphs
from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import WeightFormat
from outrider.models.architectures import native_config
from outrider.models.heads.builder import HeadBuilder
from outrider.models.heads.eagle import EagleConfig
from outrider.models.heads.eagle_head import EagleHead
from outrider.models.heads.files import HeadTensors, Target
from outrider.text.vocabulary import Vocabulary
from outrider.wire.trees import Trees
from outrider.workers.draft import DraftWorker
from outrider.workers.drafters.device_growth import DraftSize
from outrider.workers.drafters.device_search import DeviceSearch, SearchLimits
from outrider.workers.drafters.eagle import EagleDrafter
from outrider.workers.drafters.model import ModelDrafter
from outrider.workers.proposer import Proposer
from outrider.workers.resident import ResidentHead
from outrider.workers.target import TargetWorker
from tests.support import heads
from tests.support.gpu import DEVICE, HAS_GPU, needs_gpu, slow_without_gpu
from tests.support.gpu_model import LIMITS, TOKENS, load
from tests.support.reads import watching_reads
from tests.support.tiny import EOS, VOCAB, save_model, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SEARCH = SearchLimits(sequences=4, longest_draft=3, max_nodes=6, width=2)
LAYERS, PROMPT = [0, 1, 1], 3
CHAIN, TREE = wire.ProposeTask(max_len=2, width=1, max_nodes=2), wire.ProposeTask(max_len=3, width=2, max_nodes=6)
BATCHES = [
    pytest.param([CHAIN], 2, id="a chain"),
    pytest.param([TREE, CHAIN, TREE], 5, id="trees and a padding sequence", marks=slow_without_gpu),
]
METHODS = ["head", "model"]
aten = torch.ops.aten
# Torch's tags miss these. The first makes a tensor from the host's values, and the others stand for tagged operations.
NEED_THE_HOST = {
    aten.lift_fresh.default,
    aten.is_nonzero.default,
    aten.where.default,
    aten.repeat_interleave.self_Tensor,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Path(save_model(tmp_path_factory.mktemp("target"), num_key_value_heads=1))
    config, tensors = heads.eagle()
    heads.save_head(folder / "head", config | {"eagle_aux_hidden_state_layer_ids": LAYERS}, tensors)
    return folder


@pytest.fixture
def triton(monkeypatch):
    if not HAS_GPU:  # the interpreter takes longer over the checks at start than over these tests
        check = CheckedKernels._try

        def only_graphs(kernels, kernel, key, trial):
            return check(kernels, kernel, key, trial) if kernel == "graphs" else kernels._for(kernel)

        monkeypatch.setattr(CheckedKernels, "_try", only_graphs)
    return CheckedKernels(TritonKernels(DEVICE), VOCAB, LIMITS)


def reference():
    kernels = ReferenceKernels(torch.device("cpu"))
    kernels.queues_work = True  # or else the host would grow the drafts, and choose other nodes for a tree
    return kernels


def proposer(drafter, pipeline, resident):
    return Proposer([drafter], pipeline, 128, DeviceSearch.create(drafter, pipeline, SEARCH, resident))


def target_with_head(folder, kernels):
    worker = TargetWorker(load(folder, kernels, taps=LAYERS), Vocabulary.of(tokenizer(), VOCAB, [EOS]))
    tensors = HeadTensors(folder / "head/model.safetensors", EagleConfig.rename)
    target = Target(folder, native_config(AutoConfig.from_pretrained(folder)))
    config = EagleConfig.read(json.loads((folder / "head/config.json").read_text()), tensors, target)
    head = EagleHead(config, tensors, target, HeadBuilder(tensors, kernels, WeightFormat.DENSE), 16, 128)
    worker.head = ResidentHead(proposer(EagleDrafter(head, worker.pipeline), worker.pipeline, resident=True))
    worker.reset(1)
    return worker


def draft_worker(folder, kernels):
    pipeline = LogitsPipeline(kernels, Vocabulary.of(tokenizer(), VOCAB, [EOS]))
    worker = DraftWorker(proposer(ModelDrafter(load(folder, kernels), pipeline), pipeline, resident=False))
    worker.reset(1)
    return worker


def search_of(method, folder, kernels):
    host = target_with_head(folder, kernels).head if method == "head" else draft_worker(folder, kernels)
    return host.proposer.search


def pages_of(index):
    return range(3 * index, 3 * index + 3)


def first_update(index):
    """The noise mostly decides among a few favoured tokens, so that even a random head is often right."""
    favoured = heads.eagle()[1]["t2d"].nonzero()[5:9, 0].tolist()
    sampling = wire.Sampling(temperature=4, top_p=0.95, seed=index, logit_bias=dict.fromkeys(favoured, 60))
    sampling.frequency_penalty = 1
    settings = wire.SequenceSettings(prompt_len=PROMPT, sampling=sampling)
    prompt = TOKENS[index:][:PROMPT]
    return wire.SequenceUpdate(id=index, settings=settings, append=prompt, pages=pages_of(index), end=PROMPT)


def verify_request(serial, tasks):
    """The first call has the prompts, and the others only name their sequences."""
    indices = range(len(tasks))
    request = wire.VerifyRequest(
        call=wire.Call(epoch=1, serial=serial),
        keep_states=wire.KeepStates(sequences=indices, features=wire.Features(layers=LAYERS)),
        drafts=wire.ResidentDrafts(budgets=wire.Budgets(kinds=tasks, kind_of=indices)),
    )
    if serial == 1:
        request.tasks.extend(wire.VerifyTask(sequence=first_update(index)) for index in indices)
        request.drafts.pages.extend(n for index in indices for page in pages_of(index) for n in (index, page))
    else:
        request.steps.ids.extend(indices)
    return request


def propose_request(serial, tasks):
    """Each later call commits two tokens to every sequence."""
    request, count = wire.ProposeRequest(call=wire.Call(epoch=1, serial=serial)), len(tasks)
    if serial == 1:
        for index, task in enumerate(tasks):
            request.tasks.add(sequence=first_update(index)).MergeFrom(task)
        return request
    keep, new = [PROMPT + 2 * (serial - 2)] * count, TOKENS[serial:][: 2 * count]
    steps = wire.Steps(ids=range(count), keep=keep, path_lengths=[0] * count, append_lengths=[2] * count, append=new)
    request.MergeFrom(wire.ProposeRequest(steps=steps, budgets=wire.Budgets(kinds=tasks, kind_of=range(count))))
    return request


def nodes_of(trees):
    """A GPU's rounding can move a guess to the next band, so there only the tokens and parents are compared."""
    return [tree.columns()[: 2 if HAS_GPU else 3] for tree in Trees.read(trees).split()]


def with_one_wait(call, request):
    with watching_reads() as spy:
        reply = call(request)
    assert (spy.waits, spy.reads.keys()) == (1, {1})
    return reply


@pytest.mark.parametrize(("tasks", "rounds"), BATCHES)
def test_a_round_with_a_resident_head_waits_once_and_gives_the_references_trees(folder, triton, tasks, rounds):
    theirs, ours, lengths = target_with_head(folder, reference()), target_with_head(folder, triton), []
    for serial in range(1, rounds + 1):
        request = verify_request(serial, tasks)
        expected, actual = theirs.verify(request), with_one_wait(ours.verify, request)
        assert (actual.verdicts, actual.steps) == (expected.verdicts, expected.steps)
        assert nodes_of(actual.drafts.trees) == nodes_of(expected.drafts.trees)
        lengths += actual.steps.lengths
    queued = [[each.queued_draft for each in worker.sequences._sequences.values()] for worker in (ours, theirs)]
    assert [tree.columns()[:2] for tree in queued[0]] == [tree.columns()[:2] for tree in queued[1]]
    assert [tree.size for tree in queued[0]] == [task.max_nodes for task in tasks]
    assert max(lengths) > 1  # so the last drafts began by reading an accepted path
    assert triton.warnings == []


@pytest.mark.parametrize(("tasks", "rounds"), BATCHES)
def test_a_draft_models_call_waits_once_and_gives_the_references_trees(folder, triton, tasks, rounds):
    theirs, ours = draft_worker(folder, reference()), draft_worker(folder, triton)
    for serial in range(1, rounds + 1):
        request = propose_request(serial, tasks)
        expected, actual = theirs.propose(request), with_one_wait(ours.propose, request)
        assert [each.tree for each in actual.proposals] == [each.tree for each in expected.proposals]
        assert nodes_of(actual.trees) == nodes_of(expected.trees)
    assert actual.trees.sizes == [task.max_nodes for task in tasks]
    assert triton.warnings == []


class Operations(TorchDispatchMode):
    """Lists torch's operations with their results' shapes, and apart from those, all that a graph cannot hold."""

    def __init__(self):
        super().__init__()
        self.listed, self.not_capturable = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, tags = operation.overloadpacket.__name__, set(operation.tags)
        if name in ("index", "index_put", "index_put_"):  # which need the host only for a mask
            needs_host = any(each is not None and each.dtype == torch.bool for each in arguments[1])
        else:
            needs_host = tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            needs_host = needs_host or operation in NEED_THE_HOST
        if needs_host:
            self.not_capturable.append(name)
        result = operation(*arguments, **keywords or {})
        self.listed.append((name, getattr(result, "shape", None)))
        return result


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[x > 0],
        lambda x: x.repeat_interleave(x),
        lambda x: x + torch.tensor([1, 2]),
        lambda x: torch.where(x > 0),
        lambda x: x[: x[0]],
        lambda x: bool(x.any()),
    ],
)
@torch.inference_mode()
def test_what_a_graph_cannot_hold_is_noticed(operation):
    values = torch.ones(2, dtype=torch.int64)
    with Operations() as operations:
        operation(values)
    assert operations.not_capturable


@pytest.mark.parametrize("size", [DraftSize(1, 1, 1), DraftSize(2, 3, 1), DraftSize(4, 3, 2)], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_a_draft_does_nothing_that_a_graph_cannot_hold(folder, triton, method, size, monkeypatch):
    """The interpreter itself reads tensors, so here it skips each launch, whose outputs stay zero."""
    search, runs = search_of(method, folder, triton), []
    monkeypatch.setattr(GridExecutor, "__call__", lambda *arguments, **options: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    for seed in range(2):
        search._fill_sample(size, seed)
        with watching_reads() as spy, Operations() as operations:
            search._buckets[size].growth.compute()
        assert (operations.not_capturable, spy.waits, spy.reads) == ([], 0, {})
        runs.append(operations.listed)
    assert runs[0] == runs[1]
    assert "sort" in dict(runs[0])


@pytest.mark.parametrize("bakes_in", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_the_check_of_a_drafts_graph_notices_one_that_ignores_its_inputs(folder, triton, method, bakes_in, monkeypatch):
    """With a stand-in for the capture, so that the check itself runs anywhere."""

    def capture(compute, context):
        result = compute().clone()
        return (lambda: result) if bakes_in else (lambda: compute())

    search, size = search_of(method, folder, reference()), DraftSize(2, 2, 2)
    compute = search._buckets[size].growth.compute
    monkeypatch.setattr(graphs, "_capture", capture)
    run = triton._capture_draft(compute, lambda seed: search._fill_sample(size, seed), None)
    assert (run is compute, triton.name) == ((True, "triton") if bakes_in else (False, "triton+graphs"))
    assert ["a replayed draft differs" in warning for warning in triton.warnings] == ([True] if bakes_in else [])


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_every_size_of_draft_is_captured_and_replays_without_a_wait(folder, triton, method):
    """The graphs share their memory, so each must still be right after the others have been captured."""
    search = search_of(method, folder, triton)
    assert (triton.name, triton.warnings) == ("triton+graphs", [])
    for size, (growth, replay) in search._buckets.items():
        assert replay != growth.compute
        search._fill_sample(size, 2)
        with watching_reads():
            replayed = replay().clone()
        assert torch.equal(replayed[0], growth.compute()[0])


@needs_gpu
@pytest.mark.parametrize(("method", "graph_count"), [("head", 2), ("model", 1)])
def test_a_steady_call_replays_its_graphs_on_another_thread(folder, triton, method, graph_count, monkeypatch):
    """A stream's calls run on a thread that has not used CUDA before."""
    if method == "head":
        call, request = target_with_head(folder, triton).verify, verify_request
    else:
        call, request = draft_worker(folder, triton).propose, propose_request
    call(request(1, [TREE, CHAIN, TREE]))
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph) or replay(graph))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(with_one_wait, call, request(2, [TREE, CHAIN, TREE])).result()
    assert len(replayed) == graph_count
