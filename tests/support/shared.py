"""Sharing a server that is slow to start among tests that may run in any order."""

import contextlib


class Shared:
    """Starts on first use. A test that ends the server calls `close`, and the next test then gets a new one."""

    def __init__(self, start):
        """`start` returns a context manager."""
        self._start, self._stack, self._running = start, contextlib.ExitStack(), None

    def get(self):
        if self._running is None:
            self._running = self._stack.enter_context(self._start())
        return self._running

    def close(self):
        self._running = None
        self._stack.close()
