"""How soon the store is over the loss of a holder or a master, and what calls cost meanwhile."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cluster import etcd
from pool import free_port
from workloads import HOST, MIB, require

import kvferry

ROUND_COUNT, BATCH, KEY_COUNT = 5, 10_000, 1_000_000
Process = subprocess.Popen[bytes]


@contextmanager
def program(*arguments: str) -> Iterator[Process]:
    command = [str(Path(sys.executable).with_name("kvferry")), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            require(bool(process.stdout and process.stdout.readline()), "it starts")
            yield process
        finally:
            process.kill()


class Pool(ExitStack):
    def master(self, port: int, *flags: str) -> Process:
        addresses = f"--rpc_address={HOST}", f"--metrics_host={HOST}"
        ports = f"--rpc_port={port}", "--metrics_port=0"
        return self.enter_context(program("master", *addresses, *ports, *flags))

    def node(self, master: str) -> Process:
        flags = f"--host={HOST}", f"--port={free_port()}", "--metadata_server=P2PHANDSHAKE"
        pool = f"--master_server_address={master}", "--global_segment_size=512MB"
        return self.enter_context(program("node", *flags, *pool))

    def client(self, master: str, count: int) -> kvferry.Store:
        """It has put `count` keys, a second ago."""
        store = self.enter_context(kvferry.Store(master))
        for start in range(0, count, BATCH):
            keys = [key(number) for number in range(start, min(count, start + BATCH))]
            require(
                all(store.put_many(keys, [it[-8:].encode() for it in keys])), "the puts succeed"
            )
        time.sleep(1)
        return store


def key(number: int) -> str:
    return f"{number:0100}"


def seconds_until(condition: Callable[[], bool], start: float) -> float:
    while time.perf_counter() < start + 30:
        try:
            if condition():
                return time.perf_counter() - start
        except kvferry.Error:
            pass
        time.sleep(0.005)
    raise TimeoutError("the store did not recover")


def hit(process: Process, how: signal.Signals) -> float:
    start = time.perf_counter()
    process.send_signal(how)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return start


def seconds_to_recover(store: kvferry.Store, count: int, start: float) -> float:
    seconds = seconds_until(lambda: store.get(key(count - 1)) is not None, start)
    for first in range(0, count, BATCH):
        keys = [key(number) for number in range(first, min(count, first + BATCH))]
        require(all(store.exists_many(keys)), "every key is back")
    return seconds


def lose_holder(pool: Pool, how: signal.Signals) -> float:
    pool.master(port := free_port())
    node, store = pool.node(f"{HOST}:{port}"), pool.client(f"{HOST}:{port}", BATCH)

    def is_gone() -> bool:
        try:
            return not store.exists(key(0))
        except kvferry.TransferError:
            return how == signal.SIGSTOP

    return seconds_until(is_gone, hit(node, how))


def restart(pool: Pool, count: int) -> float:
    master = pool.master(port := free_port())
    pool.node(f"{HOST}:{port}")
    store = pool.client(f"{HOST}:{port}", count)
    start = hit(master, signal.SIGKILL)
    pool.master(port)
    return seconds_to_recover(store, count, start)


def fail_over(pool: Pool, how: signal.Signals, count: int) -> float:
    url = pool.enter_context(etcd())
    flags = "--enable_ha", f"--etcd_endpoints={url}"
    leader = pool.master(free_port(), *flags)
    pool.node(url)
    pool.master(free_port(), *flags)
    store = pool.client(url, count)
    return seconds_to_recover(store, count, hit(leader, how))


def slowest_call_in_outage(pool: Pool, how: signal.Signals) -> float:
    master = pool.master(port := free_port())
    store, times = pool.enter_context(kvferry.Store(f"{HOST}:{port}", segment=MIB)), []
    hit(master, how)
    for _ in range(1001):
        start = time.perf_counter()
        try:
            store.exists("key")
        except kvferry.Error:
            times.append(time.perf_counter() - start)
        time.sleep(0.001)
    require(len(times) == 1001, "every call fails")
    # The first finds the master down.
    return max(times[1:])


ROWS: dict[str, Callable[[Pool], float]] = {
    "a killed holder's keys are gone": lambda it: lose_holder(it, signal.SIGKILL),
    "a frozen holder's keys are unavailable": lambda it: lose_holder(it, signal.SIGSTOP),
    "restart, 10,000 keys": lambda it: restart(it, BATCH),
    "restart, a million keys": lambda it: restart(it, KEY_COUNT),
    "failover, SIGTERM": lambda it: fail_over(it, signal.SIGTERM, BATCH),
    "failover, killed": lambda it: fail_over(it, signal.SIGKILL, BATCH),
    "failover, frozen": lambda it: fail_over(it, signal.SIGSTOP, BATCH),
    "failover, killed, a million keys": lambda it: fail_over(it, signal.SIGKILL, KEY_COUNT),
    "slowest call, master killed": lambda it: slowest_call_in_outage(it, signal.SIGKILL),
    "slowest call, master frozen": lambda it: slowest_call_in_outage(it, signal.SIGSTOP),
}


def main() -> None:
    for name, measure in ROWS.items():
        times = []
        for _ in range(ROUND_COUNT):
            with Pool() as pool:
                times.append(1e3 * measure(pool))
        print(f"{name:<36} median {statistics.median(times):7.1f} ms, worst {max(times):7.1f} ms")


if __name__ == "__main__":
    main()
