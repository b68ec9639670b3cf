"""`--lora`: a PEFT adapter, merged into each of a checkpoint's tensors as that is read.

The model layer knows nothing of it. It is given `MergedWeights` in place of `Weights`.
"""
