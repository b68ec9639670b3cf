"""The draft methods, each an implementation of `workers.draft.Drafter`."""
