"""What a target keeps for a head in another process."""

from outrider.wire.worker_pb2 import TakeStatesRequest
from outrider.workers.hidden_states import KeptStates, PackedRun, taken_runs


def taken(kept, end):
    runs = taken_runs(kept.take(TakeStatesRequest(ids=[7], ends=[end])))
    return [(run.first_position, run.end) for _, run in runs]


def keeping(*spans, most_positions=99):
    kept = KeptStates()
    for first, end in spans:
        kept.keep(7, PackedRun(first, end - first, bytes(4 * (end - first)), "float32"), most_positions)
    return kept


def test_a_prompts_last_chunk_is_kept_until_the_head_knows_the_token_that_follows():
    kept = keeping((0, 7), (7, 14), (14, 18))
    assert taken(kept, end=17) == [(0, 7), (7, 14)]
    assert taken(kept, end=18) == [(14, 18)]
    assert taken(kept, end=18) == []


def test_the_oldest_runs_are_dropped_beyond_the_limit_but_never_the_newest():
    assert taken(keeping((0, 7), (7, 14), (14, 18), most_positions=11), end=18) == [(7, 14), (14, 18)]
    assert taken(keeping((0, 7), (7, 14), most_positions=1), end=14) == [(7, 14)]
