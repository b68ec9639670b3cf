"""When the streams learn of a round's output."""

import asyncio
from collections.abc import Iterable

from outrider.cluster.requests.sequence_group import SequenceGroup

_MOST_UPDATES_PER_SECOND = 2500  # of all streams together; sending so many takes about an eighth of a core
_LONGEST_PAUSE = 0.05  # seconds, so that text flows smoothly however many streams there are


class Publisher:
    """Sending an update costs the event loop more than committing its tokens does. With hundreds of streams on a GPU,
    one for every round would set the pace. So beyond a rate, an update carries the tokens of several rounds.
    """

    def __init__(self) -> None:
        self._pending: dict[SequenceGroup, None] = {}  # an ordered set
        self._not_before = 0.0  # on the loop's clock

    def add(self, groups: Iterable[SequenceGroup]) -> None:
        """They are woken later, when the round's next call is on its way, so that encoding does not hold that up."""
        was_empty = not self._pending
        self._pending.update(dict.fromkeys(groups))
        if was_empty and self._pending:
            asyncio.get_running_loop().call_at(self._not_before, self._publish)

    def _publish(self) -> None:
        groups, self._pending = self._pending, {}
        woken = sum([group.publish() for group in groups])
        self._not_before = asyncio.get_running_loop().time() + min(woken / _MOST_UPDATES_PER_SECOND, _LONGEST_PAUSE)
