"""The processes that hold one model between them, on `torch.distributed`."""

import os
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, distributed

_COLLECTIVE_TIMEOUT = timedelta(minutes=10)  # another rank may have to read a layer from disk first
_COMMAND_TIMEOUT = timedelta(days=3650)  # a server may be idle for any length of time


class Membership(NamedTuple):
    rank: int
    size: int
    meeting_file: str  # the ranks are on one host, so they find each other without opening a port to the network


def _lasting_path(file: str) -> str:
    """A path that still opens the file once its name is gone. NCCL's monitor polls the store for as long as it runs."""
    if not os.path.isdir("/proc/self/fd"):  # then this is not Linux, and there is no NCCL
        return file
    return f"/proc/self/fd/{os.open(file, os.O_RDWR | os.O_CREAT, 0o600)}"


class Ranks:
    """Tensors go by NCCL on GPUs and by gloo on CPUs. Commands always go by gloo, so that no GPU waits for one."""

    def __init__(self, membership: Membership, device: torch.device, ordered: bool) -> None:
        """With `ordered`, sums go in order of rank. NCCL's and gloo's order depends on the size of the batch."""
        self.rank, self.size, file = membership
        self._ordered = ordered and self.size > 2
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, f"file://{_lasting_path(file)}", rank=self.rank, world_size=self.size, timeout=_COLLECTIVE_TIMEOUT
        )
        self._control = distributed.new_group(backend="gloo", timeout=_COMMAND_TIMEOUT)
        self.pids = [int(pid) for pid in self.gather(torch.tensor([os.getpid()], device=device))]  # NCCL connects now
        self.agree(True)
        if self.rank == 0:  # every rank has the file open, so removing it now leaves nothing behind after a crash
            Path(file).unlink(missing_ok=True)

    def sum(self, x: Tensor) -> Tensor:
        if self._ordered:
            first, *rest = self.gather(x)
            return sum(rest, first)
        distributed.all_reduce(x)
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        return parts

    def agree(self, holds: bool) -> bool:
        """Whether it holds on every rank."""
        vote = torch.tensor([int(holds)])
        distributed.all_reduce(vote, distributed.ReduceOp.MIN, self._control)
        return bool(vote)

    def exchange(self, texts: list[str]) -> list[list[str]]:
        """Returns the texts of every rank."""
        gathered: list[list[str]] = [[]] * self.size
        distributed.all_gather_object(gathered, texts, self._control)
        return gathered

    def broadcast(self, message: bytes = b"") -> bytes:
        """Returns rank 0's message, which must not be empty."""
        length = torch.tensor([len(message)])
        distributed.broadcast(length, 0, self._control)
        buffer = bytearray(message or int(length))
        distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self._control)
        return bytes(buffer)
