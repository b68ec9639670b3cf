"""The shipped on-premises file, through the real `ray up`."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.deploy.hosts import HOME, network
from tests.support.server import wait_until
from tests.support.shared import Shared
from tests.support.tiny import save_model

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
FILE = "deploy/on-premises.yaml"
ADDRESSES = {"laptop": "10.0.0.2", "head": "10.0.0.10", "big": "10.0.0.11", "small": "10.0.0.12"}
REQUEST = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "seed": 1, "speculation": {"draft_len": 3}}

# The hosts can download nothing, so their environments borrow the dependencies. Outrider itself is really installed.
PREPARE = f"""
{sys.executable} -m venv --without-pip ~/outrider/venv
echo {sysconfig.get_path("purelib")} > "$(echo ~/outrider/venv/lib/python*/site-packages)/borrowed.pth"
sed "1s|.*|#!{HOME}/outrider/venv/bin/python|" {Path(sys.executable).parent}/ray > ~/outrider/venv/bin/ray
chmod +x ~/outrider/venv/bin/ray
printf '[install]\\nno-index = true\\nno-build-isolation = false\\n' > ~/outrider/venv/pip.conf
"""  # pip reads that last setting the wrong way round

STREAM = """
import json, sys, outrider
try:
    for chunk in outrider.Client("head:50051", api_key="the-key").stream(**json.loads(sys.argv[1])):
        print(json.dumps([chunk.token_ids, chunk.speculation and chunk.speculation.acceptance_rate]), flush=True)
except outrider.RequestError as error:
    sys.exit(type(error).__name__)
