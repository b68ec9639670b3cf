"""Running Triton kernels on a CPU, in Triton's interpreter."""

import os
import runpy
import sys
from typing import Any


def use_interpreter() -> None:
    """Call this before anything imports Triton, which reads the variable once.

    The interpreter holds a scalar as an array of one element. Triton 3.6 passes that to `int` when it is a loop's
    bound, which NumPy refuses from 2.4 on. Triton 3.7 unwraps it first, and this makes 3.6 do so too.
    """
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        import triton
        from triton.runtime import interpreter
    except ImportError:  # it exists only for Linux, and most tests do without
        return
    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor  # called for each launch

    def patch_with_scalar_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_scalar_index


if __name__ == "__main__":  # python -m tests.support.interpreter MODULE [ARGUMENT ...]
    use_interpreter()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
