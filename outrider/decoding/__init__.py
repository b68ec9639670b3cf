"""Turns logits into tokens: the logits pipeline, grammar masks and draft trees. Nothing here does I/O."""
