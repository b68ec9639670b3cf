import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from click.testing import CliRunner

import outrider
from outrider.cli import main
from tests.support.chats import chat
from tests.support.server import OUTRIDER, Server, alive, is_loopback, ray_folder, wait_until


def test_the_log_names_each_phase_of_the_start(server):
    phases = ["importing the front", "importing torch", "reading", "starting Ray", "placing the workers"]
    phases += ["starting the worker processes", "measuring free memory", r"loading the weights \(0%\)", "connecting"]
    assert re.search(".*".join(f" INFO {phase}" for phase in phases) + ".*\nServing", server.log, re.DOTALL)


def test_the_server_connects_and_listens_on_loopback_only(server, sandbox):
    chat(server)
    pids, calls, addresses = zip(*map(str.split, (sandbox / "network.log").read_text().splitlines()), strict=True)
    assert {str(worker["pid"]) for worker in server.status()["workers"]} < set(pids)
    assert {"bind", "connect"} <= set(calls)
    assert [address for address in addresses if not is_loopback(address)] == []
    sockets = [connection for process in server.family() for connection in process.net_connections()]
    assert sum(connection.status == psutil.CONN_LISTEN for connection in sockets) > 4
    assert [connection for connection in sockets if not is_loopback(connection.laddr.ip)] == []
    assert list((sandbox / "home").iterdir()) == []


def test_ctrl_c_reaches_rays_processes_only_through_the_server(server):
    """It goes to the whole process group, and a server that drains still needs them."""
    for name in ("gcs_server", "raylet"):
        [process] = [process for process in server.family() if process.name() == name]
        blocked = re.search(r"SigBlk:\s(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        assert int(blocked, 16) >> signal.SIGINT - 1 & 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "sent"), [("draft", signal.SIGKILL), ("target", signal.SIGKILL), ("target", signal.SIGSTOP)]
)
def test_a_stream_outlives_a_dead_or_frozen_worker(server, role, sent):
    fields = {"max_tokens": 2000, "ignore_eos": True, "seed": 1, "speculation": {"draft_len": 2}}
    victim = psutil.Process(server.worker(role)["pid"])
    with outrider.Client(server.grpc) as client:
        expected, stream = client.generate("a", **fields), client.stream("a", **fields)
        chunks = [next(stream)]
        victim.send_signal(sent)
        if role == "target":
            wait_until(lambda: server.http.get("/health").status_code == 503)
        chunks += stream
        assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids
        wait_until(lambda: server.worker(role)["state"] == "ready" and server.worker(role)["pid"] != victim.pid)
        assert client.generate("a", **fields).speculation == expected.speculation
    wait_until(lambda: not alive([victim]))


def assert_all_gone(family, folder):
    wait_until(lambda: not alive(family), seconds=30)
    assert not folder.exists()


@pytest.mark.parametrize(
    "sent", [*(pytest.param(sent, marks=pytest.mark.slow) for sent in (signal.SIGTERM, signal.SIGINT)), signal.SIGKILL]
)
def test_no_process_port_or_file_is_left(long_model, tmp_path, sent):
    (tmp_path / "safetensors.py").write_text("raise SystemExit('the current folder is not for imports')")
    with Server(long_model, "--drain-timeout", 0.5, cwd=tmp_path, env={"PYTHONSAFEPATH": "1"}) as server:
        server.wait_ready()
        stream = server.openai.completions.create(
            model=server.model, prompt="a", max_tokens=90000, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        family = server.family()
        folder = ray_folder(family)
        assert folder.exists()
        (os.killpg if sent == signal.SIGINT else os.kill)(server.process.pid, sent)  # Ctrl-C goes to the group
        if sent != signal.SIGKILL:
            with pytest.raises(openai.APIError, match="the server is stopping"):
                list(stream)
            assert server.process.wait(30) == 0
            assert alive(family) == []
            assert "Traceback" not in server.log
        assert_all_gone(family, folder)
        for address in (server.url.removeprefix("http://"), server.grpc):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address.split(":"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raylet", "Ray's raylet was killed by signal 9"),
        pytest.param("gcs_server", "Ray's GCS was killed by signal 9", marks=pytest.mark.slow),
    ],
)
def test_a_failure_of_ray_is_named(target, name, cause):
    with Server(target, "--worker-timeout", 3) as server:
        family = server.wait_ready().family()
        folder, named = ray_folder(family), {process.name(): process for process in family}
        assert server.http.get("/health").json() == {"status": "ok"}

        named["gcs_server"].suspend()  # as when a joined cluster's head is cut off
        problems = wait_until(lambda: server.http.get("/health").json().get("problems"))
        assert problems == ["Ray's GCS, on the head node, is not answering"]
        named["gcs_server"].resume()
        wait_until(lambda: server.http.get("/health").json() == {"status": "ok"})

        named[name].kill()
        wait_until(lambda: cause in server.http.get("/health").text)
        assert server.status()["problems"][0] == cause
        assert f"degraded     {cause}" in CliRunner().invoke(main, ["status", "--address", server.grpc]).stdout
        assert cause in server.log
    assert_all_gone(family, folder)


@pytest.mark.slow
def test_health_is_503_while_loading_and_a_signal_then_is_clean(target):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server(target, "--port", port) as server:
        folder = wait_until(lambda: ray_folder(server.family()))
        assert httpx.get(f"http://127.0.0.1:{port}/health", timeout=60, trust_env=False).status_code == 503
        family = server.family()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert_all_gone(family, folder)


def refusal(*arguments):
    command = [*OUTRIDER, "serve", "--port", "0", "--grpc-port", "0", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert done.returncode == 1
    *phases, line = done.stderr.splitlines()
    assert all(" INFO " in phase for phase in phases)
    return line


@pytest.mark.parametrize("flag", ["--port", pytest.param("--grpc-port", marks=pytest.mark.slow)])
def test_a_port_in_use_stops_the_start(server, target, flag):
    port = (server.url if flag == "--port" else server.grpc).rsplit(":", 1)[1]
    assert refusal(target, flag, port) == f"Error: cannot listen on 127.0.0.1:{port} ({flag}): Address already in use"


def test_an_unknown_model_stops_the_start():
    assert "nobody/nothing is neither a folder nor a model" in refusal("nobody/nothing")


@pytest.mark.slow
def test_too_little_memory_stops_the_start(target):
    assert "not enough memory on the CPU" in refusal(target, "--kv-cache-tokens", 10**12)


def test_resources_that_never_arrive_are_named(target):
    line = refusal(target, "--placement", '{"target": {"resources": {"a100": 2}}}', "--placement-timeout", 0.5)
    assert (
        "gave up after 0.5 s (--placement-timeout): target worker 0 needs a host with a100: 2; the cluster has" in line
    )
