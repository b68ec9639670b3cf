"""From logits to tokens: the logits pipeline, grammar masks and draft trees. No I/O."""
