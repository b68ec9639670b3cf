"""Which requests draft, on which drafter, and how far."""
