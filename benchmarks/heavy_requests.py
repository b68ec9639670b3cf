"""What one heavy request costs the others: how long it stalls a live stream, and what refusing it takes.

The model is tiny, so that its own passes hide nothing. A stall is measured in the processor time that the server
used during it, which a busy machine does not inflate. Linux only.
"""

import argparse
import contextlib
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import grpc
import httpx
import psutil

from benchmarks.heavy_cases import CONTEXT, GRPC, MIB, Case, beyond_the_limits, within_the_limits
from benchmarks.tiny_server import cpu_seconds, running_server, tiny_model
from outrider.wire.transport import CHANNEL_OPTIONS


class Server(NamedTuple):
    http: httpx.Client
    channel: grpc.Channel
    coordinator: psutil.Process
    target: psutil.Process


@contextlib.contextmanager
def tiny_server(flags: Sequence[str]) -> Iterator[Server]:
    flags = ["--kv-cache-tokens", str(4 * CONTEXT), "--threads", "1", *flags]
    with tiny_model(CONTEXT) as model, running_server(model, flags) as server:
        http = httpx.Client(base_url=server.url, timeout=None, trust_env=False)
        target = psutil.Process(http.get("/status").json()["workers"][0]["pid"])
        yield Server(http, grpc.insecure_channel(server.grpc_address, CHANNEL_OPTIONS), server.process, target)


class LiveStream(threading.Thread):
    """Keeps the most processor time that the coordinator, and the target, used between two of its events."""

    def __init__(self, server: Server) -> None:
        super().__init__(daemon=True)
        self.stalls = [0.0, 0.0]
        self.flowing, self.enough = threading.Event(), threading.Event()
        self._server = server

    def run(self) -> None:
        server = self._server
        fields = {"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True, "temperature": 0, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=fields) as reply:
            before = None
            for _ in reply.iter_raw():
                now = [cpu_seconds(server.coordinator), cpu_seconds(server.target)]
                self.stalls = [max(s, b - a) for s, a, b in zip(self.stalls, before or now, now, strict=True)]
                before = now
                self.flowing.set()
                if self.enough.is_set():
                    return


def send(server: Server, route: str, body: bytes) -> str:
    """The reply's status. Its content is dropped as it comes."""
    if route == GRPC:
        method: grpc.UnaryStreamMultiCallable[bytes, bytes] = server.channel.unary_stream(route)
        call = method(body)
        with contextlib.suppress(grpc.RpcError):
            sum(map(len, call))
        return str(call.code().name)
    with server.http.stream("POST", route, content=body) as reply:
        sum(map(len, reply.iter_raw()))
        return str(reply.status_code)


def peak_bytes(process: psutil.Process) -> int:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) << 10


def measure(server: Server, case: Case) -> str:
    body, stream = case.body(), LiveStream(server)
    stream.start()
    stream.flowing.wait()
    Path(f"/proc/{server.coordinator.pid}/clear_refs").write_text("5")  # resets the peak
    memory, started, small = peak_bytes(server.coordinator), time.monotonic(), 0.0
    with ThreadPoolExecutor(case.copies) as pool:
        replies = [pool.submit(send, server, case.route, body) for _ in range(case.copies)]
        while case.copies > 1 and wait(replies, timeout=0.1).not_done:
            asked = time.monotonic()
            send(server, "/v1/completions", b'{"prompt": "a", "max_tokens": 1}')
            small = max(small, time.monotonic() - asked)
    seconds = time.monotonic() - started
    stream.enough.set()
    stream.join()
    cells = [
        case.name,
        replies[0].result(),
        f"{seconds:.2f}",
        f"{max(0, peak_bytes(server.coordinator) - memory) / MIB:.0f}",
    ]
    cells += [f"{stall:.2f}" for stall in stream.stalls]
    return f"| {' | '.join(cells)} |" + (f" a one-token request took up to {small:.2f} s" if small else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `outrider serve`.")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    arguments, flags = parser.parse_known_args()
    with tiny_server(flags) as server:
        print("| Request | Status | Seconds | MiB | Stall: coordinator, s | Stall: target, s |\n" + "|---" * 6 + "|")
        for case in (*beyond_the_limits(), *within_the_limits()):
            if re.search(arguments.only, case.name):
                print(measure(server, case), flush=True)


if __name__ == "__main__":
    main()
