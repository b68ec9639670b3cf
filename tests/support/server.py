"""`outrider serve` as a user runs it: its own process, with real Ray actors."""

import contextlib
import ipaddress
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

from outrider.cluster.placement.janitor import MARKER

OUTRIDER = [sys.executable, "-m", "outrider"]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


class Server:
    def __init__(self, *arguments, env=None, cwd=None):
        self._log = Path(tempfile.mkstemp()[1])
        with self._log.open("w") as log:
            command = [*OUTRIDER, "serve", "--port", "0", "--grpc-port", "0", *map(str, arguments)]
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (env or {}), cwd=cwd, start_new_session=True
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_ready(self, api_key="unused", verify=True):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving (\S+) at (\S+) and gRPC (\S+)\n", self.log)

        self.model, self.url, self.grpc = wait_until(announced, 280).groups()
        self.http = httpx.Client(base_url=self.url, timeout=240, trust_env=False, verify=verify)
        self.http.headers["Authorization"] = f"Bearer {api_key}"
        transport = openai.DefaultHttpxClient(verify=verify)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=transport)
        return self

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def status(self):
        return self.http.get("/status").json()

    def worker(self, role):
        return next(worker for worker in self.status()["workers"] if worker["role"] == role)

    def wait_idle(self):
        def idle():
            status = self.status()
            return not any([status["running"], status["waiting"], *(w["kv_tokens_in_use"] for w in status["workers"])])

        wait_until(idle, 30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            self._log.unlink()


def is_loopback(text):
    return ipaddress.ip_address(text.removeprefix("::ffff:")).is_loopback


def ray_folder(family):
    for process in family[1:]:
        with contextlib.suppress(psutil.Error, KeyError):
            return Path(process.environ()[MARKER])
    return None
