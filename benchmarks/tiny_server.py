"""`outrider serve` in a process of its own, and a model so small that its passes hide nothing."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class RunningServer(NamedTuple):
    url: str
    grpc_address: str
    process: psutil.Process  # runs the front ends and the coordinator


@contextlib.contextmanager
def tiny_model(context: int) -> Iterator[str]:
    """Yields the folder of a model with random weights and a real tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        tokenizer.save_pretrained(folder)
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = LlamaConfig.from_dict(shape | {"vocab_size": len(tokenizer), "max_position_embeddings": context})
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
        yield folder


@contextlib.contextmanager
def running_server(model: str, flags: Sequence[str], checkout: Path | None = None) -> Iterator[RunningServer]:
    """Serves on free loopback ports. `checkout` is a built copy of the repository to run instead of this one."""
    command = [sys.executable, "-m", "outrider", "serve", model, "--port", "0", "--grpc-port", "0", *flags]
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, cwd=checkout, env=environment) as process,
    ):
        try:
            while not (ready := re.search(r"Serving \S+ at (\S+) and gRPC (\S+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.2)
            yield RunningServer(ready[1], ready[2], psutil.Process(process.pid))
        finally:
            process.send_signal(signal.SIGINT)


def cpu_seconds(process: psutil.Process) -> float:
    """Counts all the threads of the process, and none of its children."""
    return sum(process.cpu_times()[:2])
