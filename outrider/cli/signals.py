"""Stopping a command cleanly on SIGINT, SIGTERM or SIGHUP."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

import click

from outrider.errors import OutriderError


class GracefulStop:
    """Lets the work handle one SIGTERM itself, once it is in `wait`. Any other signal, or a second one, cancels it."""

    def __init__(self) -> None:
        self._requested: asyncio.Future[None] | None = None

    async def wait(self) -> None:
        self._requested = asyncio.get_running_loop().create_future()
        await self._requested

    def request(self) -> bool:
        """Returns False if the work is not waiting for a request to stop."""
        if not self._requested or self._requested.done():
            return False
        self._requested.set_result(None)
        return True


def run_until_signal(work: Coroutine[Any, Any, None], graceful_stop: GracefulStop | None = None) -> bool:
    """Run `work`, cancelling it on a signal to stop. Returns whether it ran to its end."""

    def stop(task: asyncio.Task[None], number: int) -> None:
        if number == signal.SIGTERM and graceful_stop and graceful_stop.request():
            return
        if not task.cancelling():
            task.cancel()

    async def supervised() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
            if not under_nohup:
                asyncio.get_running_loop().add_signal_handler(number, stop, task, number)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    try:
        return asyncio.run(supervised())
    except OutriderError as error:
        raise click.ClickException(str(error)) from error
