"""Hosts of our own, as network namespaces on one bridge, with no way out of this machine."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from vouchrl.core.processes import kill_all


def _ip(*words, tool="ip"):
    subprocess.run([tool, *map(str, words)], check=True, capture_output=True)


class Hosts:
    def __init__(self, count):
        self.hub, *self.names = [f"vouchrl-{os.getpid()}-{name}" for name in ["hub", *range(count)]]

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def command(self, host, *words):
        return ["ip", "netns", "exec", self.names[host], "env", "GLOO_SOCKET_IFNAME=eth0", *map(str, words)]

    def shape(self, host, mbit):
        """In both directions."""
        for space, device in [(self.names[host], "eth0"), (self.hub, f"port{host}")]:
            limits = ["rate", f"{mbit}mbit", "burst", "128kb", "latency", "200ms"]
            _ip("-n", space, "qdisc", "replace", "dev", device, "root", "tbf", *limits, tool="tc")

    def cut(self, host):
        _ip("-n", self.hub, "link", "set", f"port{host}", "down")


@contextlib.contextmanager
def hosts(count):
    if not (shutil.which("ip") and shutil.which("tc")) or os.geteuid():
        pytest.skip("network namespaces need root and iproute2")
    made = Hosts(count)
    with contextlib.ExitStack() as stack:
        for name in [made.hub, *made.names]:
            try:
                _ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"no network namespace can be made: {error.stderr}")
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", made.hub, "link", "add", "name", "switch", "up", "type", "bridge")
        for host, name in enumerate(made.names):
            _ip("-n", made.hub, "link", "add", "name", f"port{host}", "type", "veth", "peer", "eth0", "netns", name)
            _ip("-n", made.hub, "link", "set", f"port{host}", "master", "switch", "up")
            _ip("-n", name, "address", "add", f"{made.address(host)}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("-n", name, "link", "set", device, "up")
        yield made


@contextlib.contextmanager
def started(commands, **options):
    """The processes, which are ended with all their children when the block is."""

    processes = [subprocess.Popen(command, start_new_session=True, **options) for command in commands]
    roots = [psutil.Process(process.pid) for process in processes]
    try:
        yield processes
    finally:
        for process, root in zip(processes, roots, strict=True):
            if process.poll() is None:
                kill_all(process, [root])


def torchrun(hosts, host, nodes, *words):

    meeting = [f"--nnodes={nodes}", f"--node-rank={host}", f"--master-addr={hosts.address(0)}", "--master-port=29500"]
    return hosts.command(host, sys.executable, "-m", "torch.distributed.run", *meeting, "-m", "vouchrl", *words)
