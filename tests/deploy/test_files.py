"""What can be checked of the files that cannot run here."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from outrider.cli import main
from outrider.cli.config_file import read_config
from outrider.config import parse_placement
from tests.support.cli import settings

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KUBERNETES = "1.33"


def placed(config_file):
    placement = parse_placement(read_config(config_file, main.commands["serve"])["placement"])
    return sorted(placement.values(), key=str)


@pytest.mark.parametrize("name", ["on-premises.yaml", "aws.yaml"])
def test_the_ray_up_files_fit_rays_schema_and_our_flags(name):
    check = "import sys, yaml; from ray.autoscaler._private import util as u; "
    check += "u.validate_config(u.prepare_config(yaml.safe_load(open(sys.argv[1]))))"
    subprocess.run([sys.executable, "-c", check, DEPLOY / name], check=True)  # this process must not import Ray
    cluster = yaml.safe_load((DEPLOY / name).read_text())
    for command in (command for key in cluster if key.endswith("_commands") for command in cluster[key]):
        subprocess.run(["bash", "-n", "-c", command], check=True)
    _, _, *flags = shlex.split(cluster["head_start_ray_commands"][-1].replace("~/outrider/source", str(ROOT)))
    assert [settings(*flags)[flag] for flag in ("ray_address", "detach")] == ["auto", True]


def test_the_aws_nodes_offer_what_the_config_asks_for():
    nodes = yaml.safe_load((DEPLOY / "aws.yaml").read_text())["available_node_types"]
    assert placed(DEPLOY / "outrider.yaml") == [nodes["draft"]["resources"], nodes["target"]["resources"]]


def test_the_kuberay_manifest_fits_kubernetes_schemas_and_our_config(tmp_path):
    objects = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())}
    ray = objects.pop("RayCluster")["spec"]
    groups = [ray["headGroupSpec"], *ray["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"] for group in groups]
    for each in (*objects.values(), *pods):
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    (tmp_path / "c.yaml").write_text(objects["ConfigMap"]["data"]["outrider.yaml"])
    offered = [json.loads(*shlex.split(group["rayStartParams"]["resources"])) for group in groups[1:]]
    assert placed(tmp_path / "c.yaml") == sorted(offered, key=str)


def test_the_dockerfile_copies_files_that_its_context_has():
    lines = [line.split() for line in (DEPLOY / "Dockerfile").read_text().splitlines()]
    copied = {name for line in lines if line[:1] == ["COPY"] for name in line[1:-1]}
    kept = {line[1:] for line in (DEPLOY / "Dockerfile.dockerignore").read_text().split() if line.startswith("!")}
    assert copied == kept
    assert all((ROOT / name).exists() for name in copied)
