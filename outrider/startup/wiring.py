"""Building the coordinator, once the workers are serving."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence

import grpc

from outrider.api.engine import Engine
from outrider.cluster.coordinator import Coordinator
from outrider.cluster.metrics import Metrics
from outrider.cluster.replica import Replica
from outrider.cluster.scheduling.scheduler import Limits
from outrider.cluster.speculation.draft_pool import DraftPool
from outrider.cluster.speculation.draft_settings import HIDDEN_STATE_BYTES, DraftSettings
from outrider.cluster.speculation.drafting import Drafting
from outrider.cluster.speculation.proposal_checks import largest_reply
from outrider.cluster.speculation.remote_drafting import RemoteDrafting
from outrider.cluster.speculation.resident_drafting import ResidentDrafting
from outrider.cluster.worker_client import Deadlines, WorkerClient, WorkerHost
from outrider.config import EngineConfig, Role
from outrider.errors import StartupError
from outrider.grammars.compiler import GrammarCompiler
from outrider.models.heads import Head
from outrider.startup.cache_sizes import largest_batch, longest_context, prefill_chunk
from outrider.startup.model_setup import ModelSetup
from outrider.wire.cache_groups import read_groups
from outrider.wire.worker_pb2 import CACHE_KIND_CHECKPOINTED, CACHE_KIND_PRIVATE, Features, ResetReply

log = logging.getLogger(__name__)

Hosts = Mapping[Role, Sequence[WorkerHost]]


@contextlib.asynccontextmanager
async def coordinate(setup: ModelSetup, hosts: Hosts, deadlines: Deadlines) -> AsyncIterator[Engine]:
    sequences = setup.config.max_num_seqs * len(hosts["target"])
    reply_bytes = {"target": -1, "draft": largest_reply(sequences, setup.config.most_tree_rows)}
    clients = {
        role: [WorkerClient(role, index, host, deadlines, reply_bytes[role]) for index, host in enumerate(pool)]
        for role, pool in hosts.items()
    }
    for client in (*clients["target"], *clients["draft"]):
        try:
            await client.connect()
        except grpc.aio.AioRpcError as error:
            address = hosts[client.role][client.index].endpoint.address
            raise StartupError(f"cannot reach {client.name} at {address}: {error.details()}") from None
    engine = _assemble(setup, clients["target"], clients["draft"])

    owner = asyncio.current_task()
    assert owner
    rounds = asyncio.create_task(engine.coordinator.run())
    rounds.add_done_callback(lambda _: rounds.cancelled() or owner.cancel())  # if the rounds crash, the server stops
    await asyncio.sleep(0)  # a task that is cancelled before it starts would not close the clients
    try:
        yield engine
    finally:
        rounds.cancel()
        await engine.grammars.close()
        with contextlib.suppress(asyncio.CancelledError):
            await rounds


def _assemble(setup: ModelSetup, targets: Sequence[WorkerClient], drafters: Sequence[WorkerClient]) -> Engine:
    """There are no `drafters` if each target has a resident head."""
    config, info, workers = setup.config, targets[0].info, [client.info for client in (*targets, *drafters)]
    drafter = drafters[0].info if drafters else info.resident_head
    kernels = sorted({f"{client.info.kernels} {client.info.device}" for client in targets})
    _warn(config, workers, kernels)
    chunk = prefill_chunk(config, on_gpu=info.device != "cpu")
    positions = max(2, HIDDEN_STATE_BYTES // (_position_bytes(setup, drafter.features, info.device) or 1))
    if drafters and drafter.features.layers and not drafter.features.newest_only:
        chunk = min(chunk, positions // 2)  # the head catches up on two chunks at a time
        if chunk < (config.prefill_chunk or 0):
            log.warning("--prefill-chunk is lowered to %d, to limit the hidden states that go to the head", chunk)
    width, max_nodes = config.tree_shape
    settings = DraftSettings(
        max_draft_len=config.longest_draft,
        schedule=config.schedule,
        catch_up_chunk=2 * chunk,
        width=width,
        max_nodes=max_nodes,
        chains_only=any(worker.cache in (CACHE_KIND_PRIVATE, CACHE_KIND_CHECKPOINTED) for worker in workers),
        ahead=config.draft_ahead if config.has_room_ahead else False,
        scratch_nodes=config.lanes.scratch_rows if config.lanes else 0,
        hidden_state_positions=positions,
    )

    groups = read_groups(info)
    limits = Limits(largest_batch(config, groups), chunk, config.most_tree_rows)
    draft_reach = max(settings.catch_up_chunk, settings.max_inline_lag) + max(
        config.most_tree_rows, drafter.draft_entries
    )
    # A draft model's pool is as large as the target's, and with the same window it has to hold longer calls.
    shares_window = config.window and any(group.window for group in read_groups(drafter))
    max_len = longest_context(config, groups, info.max_len, draft_reach if shares_window else limits.reach)

    model, vocabulary = setup.served(max_len, ", ".join(kernels)), setup.vocabulary
    metrics = Metrics(model.name)
    pool = DraftPool(drafters, targets, settings, len(vocabulary), draft_reach)

    def drafting(target: WorkerClient) -> Drafting:
        return RemoteDrafting(pool, metrics, target) if drafters else ResidentDrafting(pool, info.experts)

    replicas = [Replica(client, drafting(client), limits, metrics, config.overlap) for client in targets]
    return Engine(
        model, Coordinator(replicas, pool, config.max_waiting, vocabulary, metrics), GrammarCompiler(vocabulary)
    )


def _position_bytes(setup: ModelSetup, features: Features, device: str) -> int:
    """The size of the hidden states that a head reads for one token: float32 from a CPU, and 16 bits from a GPU."""
    if not isinstance(setup.draft, Head):
        return 0
    return len(features.layers) * setup.target.config.hidden_size * (4 if device == "cpu" else 2)


def _warn(config: EngineConfig, workers: Sequence[ResetReply], target_kernels: Sequence[str]) -> None:
    # A drafter with no pages and no features computes nothing, so its kernels are of no concern.
    computing = [worker for worker in workers if worker.pages or worker.features.layers]
    for warning in dict.fromkeys(warning for worker in computing for warning in worker.warnings):
        log.warning("%s", warning)
    named = " and ".join(target_kernels)
    if config.deterministic and "reference" in named:
        log.warning("--deterministic does not hold, because the target runs on %s", named)
    if len(target_kernels) > 1:
        log.warning("the targets run on %s, so a near-tie can go another way on each", named)
