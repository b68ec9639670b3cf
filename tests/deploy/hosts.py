"""Hosts made of namespaces, on a bridge that has no way out. Ending one process removes them all."""

import contextlib
import os
import shlex
import shutil
import subprocess

import psutil
import pytest

from tests.support.server import wait_until

USER, HOME = "outrider", "/run/home"
PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
INIT = ["bash", "-c", "while :; do sleep infinity & wait; done"]  # which also reaps orphans

BOOT = """
hostname {name}
mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /dev/shm
for folder in etc tmp; do
    mkdir -p /run/$folder/changes /run/$folder/work
    mount -t overlay overlay -o lowerdir=/$folder,upperdir=/run/$folder/changes,workdir=/run/$folder/work /$folder
done
chmod 1777 /tmp; mkdir -p /tmp/ray /run/sshd {home}/.ssh; mount -t tmpfs tmpfs /tmp/ray
printf '%s\\n' '127.0.0.1 localhost' {table} > /etc/hosts; : > /etc/resolv.conf
sed -i '1i {user}:*:0:0::{home}:/bin/bash' /etc/passwd
cp {key}.pub {home}/.ssh/authorized_keys
ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
/usr/sbin/sshd -f /dev/null -h {key} -o PermitRootLogin=yes -o StrictModes=no -o PasswordAuthentication=no
"""


def _first_process(starter):
    """Of the PID namespace that `starter` has made."""
    parent = psutil.Process(starter.pid)
    return wait_until(lambda: [p for p in parent.children(recursive=True) if p.name() == "sleep"], 10)[0].parent()


class Host:
    def __init__(self, init):
        self.init = init

    def command(self, script):
        clean = ["env", "-i", f"HOME={HOME}", f"PATH={PATH}", "LANG=C.UTF-8", "RAY_USAGE_STATS_ENABLED=0"]
        return ["nsenter", "--target", str(self.init.pid), "--all", *clean, "bash", "-ec", script]

    def run(self, script, check=True, timeout=600):
        done = subprocess.run(
            self.command(script), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        assert not check or not done.returncode, f"{script}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
        return done

    def programs(self):
        return set(self.run("ps -e -o comm=").stdout.splitlines()) - {"bash", "sleep", "ps", "sshd", "sshd-session"}

    def ports(self):
        return {line.split()[3].rpartition(":")[2] for line in self.run("ss -Hltn").stdout.splitlines()}


class Network:
    def __init__(self, addresses, key):
        self.addresses, self.key, self.starters, self.hosts = addresses, key, [], {}
        self.switch = Host(self._unshare([]))
        self.switch.run("ip link add bridge type bridge; ip link set bridge up")

    def boot(self, name):
        host = self.hosts[name] = Host(self._unshare(["nsenter", "--target", str(self.switch.init.pid), "--pid"]))
        with open(f"/proc/{host.init.pid}/status") as status:
            seen_from_switch = next(line for line in status if line.startswith("NSpid")).split()[-2]
        self.switch.run(f"ip link add {name} master bridge type veth peer name eth0 netns {seen_from_switch}")
        self.plug(name, True)
        table = shlex.join(f"{address} {each}" for each, address in self.addresses.items())
        host.run(BOOT.format(name=name, address=self.addresses[name], table=table, key=self.key, user=USER, home=HOME))

    def plug(self, name, connected):
        self.switch.run(f"ip link set {name} {'up' if connected else 'down'}")

    def close(self):
        self.switch.init.kill()
        for starter in self.starters:
            starter.wait(30)

    def _unshare(self, within):
        kinds = ["--net", "--pid", "--mount", "--uts", "--ipc", "--mount-proc", "--kill-child"]
        self.starters.append(
            subprocess.Popen([*within, "unshare", *kinds, *INIT], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        return _first_process(self.starters[-1])


@contextlib.contextmanager
def network(addresses, folder):
    missing = [tool for tool in ("sshd", "ssh", "rsync", "ip", "ps", "nsenter") if not shutil.which(tool, path=PATH)]
    if missing or os.geteuid():
        pytest.fail("this needs root, and Debian's openssh-server, rsync, iproute2, procps and util-linux")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    with contextlib.closing(Network(addresses, folder / "key")) as made:
        for name in addresses:
            made.boot(name)
        yield made
