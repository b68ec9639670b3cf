"""The draft-length controller for a mixture of experts, in which a node costs the experts that it adds."""

import statistics

import pytest

from outrider.cluster.speculation.draft_length import DraftLengthController
from outrider.cluster.speculation.verify_cost import ExpertUse, PassShape, VerifyCost, verify_cost_for
from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import ExpertCounts, Tree
from tests.support.families import save_family
from tests.support.local import local_engine, random_tokens
from tests.support.simulation import ExpertsWorld

ROUND_TRIP = 0.0007  # to a drafter that computes next to nothing
GRANITE = ExpertCounts(total=768, per_row=192, weight_share=0.9)
THREE_GUESSES = Trees.join([FlatTree.of(Tree(tokens=[1, 2, 3], parents=[0, 0, 0]))])
# The mean experts that Granite 3.1 1B reads in a layer, by (sequences, rows), on its answers to the bench's prompts.
MEASURED = {
    (1, 2): 12.7,
    (1, 4): 17.6,
    (1, 8): 22.6,
    (2, 2): 13.5,
    (2, 6): 22.2,
    (4, 4): 19.5,
    (4, 8): 25.4,
    (8, 8): 25.9,
}


def test_the_prediction_fits_a_real_model():
    use = ExpertUse(8 / 32)
    for shape, experts in [*MEASURED.items()] * 5:
        use.observe(PassShape(*shape), experts / 32)
    assert {shape: 32 * use.share_read(PassShape(*shape)) for shape in MEASURED} == pytest.approx(MEASURED, rel=0.05)


@pytest.mark.parametrize("overlap", [0, 0.5, 0.9])
def test_it_learns_how_much_more_the_rows_of_one_sequence_overlap(monkeypatch, overlap):
    world, use = ExpertsWorld(monkeypatch, overlap=overlap), ExpertUse(8 / 32)

    def share(rows):
        return world.experts_read(rows) / (world.LAYERS * world.EXPERTS)

    for _ in range(60):
        rows = [world.random.randint(1, 5)] * world.random.randint(1, 3)
        use.observe(PassShape(len(rows), sum(rows)), share(rows))
    for rows in ([1], [4], [1, 1, 1, 1]):
        expected = statistics.mean(share(rows) for _ in range(30))
        assert use.share_read(PassShape(len(rows), sum(rows))) == pytest.approx(expected, rel=0.1)


def controller_after_plain_rounds(cost, batch):
    """It has measured only rounds without drafts, which took 15 ms for one row and 45 ms when all experts are read."""
    controller, share = DraftLengthController(cost), 1 - 0.75**batch
    for _ in range(10):
        cost.observe(PassShape(batch, batch), 0.045 * (0.1 + 0.9 * share), round(768 * share))
    controller.step_cost.observe(1, ROUND_TRIP / 10)
    return controller


@pytest.mark.parametrize(
    ("experts", "batch", "drafts"), [(GRANITE, 1, False), (GRANITE, 16, True), (ExpertCounts(), 1, True)]
)
def test_a_doubtful_draft_is_planned_in_a_large_batch_but_not_for_one_client(experts, batch, drafts):
    """The last case is the mistake of going by rows alone."""
    controller = controller_after_plain_rounds(verify_cost_for(experts), batch)
    controller.acceptance.of = lambda _: 0.35
    assert bool(controller.plan(dict.fromkeys(range(batch), 4), PassShape(batch, batch)).budgets) == drafts


def test_floors_trimming_and_probes_all_pay_for_the_experts():
    alone, found = PassShape(1, 1), []
    for cost in (VerifyCost(), verify_cost_for(GRANITE)):
        controller = controller_after_plain_rounds(cost, batch=1)
        controller.acceptance.of = lambda _: 0.8
        controller.acceptance.hit_rates[0] = 0.33
        floor = controller.plan({"a": 4}, alone).budgets["a"].floors[0]
        kept = controller.trim(THREE_GUESSES, [True], alone, speed=1.1 / cost(alone)).sizes[0]
        found.append((floor, kept, -controller.seconds_saved(alone.plus(1), nodes=1, accepted=0)))
    (dense_floor, dense_kept, dense_loss), (floor, kept, loss) = found
    assert floor > 1.4 * dense_floor
    assert (dense_kept, kept) == (3, 1)  # the one is only verified in order to measure it
    assert loss > 2 * dense_loss


async def test_clients_that_come_and_go_are_served_faster_than_by_rows_alone(monkeypatch):
    """Four clients' rows read many experts, and one client's four rows few. By rows alone, they cost the same."""
    means = {}
    for told in (True, False):
        world = ExpertsWorld(monkeypatch, batch=4, overlap=0.95, told=told)
        clients, speed_ups = world.states, []
        for batch in [2, 3, 4, 1] * 8:
            world.states = clients[:batch]
            speed_ups.append(await world.speed_up(0.5, ROUND_TRIP, rounds=25))
        means[told] = statistics.mean(speed_ups)
    assert means[True] > 1.33 > means[False]


@pytest.mark.parametrize(
    ("batch", "acceptance", "least"), [(1, 0.1, 0.95), (1, 0.4, 0.95), (8, 0.1, 0.95), (1, 0.8, 1.25), (8, 0.5, 1.15)]
)
async def test_it_gains_where_it_can_and_loses_little_elsewhere(monkeypatch, batch, acceptance, least):
    assert await ExpertsWorld(monkeypatch, batch).speed_up(acceptance, ROUND_TRIP, rounds=400) > least


@pytest.mark.parametrize(("experts_cost", "nodes"), [(0, 3), (0.045, 0)])
def test_it_tries_a_node_that_looks_too_dear_in_case_experts_cost_less(experts_cost, nodes):
    """They cost nothing on a GPU that is limited by launching its kernels."""
    controller, alone = controller_after_plain_rounds(verify_cost_for(GRANITE), batch=1), PassShape(1, 1)
    controller.acceptance.hit_rates[0] = 0.15
    plain, kept = controller.verify_cost(alone), []
    for _ in range(10):
        kept.append(controller.trim(THREE_GUESSES, [True], alone, speed=1 / plain).sizes[0])
        share = 1 - 0.75 ** (1 + kept[-1])
        controller.verify_cost.observe(alone.plus(kept[-1]), plain + experts_cost * (share - 0.25), round(768 * share))
    assert (kept[0], kept[-1]) == (1, nodes)


@pytest.mark.parametrize("per_row", [0, 768])
def test_a_model_whose_rows_choose_no_experts_or_all_is_dense(per_row):
    cost = verify_cost_for(ExpertCounts(total=768, per_row=per_row, weight_share=0.9))
    cost.observe(PassShape(1, 1), 1.0, per_row)
    assert cost(PassShape(1, 16)) == 2


async def test_the_target_tells_the_controller_its_experts(tmp_path):
    async with local_engine(save_family(tmp_path, "granitemoe"), "ngram") as local:
        [replica], seen = local.engine.coordinator.replicas, []
        cost = replica._drafting._controller.verify_cost
        observe = cost.observe
        cost.observe = lambda shape, seconds, experts: observe(shape, seconds, experts) or seen.append((shape, experts))
        await local.plain(random_tokens(40), max_tokens=3, ignore_eos=True)
    assert (replica.client.info.experts.total, replica.client.info.experts.per_row) == (12, 6)
    assert seen == [((1, 40), 12), ((1, 1), 6), ((1, 1), 6)]
    assert cost.needs_trying(PassShape(1, 2))  # which a dense model's cost never does
