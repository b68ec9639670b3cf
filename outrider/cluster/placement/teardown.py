"""Taking down a cluster that `ray up` started. On hosts of your own, `ray down` alone stops only the head."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from outrider.errors import OutriderError, first_line

_STEP_SECONDS = 900


def take_down(file: Path) -> None:
    """Goes on past a host that cannot be reached, and names it at the end."""
    try:
        cluster = yaml.safe_load(file.read_bytes())
        provider, auth = cluster["provider"], cluster["auth"]
        workers = provider.get("worker_ips", []) if provider["type"] == "local" else []
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise OutriderError(f"{file} is not a file for `ray up`: {first_line(error)}") from error
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    steps = {
        "drain the server": [*ray, "exec", str(file), "outrider down"],
        "stop the head": [*ray, "down", "--yes", str(file)],  # first, or its autoscaler would revive the workers
        **{f"stop Ray on {host}": _over_ssh(auth, host, "ray stop --force") for host in workers},
    }
    if failed := [step for step, command in steps.items() if not _succeeds(command)]:
        raise OutriderError(f"could not {', or '.join(failed)}")


def _succeeds(command: list[str]) -> bool:
    try:
        return not subprocess.run(command, timeout=_STEP_SECONDS).returncode
    except (subprocess.TimeoutExpired, OSError):
        return False


def _over_ssh(auth: Mapping[str, Any], host: str, command: str) -> list[str]:
    """The ssh command line that Ray would use: the same options, and a shell that has read ~/.bashrc."""
    options = ["BatchMode=yes", "ConnectTimeout=20", "StrictHostKeyChecking=no", f"UserKnownHostsFile={os.devnull}"]
    options += ["LogLevel=ERROR"]
    if key := auth.get("ssh_private_key"):
        options.append(f'IdentityFile="{os.path.expanduser(key)}"')
    if proxy := auth.get("ssh_proxy_command"):
        options.append(f"ProxyCommand={proxy}")
    shell = shlex.join(["bash", "--login", "-i", "-c", f"source ~/.bashrc; {command}"])
    return ["ssh", "-tt", *(f"-o{option}" for option in options), f"{auth['ssh_user']}@{host}", shell]
