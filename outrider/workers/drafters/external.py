"""Drafting from the caller's own guess at the output."""

import itertools
from collections.abc import Sequence

from outrider.decoding.history import History
from outrider.text.alignment import Alignment
from outrider.wire import bands
from outrider.wire.worker_pb2 import ResetReply
from outrider.workers.drafters.interface import Draft, Drafter


class ExternalDrafter(Drafter):
    def describe(self, reply: ResetReply) -> None:
        """Only the last drafter describes its worker, and this one is last only if there is no other."""
        reply.external_drafts_only = True

    def has_guesses(self, history: History) -> bool:
        return history.has_external_draft

    def extend(self, drafts: Sequence[Draft]) -> int:
        for draft in drafts:
            settings = draft.history.settings
            if settings.external_draft.tokens and draft.task.max_len:
                alignment = draft.sequence.private.get(Alignment, settings.external_draft.tokens)
                for token in draft.history.tokens[settings.prompt_len + len(alignment.output) :]:
                    alignment.add(token)
                alignment = alignment.after(draft.assumed_prefix)
                # A token's band goes by how many tokens of the guess will have been right just before it.
                first_run = -1 if alignment.is_lost else alignment.run
                runs = itertools.chain([first_run], itertools.count(alignment.run + 1))
                guesses = zip(alignment.following(draft.task.max_len), map(bands.EXTERNAL, runs), strict=False)
                draft.add_chain(draft.root, guesses)
        return 0
