"""Runs a master, three nodes with disks and two clients, in rounds of faults and of calm.

It fails on a wrong value, on an object that is gone and was not counted, on a pool that does not
heal, and on growth in the memory, threads or file descriptors of a process, or in the master's
state.
"""

import argparse
import json
import os
import random
import secrets
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from members import PROGRAM, Client, Member, Server

import hosts

NODE_COUNT = 3
# What a process may gain from the middle third of the run to the last: a share, and a constant.
GROWTH_MAX = {"KiB": (0.05, 2048), "threads": (0, 1), "fds": (0, 4), "files": (0, 64)}
Fault = Callable[[float], None]


def require(holds: bool, what: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {what}")


class Soak:
    def __init__(self, stack: ExitStack, folder: Path, seed: int) -> None:
        network = hosts.Network()
        stack.callback(network.delete)
        self.rng, self.operator, host = random.Random(seed), network.add_host(), network.add_host()
        self.address = f"{host.address}:50051"
        self.master = Server("master", host, folder, "master", f"--state_dir={folder}/state")
        stack.callback(self.master.end)
        self.nodes, self.clients = list[Server](), list[Client]()
        for name in (f"node{it}" for it in range(NODE_COUNT)):
            flags = f"--master={self.address}", "--global_segment_size=16MB", "--disk_size=64MB"
            disk = f"--disk={folder / name}"
            self.nodes.append(Server(name, network.add_host(), folder, "node", *flags, disk))
            stack.callback(self.nodes[-1].end)
        self.before = self.wait_until_whole()
        pair = network.add_host(), network.add_host()
        for number, host in enumerate(pair):
            other = pair[1 - number].address
            self.clients.append(Client(f"client{number}", host, self.address, other, seed))
            stack.callback(self.clients[-1].end)
        buffers = [client.receive() for client in self.clients]
        for client, buffer in zip(self.clients, reversed(buffers), strict=True):
            client.pipe.send(buffer)
        self.counts, self.faults = Counter[str](), Counter[str]()

    def command(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = ["ip", "netns", "exec", self.operator.name, PROGRAM, *words]
        return subprocess.run([*command, "--master", self.address], capture_output=True, text=True)

    def wait_until_whole(self) -> Any:
        """Gives the pool's status once every node is there, and its disk has all its objects."""
        deadline = time.monotonic() + 60
        while True:
            done = self.command("status", "--json")
            pool = json.loads(done.stdout or '{"segments": []}')
            disks = [it["disk"] for it in pool["segments"] if it["disk"]]
            written = [it for it in disks if it["takes_writes"] and not it["unwritten_bytes"]]
            if len(written) == NODE_COUNT and not pool["absent_holders"]:
                return pool
            require(time.monotonic() < deadline, f"the pool does not heal: {pool} {done.stderr}")
            time.sleep(0.2)

    def drain_of(self, node: Server) -> Fault:
        def drain(seconds: float) -> None:
            # A drain may fail for another fault, or for lack of room. It must lose nothing.
            name = f"{node.host.address}:50052"
            self.command("drain", name)
            time.sleep(seconds)
            self.command("drain", name, "--cancel")

        return drain

    def pick_faults(self, may_restart_master: bool) -> list[tuple[Member, Fault]]:
        """Two faults, on two members. The first node never ends, so that its growth shows."""
        first, second = self.rng.sample([self.master, *self.nodes, *self.clients], 2)
        mild = [
            (it, self.rng.choice([it.pause, it.cut, it.lose_packets, it.slow]))
            for it in (first, second)
        ]
        server = self.rng.choice([*self.nodes[1:], *[self.master] * may_restart_master])
        node = self.rng.choice(self.nodes)
        severe = [(server, server.kill), (server, server.terminate), (node, self.drain_of(node))]
        chosen = self.rng.choice([mild[0], *severe])
        return [chosen, mild[1] if mild[1][0] is not chosen[0] else mild[0]]

    def run_round(self, faults: list[tuple[Member, Fault]], seconds_max: float) -> None:
        times = [(self.rng.uniform(0.5, 3), self.rng.uniform(0, seconds_max)) for _ in faults]

        def suffer(fault: Fault, delay: float, seconds: float) -> None:
            time.sleep(delay)
            fault(seconds)

        self.tell_clients()
        with ThreadPoolExecutor() as threads:
            running = [
                threads.submit(suffer, it[1], *at) for it, at in zip(faults, times, strict=True)
            ]
            for it in running:
                it.result()
        time.sleep(2)
        self.tell_clients()
        for client in self.clients:
            client.receive()
        for node in self.nodes:
            self.command("drain", f"{node.host.address}:50052", "--cancel")
        calm = self.wait_until_whole()
        self.tell_clients()
        counts = sum((client.receive() for client in self.clients), Counter[str]())
        names = [fault.__name__ for _, fault in faults]
        self.faults.update(names)
        plan = [
            f"{it[1].__name__} {it[0].name} {at[1]:.1f} s"
            for it, at in zip(faults, times, strict=True)
        ]
        print(", ".join(plan), end=": ", flush=True)
        has_ended_any = "kill" in names or "terminate" in names
        check_round(counts - self.counts, self.before, self.wait_until_whole(), has_ended_any)
        # The next round counts from before the audit, which may itself evict what it has read.
        self.counts, self.before = counts, calm

    def tell_clients(self) -> None:
        for client in self.clients:
            client.pipe.send(True)


def check_round(counts: Counter[str], before: Any, after: Any, has_ended_any: bool) -> None:
    """`counts` are the clients', for a round between the two statuses."""
    pinned, plain = counts["pinned gone"], counts["plain gone"]
    require(not counts["wrong"], "a client has read a wrong value")
    require(counts["values checked"] > 0, "the clients have read nothing")
    require(not after["lost_objects"]["unverified"], "the master has refused a holder's objects")
    require(not after["disks"]["damaged_replicas"], "a disk has damaged objects")
    if before["epoch"] != after["epoch"]:
        print(f"{pinned} pinned and {plain} plain objects are gone, under a new master")
        # The old master's count of evictions has gone with it.
        return require(not pinned, "pinned objects went with the master")
    # Objects may be lost only in a round that has ended a process, and never those on its disk.
    causes = ["died", "left", "silent"] if has_ended_any else []
    lost = sum(after["lost_objects"][it] - before["lost_objects"][it] for it in causes)
    evicted = after["evicted_objects"] - before["evicted_objects"]
    print(f"{pinned} pinned and {plain} plain objects are gone; {lost} lost, {evicted} evicted")
    require(pinned <= lost and pinned + plain <= lost + evicted, "a loss was not counted")


def check_growth(samples: dict[tuple[str, str], list[int]]) -> None:
    """`samples` are by process and figure, from the last two thirds of the run."""
    grown = []
    for (name, figure), values in samples.items():
        halves = values[: len(values) // 2], values[len(values) // 2 :]
        earlier, later = (statistics.median(it) for it in halves)
        print(f"{name}: {earlier:.0f} and then {later:.0f} {figure}")
        share, constant = GROWTH_MAX[figure]
        if later > earlier * (1 + share) + constant:
            grown.append(f"the {figure} of {name}")
    require(not grown, f"growth in {', '.join(grown)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--fault-seconds", type=float, default=15, help="the longest fault")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--folder", type=Path, help="keep the logs and disks in this new folder")
    options = parser.parse_args()
    print(f"seed {options.seed}")
    os.environ |= {"KVFERRY_TOKEN": secrets.token_hex(), "KVFERRY_SAME_HOST": "0"}
    samples = defaultdict[tuple[str, str], list[int]](list)
    with ExitStack() as stack:
        if options.folder:
            options.folder.mkdir(parents=True)
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        soak, start = Soak(stack, folder, options.seed), time.monotonic()
        while (progress := (time.monotonic() - start) / 60 / options.minutes) < 1:
            # The master restarts only in the first third, so that its growth shows afterwards.
            soak.run_round(soak.pick_faults(progress < 1 / 3), options.fault_seconds)
            for member in [soak.master, soak.nodes[0], *soak.clients] * (progress > 1 / 3):
                for figure, value in member.usage().items():
                    samples[member.name, figure].append(value)
            if progress > 1 / 3:
                samples["the state", "files"].append(len(os.listdir(folder / "state")))
    print("faults:", dict(soak.faults), "\nclients:", dict(soak.counts))
    if len(samples["master", "fds"]) < 20:
        print("The run was too short to show growth.")
    else:
        check_growth(samples)
    print("PASSED")


if __name__ == "__main__":
    main()
