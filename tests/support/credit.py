"""Attributes each accepted token to the drafter that guessed it."""

from collections import Counter, defaultdict

from outrider.wire import bands
from outrider.workers.drafters.interface import Draft


def count_accepted(local, monkeypatch):
    """Returns a Counter that fills with the number of accepted tokens that each class of drafter guessed.

    A request's own statistics cannot show this, because they include forced text and the guesses of every other
    drafter.
    """
    accepted, guessers, running = Counter(), defaultdict(set), []
    real_add = Draft.add

    def add(draft, parent, token, band):
        node = real_add(draft, parent, token, band)
        if running and band != bands.FORCED():
            guessers[(*draft.history.tokens, *draft.assumed_prefix, *node.path)].add(running[-1])
        return node

    monkeypatch.setattr(Draft, "add", add)
    for drafter in local.hosts["draft"].worker.drafters:

        def extend(drafts, drafter=drafter, real=drafter.extend):
            running.append(type(drafter).__name__)
            try:
                return real(drafts)
            finally:
                running.pop()

        drafter.extend = extend

    [replica] = local.engine.coordinator.replicas
    real_commit = replica._commit

    def commit(work, tree, verdict):
        for count in range(1, len(verdict.path) + 1):
            accepted.update(guessers[(*work.state.tokens, *verdict.tokens[:count])])
        real_commit(work, tree, verdict)

    replica._commit = commit
    return accepted
