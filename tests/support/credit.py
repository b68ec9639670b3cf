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
    worker = local.hosts["draft"].worker if "draft" in local.hosts else local.hosts["target"].worker.head
    for drafter in worker.proposer.drafters:

        def extend(drafts, drafter=drafter, real=drafter.extend):
            running.append(type(drafter).__name__)
            try:
                return real(drafts)
            finally:
                running.pop()

        drafter.extend = extend

    if search := worker.proposer.search:
        real_merge = worker.proposer.with_other_guesses

        def merge(sequence, task, tree, hit_rates):
            for path in tree.paths()[1:]:
                guessers[(*sequence.history.tokens, *path)].add(type(search.drafter).__name__)
            return real_merge(sequence, task, tree, hit_rates)

        worker.proposer.with_other_guesses = merge

    [replica] = local.engine.coordinator.replicas
    real_commit = replica._commit_one

    def commit(work, verdict):
        for count in range(1, len(verdict.path) + 1):
            accepted.update(guessers[(*work.state.tokens, *verdict.tokens[:count])])
        return real_commit(work, verdict)

    replica._commit_one = commit
    return accepted
