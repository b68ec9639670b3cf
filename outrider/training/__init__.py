"""`outrider train`: fitting a draft head to a target, on the target's own answers."""
