"""Hosts that are network namespaces on a bridge, with links that can be slowed and broken.

Nothing here touches the machine's own network: the bridge has a namespace too.
"""

import contextlib
import ctypes
import itertools
import os
import subprocess

CLONE_NEWNET = 0x40000000
SUBNET = "198.51.100.0/24"
_numbers = itertools.count()
_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    def __init__(self):
        self.name = f"kvferry-{os.getpid()}-{next(_numbers)}"
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        self.run("ip link set lo up")

    def run(self, command, text=None):
        words = ["ip", "netns", "exec", self.name, *command.split()]
        subprocess.run(words, input=text, text=True, check=True)

    @contextlib.contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile are in there."""
        with entered(self.name):
            yield self

    def delete(self):
        subprocess.run(["ip", "netns", "delete", self.name], check=True)


class Host(Namespace):
    def __init__(self, switch, number):
        super().__init__()
        self.address = SUBNET.replace(".0/24", f".{number}")
        self._switch, self._port = switch, f"port{number}"
        switch.run(f"ip link add {self._port} type veth peer name eth0 netns {self.name}")
        switch.run(f"ip link set {self._port} master bridge0 up")
        self.run(f"ip address add {self.address}/24 dev eth0")
        self.run("ip link set eth0 up")

    def limit(self, rate, queue="100ms", burst="32kb"):
        """Slows its link in both directions. A packet waits for at most `queue`."""
        shape = f"root tbf rate {rate} burst {burst} latency {queue}"
        self.run(f"tc qdisc replace dev eth0 {shape}")
        self._switch.run(f"tc qdisc replace dev {self._port} {shape}")

    def drop(self, packets=""):
        """Loses the packets that it sends and that nftables finds to match, or else all."""
        chain = f"chain out {{ type filter hook output priority 0; oifname eth0 {packets} drop; }}"
        self.run("nft -f -", f"table inet faults {{ {chain}; }}")

    def heal(self):
        self.run("nft flush ruleset")


class Network:
    def __init__(self):
        self._switch, self._hosts = Namespace(), []
        self._switch.run("ip link add bridge0 up type bridge")

    def add_host(self):
        self._hosts.append(Host(self._switch, len(self._hosts) + 1))
        return self._hosts[-1]

    def delete(self):
        for namespace in *self._hosts, self._switch:
            namespace.delete()


@contextlib.contextmanager
def entered(name):
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name}") as other:
        _enter(other)
        try:
            yield
        finally:
            _enter(home)


def _enter(file):
    if _libc.setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")
