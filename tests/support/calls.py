"""Calls and replies with every sequence in the long form, which is the easier one to make assertions about."""

import itertools

from outrider.wire.trees import FlatTree, Trees
from outrider.wire.worker_pb2 import ProposeReply, Rewind, SequenceUpdate, VerifyRequest
from outrider.workers.proposer import tasks_of


def long_request(worker, request):
    """Call it before the worker has seen the request. A target's steps that will compute nothing are left out."""
    long, steps, held = (
        type(request)(call=request.call, tasks=request.tasks),
        request.steps,
        worker.sequences._sequences,
    )
    if isinstance(request, VerifyRequest):
        for sequence in (held[each] for each in steps.ids):
            task = long.tasks.add(sequence=SequenceUpdate(id=sequence.id))
            if not sequence.has_ended:
                (keep, path), tokens = sequence.accepted(), sequence.walk.tokens
                update = SequenceUpdate(
                    rewind=Rewind(keep=keep, path=path), append=tokens, end=sequence.end + len(tokens)
                )
                task.sequence.MergeFrom(update)
        for task, tree in zip(long.tasks, Trees.read(request.trees).split(), strict=False):
            task.tree.CopyFrom(tree.message())
        for index in request.keep_states.sequences:
            long.tasks[index].features.CopyFrom(request.keep_states.features)
        return VerifyRequest(call=long.call, tasks=[task for task in long.tasks if task.sequence.end])
    paths, tokens = iter(steps.paths), iter(steps.append)
    for index, task in enumerate(tasks_of(request.budgets)):
        update = SequenceUpdate(
            id=steps.ids[index],
            rewind=Rewind(keep=steps.keep[index], path=itertools.islice(paths, steps.path_lengths[index])),
            append=itertools.islice(tokens, steps.append_lengths[index]),
            end=len(held[steps.ids[index]].history.tokens) + steps.append_lengths[index],
        )
        long.tasks.add(sequence=update).MergeFrom(task)
    return long


def long_reply(reply):
    """Of a drafter."""
    long = ProposeReply(proposals=reply.proposals, steps=reply.steps)
    for tree, stored in zip(Trees.read(reply.trees).split(), reply.stored, strict=True):
        long.proposals.add(tree=tree.message(), bands=tree.columns()[2][: tree.size - tree.scratch], stored=stored)
    return long


def short_reply(request, long):
    """A drafter's reply in the form that `request` calls for. Branches, which a step cannot have, stay as they are."""
    if not isinstance(long, ProposeReply) or any(proposal.branches for proposal in long.proposals):
        return long
    reply, steps = (
        ProposeReply(proposals=long.proposals[: len(request.tasks)], steps=long.steps),
        long.proposals[len(request.tasks) :],
    )
    Trees.join(
        [
            FlatTree(FlatTree.of(each.tree, each.bands).nodes or bytes(12 * len(each.bands)), each.tree.scratch)
            for each in steps
        ]
    ).write(reply.trees)
    reply.stored.extend(each.stored for each in steps)
    return reply
