"""The coordinator, which owns every request and computes on no tensors, and the placement of workers on Ray."""
