"""The disk tier: its speed beside the bare disk, its effect on other calls, and a restart."""

import argparse
import mmap
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pool import free_port
from workloads import HOST, KIB, MIB, require

import kvferry

SIZE, COUNT, BATCH = 2 * MIB, 1024, 16
KEY_LEN, KEY_COUNT = 100, 1_000_000


@contextmanager
def program(*words: object) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `kvferry` from when it has announced itself, and then kills it."""
    command = [str(it) for it in (Path(sys.executable).with_name("kvferry"), *words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            require(bool(process.stdout and process.stdout.readline()), f"the {words[0]} starts")
            yield process
        finally:
            process.kill()


@contextmanager
def start_master(folder: str) -> Iterator[str]:
    port = free_port()
    flags = f"--rpc_address={HOST}", f"--port={port}", "--metrics_port=0", f"--state_dir={folder}"
    with program("master", *flags):
        yield f"{HOST}:{port}"


def node_flags(master: str, size: str, folder: str | None) -> list[str]:
    flags = ["node", f"--master={master}", "--port=0", f"--global_segment_size={size}"]
    return flags + ([f"--disk={folder}", "--disk_size=8GB"] if folder else [])


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def bare_rates(folder: str) -> tuple[float, float]:
    """Direct I/O on four threads, in bytes a second."""
    file = os.open(Path(folder, "bare"), os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(file, 0, COUNT * SIZE)

    def rate(move: Callable[[int, list[mmap.mmap], int], int], order: list[int]) -> float:
        def work(first: int) -> None:
            block = mmap.mmap(-1, SIZE)
            block.write(os.urandom(SIZE))
            for number in order[first::4]:
                move(file, [block], number * SIZE)

        with ThreadPoolExecutor(4) as threads:
            seconds = seconds_of(lambda: list(threads.map(work, range(4))))
        return COUNT * SIZE / (seconds + seconds_of(lambda: os.fdatasync(file)))

    rates = (
        rate(os.pwritev, list(range(COUNT))),
        rate(os.preadv, random.sample(range(COUNT), COUNT)),
    )
    os.close(file)
    return rates


def store_rates(master: str, prefix: str = "") -> tuple[float, float]:
    rows = list(np.random.default_rng(0).integers(0, 255, (BATCH, SIZE), np.uint8))
    with kvferry.Store(master) as store:

        def rate(call: Callable[..., list[object]], order: list[int]) -> float:
            keys = [f"{prefix}{number}" for number in order]
            began = time.perf_counter()
            for first in range(0, COUNT, BATCH):
                require(all(call(keys[first : first + BATCH], rows)), "every value is moved")
            return COUNT * SIZE / (time.perf_counter() - began)

        put = rate(store.put_many, list(range(COUNT)))  # type: ignore[arg-type]
        time.sleep(1)
        return put, rate(store.get_many_into, random.sample(range(COUNT), COUNT))  # type: ignore[arg-type]


def measure_speed(folder: str) -> None:
    bare = bare_rates(folder)
    with start_master(folder) as master, program(*node_flags(master, "256MB", folder)):
        for name, ours, disks in zip(("put", "get"), store_rates(master), bare, strict=True):
            print(f"{name}: {ours / 1e9:.2f} GB/s, {ours / disks:.0%} of the bare disk")
        busy = multiprocessing.get_context("spawn").Process(target=store_rates, args=[master, "b"])
        with kvferry.Store(master) as store:
            keys = [f"small{number}" for number in range(16)]
            store.put_many(keys, [b"x"] * len(keys), pin="hard")
            busy.start()
            times = []
            while busy.is_alive():
                times.append(seconds_of(lambda: store.exists_many(keys)))
                time.sleep(0.001)
        median, tail = np.percentile(times, [50, 99]) * 1e3
        print(f"a lookup of 16 keys while the disk is busy: {median:.2f} ms, p99 {tail:.2f} ms")


def measure_hits(folder: str) -> None:
    rows, keys = list(np.ones((BATCH, 64 * KIB), np.uint8)), [str(it) for it in range(BATCH)]
    for disk in [None, folder] * 2:
        with start_master(folder) as master, program(*node_flags(master, "256MB", disk)):
            store = kvferry.Store(master)
            store.put_many(keys, rows)
            time.sleep(0.5)
            times = [seconds_of(lambda it=store: it.get_many_into(keys, rows)) for _ in range(5000)]  # type: ignore[misc]
            store.close()
        case = "with" if disk else "without"
        print(f"16 hits of 64 KiB in memory, {case} a disk: {np.median(times) * 1e6:.0f} us")


def measure_restart(folder: str) -> None:
    def resident(process: subprocess.Popen[bytes]) -> int:
        return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE

    keys = [f"{number:0{KEY_LEN}}" for number in range(KEY_COUNT)]
    with start_master(folder) as master, kvferry.Store(master) as store:
        flags = node_flags(master, "16MB", folder)
        with program(*flags) as node:
            time.sleep(0.5)
            empty = resident(node)
            for first in range(0, KEY_COUNT, 1000):
                require(
                    all(store.put_many(keys[first : first + 1000], [bytes(KIB)] * 1000)), "puts"
                )
            time.sleep(2)
        subprocess.run(
            ["dd", f"if={folder}/kvferry-0.index", "iflag=nocache", "count=0", "status=none"],
            check=True,
        )
        began = time.perf_counter()
        with program(*flags) as node:
            require(store.get(keys[-1]) == bytes(KIB), "the last object is back")
            seconds, overhead = time.perf_counter() - began, (resident(node) - empty) / KEY_COUNT
            require(all(store.exists_many(keys[::5])), "all objects are back")
    print(f"{KEY_COUNT} objects are back in {seconds:.1f} s, and take {overhead:.0f} B each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    parent = parser.parse_args().folder
    for measure in measure_speed, measure_hits, measure_restart:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            measure(folder)


if __name__ == "__main__":
    main()
