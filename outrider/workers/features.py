"""The target's hidden states, as the bytes that the coordinator passes on to a draft head."""

import torch
from torch import Tensor

from outrider.wire.worker_pb2 import HiddenStates


def pack_states(states: Tensor, first_position: int) -> HiddenStates:
    """`states` is [positions, layers, hidden]."""
    return HiddenStates(
        first_position=first_position,
        positions=len(states),
        dtype=str(states.dtype).removeprefix("torch."),
        data=states.cpu().view(torch.uint8).numpy().tobytes(),
    )


def unpack_states(message: HiddenStates) -> Tensor:
    """[positions, layers * hidden]."""
    return torch.frombuffer(bytearray(message.data), dtype=getattr(torch, message.dtype)).view(message.positions, -1)
