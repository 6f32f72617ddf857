"""What engines and their peers cost in a cluster on etcd, without a token and with one."""

import mmap
import multiprocessing
import os
import resource
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from workloads import HOST, require

import kvferry

ENGINE_COUNT, FAN_OUT, PROCESS_COUNT = 200, 20, 8
BLOCK_LEN, IDLE_SECONDS = 4096, 10
TOKENS = [None, "benchmark"]


@contextmanager
def etcd() -> Iterator[str]:
    with socket.create_server((HOST, 0)) as one, socket.create_server((HOST, 0)) as other:
        client, peer = (f"http://{HOST}:{each.getsockname()[1]}" for each in (one, other))
    flags = [f"--{kind}-client-urls={client}" for kind in ("listen", "advertise")]
    flags += [f"--listen-peer-urls={peer}", "--logger=zap", "--log-level=error"]
    with tempfile.TemporaryDirectory() as data, subprocess.Popen(["etcd", *flags], cwd=data) as run:
        try:
            health = ["etcdctl", f"--endpoints={client}", "endpoint", "health"]
            subprocess.run(health, check=True, capture_output=True)
            yield f"etcd://{client}"
        finally:
            run.kill()


def usage() -> list[float]:
    """Threads, descriptors, resident KiB and milliseconds of CPU."""
    counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return [*counts, pages * mmap.PAGESIZE / 1024, time.process_time() * 1e3]


def member(numbers: range, url: str, token: str | None, pipe: Connection) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    inboxes = np.full((len(numbers), FAN_OUT, BLOCK_LEN), 255, np.uint8)

    def report(result: object = None) -> list[int]:
        """Waits until every process has done the step, and only then takes stock."""
        pipe.send(result)
        answer: list[int] = pipe.recv()
        pipe.send(usage())
        pipe.recv()
        return answer

    report()
    engines = [kvferry.Engine(f"e{each}", metadata=url, token=token) for each in numbers]
    addresses = report([a.register(b).address for a, b in zip(engines, inboxes, strict=True)])
    time.sleep(IDLE_SECONDS)
    report()
    for number, engine in zip(numbers, engines, strict=True):
        for step in range(FAN_OUT):
            to = (number + step + 1) % ENGINE_COUNT
            engine.write(f"e{to}", bytes([number]) * BLOCK_LEN, addresses[to] + step * BLOCK_LEN)
    report()
    senders = (np.array(numbers)[:, None] - np.arange(FAN_OUT) - 1) % ENGINE_COUNT
    require(bool((inboxes == senders[:, :, None]).all()), "the bytes arrive")


def cluster(url: str, token: str | None) -> None:
    context, share = multiprocessing.get_context("spawn"), ENGINE_COUNT // PROCESS_COUNT
    pipes, processes = [], []
    for first in range(0, ENGINE_COUNT, share):
        pipe, far_end = context.Pipe()
        arguments = range(first, first + share), url, token, far_end
        processes.append(context.Process(target=member, args=arguments, daemon=True))
        processes[-1].start()
        far_end.close()
        pipes.append(pipe)

    totals, times = [], []
    for _ in range(4):
        results = [item for pipe in pipes for item in pipe.recv() or []]
        times.append(time.perf_counter())
        for pipe in pipes:
            pipe.send(results)
        totals.append(np.sum([pipe.recv() for pipe in pipes], axis=0))
        for pipe in pipes:
            pipe.send(None)
    for process in processes:
        process.join()
        require(process.exitcode == 0, "every process succeeds")

    (start, idle, writes), (start_time, _, write_time) = np.diff(totals, axis=0), np.diff(times)
    print(f"  {ENGINE_COUNT} engines start in {start_time:.2f} s, and write in {write_time:.2f} s")
    for what, cost in ("engine", start / ENGINE_COUNT), ("peer", writes / ENGINE_COUNT / FAN_OUT):
        print("  each {}: {:.1f} threads, {:.1f} descriptors, {:.1f} KiB".format(what, *cost))
    print(f"  an idle engine: {idle[3] / ENGINE_COUNT / IDLE_SECONDS:.2f} ms of CPU each second")


def serve(url: str, pipe: Connection) -> None:
    engines = [kvferry.Engine(f"target {each}", metadata=url, token=each) for each in TOKENS]
    pipe.send([engine.register(bytearray(BLOCK_LEN)).address for engine in engines])
    pipe.recv()


def latencies(url: str) -> None:
    """New engines, without a token and with one in turns, each write to a second process."""
    pipe, far_end = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(target=serve, args=[url, far_end])
    target.start()
    addresses, block = pipe.recv(), bytes(BLOCK_LEN)
    rounds: dict[str | None, list[list[float]]] = {token: [] for token in TOKENS}
    for token, address in list(zip(TOKENS, addresses, strict=True)) * 50:
        with kvferry.Engine("initiator", metadata=url, token=token) as engine:
            peer, times = f"target {token}", [time.perf_counter()]
            for _ in range(1000):
                engine.write(peer, block, address)
                times.append(time.perf_counter())
        rounds[token].append(np.diff(times).tolist())
    pipe.send(None)
    target.join()
    for token, calls in rounds.items():
        first = statistics.median(each[0] for each in calls) * 1e6
        later = statistics.median(call for each in calls for call in each[1:]) * 1e6
        print(f"token {token}: the first write takes {first:.0f} µs, a later one {later:.1f} µs")


def main() -> None:
    os.environ["MC_TCP_BIND_ADDRESS"] = HOST
    with etcd() as url:
        for token in TOKENS:
            print(f"token {token}:")
            cluster(url, token)
        latencies(url)


if __name__ == "__main__":
    main()
