"""The blocks that layers are made of. Each names its tensors, and says which operations it runs on them."""
