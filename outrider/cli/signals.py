"""A clean way for a command to stop."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

import click

from outrider.errors import OutriderError


class Stopping:
    """While the work waits in `gently`, a SIGTERM is left to it. Any other signal, or a second one, cancels it."""

    def __init__(self) -> None:
        self._asked: asyncio.Future[None] | None = None

    async def gently(self) -> None:
        self._asked = asyncio.get_running_loop().create_future()
        await self._asked

    def ask(self) -> bool:
        if not self._asked or self._asked.done():
            return False
        self._asked.set_result(None)
        return True


def run_until_signal(work: Coroutine[Any, Any, None], stopping: Stopping | None = None) -> bool:
    """Run `work`, cancelling it on a signal to stop. Returns whether it ran to its end."""

    def stop(task: asyncio.Task[None], number: int) -> None:
        if not (number == signal.SIGTERM and stopping and stopping.ask()) and not task.cancelling():
            task.cancel()

    async def supervised() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, task, number)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    try:
        return asyncio.run(supervised())
    except OutriderError as error:
        raise click.ClickException(str(error)) from error
