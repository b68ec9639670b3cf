import subprocess
from pathlib import Path

import pytest

from tests.support.server import Server
from tests.support.tiny import save_model


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """Its context is long enough for a request to be still running when a test acts on it."""
    return save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sandbox")
    source = Path(__file__).parents[1] / "support" / "loopback_only.c"
    define = f'-DLOG_PATH="{folder}/network.log"'
    subprocess.run(["cc", "-shared", "-fPIC", define, source, "-o", folder / "guard.so", "-ldl"], check=True)
    (folder / "home").mkdir()
    return folder


@pytest.fixture(scope="session")
def _session_server(long_model, sandbox):
    """Drafts with the target itself, so that any draft that is refused is a bug."""
    flags = ["--served-model-name", "tiny", "--kv-cache-tokens", 65536, "--max-num-seqs", 4, "--max-waiting", 2]
    env = {"LD_PRELOAD": str(sandbox / "guard.so"), "HOME": str(sandbox / "home"), "http_proxy": "http://127.0.0.1:1"}
    with Server(long_model, "--draft", long_model, *flags, env=env) as server:
        yield server.wait_ready()


@pytest.fixture
def server(_session_server):
    """Requests that an earlier test cancelled have left it."""
    _session_server.wait_idle()
    return _session_server
