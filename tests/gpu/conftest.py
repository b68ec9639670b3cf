import numpy as np
import pytest


@pytest.fixture
def ordered_products(monkeypatch):
    """The interpreter multiplies with BLAS, which sums a row differently by its place in a tile."""
    monkeypatch.setattr(
        np, "matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b.astype(dtype)).cumsum(1)[:, -1]
    )
