"""The wire messages, generated from proto/ by `make protos`, and the few helpers that both ends need."""
