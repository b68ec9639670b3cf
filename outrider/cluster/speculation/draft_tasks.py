"""What a drafter is asked to do for one request. Most of a batch are asked the same, which is sent only once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from outrider.cluster.requests.request import Request
from outrider.cluster.speculation.draft_length import DraftBudget
from outrider.cluster.speculation.draft_settings import DraftSettings
from outrider.wire import worker_pb2 as wire


class DraftTask(NamedTuple):
    """The fields of the same names in the wire's `ProposeTask`."""

    max_len: int = 0
    floors: tuple[float, ...] = ()
    repeatable: bool = False
    width: int = 1
    max_nodes: int = 0
    scratch_depth: int = 0

    def message(self) -> wire.ProposeTask:
        return wire.ProposeTask(**self._asdict())


CATCH_UP = DraftTask()


def task_for(
    request: Request, budget: DraftBudget, settings: DraftSettings, scratch_depth: int = 0, is_ahead: bool = False
) -> DraftTask:
    return _task(settings, budget, request.draft_len is not None, request.draft_width, scratch_depth, is_ahead)


def write_budgets(tasks: Sequence[DraftTask], budgets: wire.Budgets) -> None:
    kinds = {id(task): task for task in tasks}  # the cache makes equal tasks the same object
    numbers = {key: number for number, key in enumerate(kinds)}
    budgets.kinds.extend([task.message() for task in kinds.values()])
    budgets.kind_of.extend([numbers[id(task)] for task in tasks])


@lru_cache(256)
def _task(
    settings: DraftSettings, budget: DraftBudget, is_fixed: bool, width: int | None, scratch_depth: int, is_ahead: bool
) -> DraftTask:
    width, max_nodes = settings.tree_shape(width, budget.max_len, may_branch=not is_fixed and not is_ahead)
    return DraftTask(budget.max_len, budget.floors, is_fixed, width, max_nodes, scratch_depth)
