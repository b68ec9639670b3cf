"""Which sequences run in a round, and which KV pages they have."""