"""


class Cluster:
    def __init__(self, network, checkout):
        self.network, self.hosts, self.checkout = network, network.hosts, checkout

    def on_laptop(self, script):
        return f"export PATH={Path(sys.executable).parent}:$PATH; cd {self.checkout}; {script}"

    def run(self, script, **options):
        return self.hosts["laptop"].run(self.on_laptop(script), **options)

    def workers(self, wait=0):
        done = self.run(f"outrider status --address head:50051 --api-key the-key --json --wait {wait}")
        return {worker["role"]: worker for worker in json.loads(done.stdout)["workers"]}

    def stream(self, **fields):
        script = self.on_laptop(shlex.join(["python", "-P", "-c", STREAM, json.dumps(REQUEST | fields)]))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(self.hosts["laptop"].command(script), **pipes)

    def generate(self, after_the_first_token=lambda: None, **fields):
        with self.stream(**fields) as client:
            lines = [client.stdout.readline()]
            after_the_first_token()
            lines += client.stdout
            assert client.wait() == 0, client.stderr.read()
        chunks = [*map(json.loads, lines)]
        return [token for tokens, _ in chunks for token in tokens], chunks[-1][1]


@contextlib.contextmanager
def launched(folder):
    checkout, model = folder / "checkout", save_model(folder / "model", max_position_embeddings=20_000)
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "__pycache__", "build"))
    config = checkout / "deploy" / "outrider.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"model": model, "draft": model}))
    with network(ADDRESSES, folder) as made:
        for name in ("head", "big", "small"):
            made.hosts[name].run(PREPARE)
        cluster = Cluster(made, checkout)
        cluster.run(f"cp {made.key} ~/.ssh/outrider; echo the-key > ~/.outrider-api-key")
        cluster.run(f"ray up --yes --no-config-cache {FILE}")
        made.hosts["laptop"].run("pkill ssh || true")  # the service must not hang on the launcher's connection
        assert cluster.workers(wait=400)["draft"]["restarts"] == 0
        yield cluster
        print(made.hosts["head"].run("tail -n 60 /tmp/ray/session_latest/logs/{outrider,monitor}.log", False).stdout)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Shared(lambda: launched(tmp_path_factory.mktemp("cluster")))) as shared:
        yield shared


@pytest.fixture
def cluster(shared):
    """A cluster that is serving. A test that breaks it waits until it has recovered, or else closes `shared`."""
    return shared.get()


def test_the_service_comes_up_by_itself_with_a_host_for_each_worker(cluster):
    shown = cluster.run(f"ray exec {FILE} 'outrider status --wait 400'").stdout
    assert "draft-ahead  on" in shown
    assert {role: worker["node"] for role, worker in cluster.workers().items()} == {"target": "big", "draft": "small"}
    assert all(worker["kernels"].startswith("cpu-") for worker in cluster.workers().values())
    restarts = cluster.workers()["draft"]["restarts"]
    tokens, acceptance = cluster.generate()
    assert (len(tokens), acceptance) == (300, 1)
    assert cluster.workers()["draft"]["restarts"] == restarts
    assert cluster.generate(speculation={"max_draft_len": 0}) == (tokens, None)
    assert "API key is needed" in cluster.run("outrider status --address head:50051", check=False).stderr


@pytest.mark.parametrize("sent", ["KILL", "STOP"])
def test_the_service_comes_back_when_the_coordinator_dies(cluster, sent):
    expected, before = cluster.generate(), cluster.workers()
    with cluster.stream(max_tokens=19_000) as client:
        client.stdout.readline()
        cluster.hosts["head"].run(f"pkill -{sent} -f '[m] outrider serve'")
        assert client.communicate()[1].splitlines()[-1] == "UnavailableError"
    assert cluster.workers(wait=200)["target"]["pid"] != before["target"]["pid"]
    assert cluster.generate() == expected == (expected[0], 1)
    assert cluster.hosts["big"].run(f"kill -0 {before['target']['pid']}", check=False).returncode


def test_resources_that_never_arrive_are_named(cluster):
    serve = "outrider serve --config ~/outrider/source/deploy/outrider.yaml --port 0 --grpc-port 0"
    done = cluster.hosts["head"].run(
        f"source ~/outrider/environment; {serve} --device cuda --draft-device cpu --placement-timeout 3", check=False
    )
    assert (
        "target worker 0 needs a host with target: 1, GPU: 1; draft worker 0 needs a host with draft: 1" in done.stderr
    )
    assert done.returncode == 1


@pytest.mark.parametrize("until", ["the coordinator notices", "Ray gives the host up"])
def test_a_cut_link_to_the_drafter_costs_speed_only(cluster, until):
    fields = {"max_tokens": 3000}
    expected, _ = cluster.generate(**fields)
    assert cluster.generate(lambda: cluster.network.plug("small", False), **fields)[0] == expected
    assert cluster.workers()["draft"]["state"] == "recovering"
    if until == "Ray gives the host up":
        count = 'python -c \'import ray; ray.init("auto"); print(sum(n["Alive"] for n in ray.nodes()))\''
        wait_until(lambda: cluster.hosts["head"].run(f"source ~/outrider/environment; {count}").stdout == "2\n", 300)
    cluster.network.plug("small", True)

    def drafts_again():
        """Ray's autoscaler may restart a host that it had given up more than once."""
        tokens, acceptance = cluster.generate()
        assert tokens == expected[:300]
        return acceptance == 1 and cluster.workers()["draft"]["state"] == "ready"

    wait_until(drafts_again, 400)


def test_one_command_drains_and_leaves_nothing(shared, cluster, request):
    request.addfinalizer(shared.close)
    downs = []

    def start_down():
        script = cluster.on_laptop(f"outrider down {FILE}")
        downs.append(subprocess.Popen(cluster.hosts["laptop"].command(script), stdin=subprocess.DEVNULL))

    assert len(cluster.generate(start_down, max_tokens=5000)[0]) == 5000
    assert downs[0].wait(300) == 0
    for name in ("head", "big", "small"):
        assert (name, cluster.hosts[name].programs(), cluster.hosts[name].ports()) == (name, set(), {"22"})
    assert "finishing the requests" in cluster.hosts["head"].run("cat /tmp/ray/session_latest/logs/outrider.log").stdout
