"""What it costs to describe scattered pages: as lists, by index, or prepared.

The transfers run on one core, over the NICs of posting.py, which move nothing.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from posting import ONE_CORE, build_library, posted_bytes, settings
from workloads import HOST, KIB, require

import kvferry

LAYER_COUNT, PAGE_COUNT, MOVED_COUNT, PAGE_LEN = 64, 8192, 2048, 4 * KIB
BLOCK_COUNT, ROUND_COUNT = LAYER_COUNT * MOVED_COUNT, 31


def start_cache() -> tuple[kvferry.Engine, kvferry.Cache, NDArray[np.uint8]]:
    engine = kvferry.Engine(HOST, protocol="rdma")
    memory = np.empty((LAYER_COUNT, PAGE_COUNT, PAGE_LEN), np.uint8)
    return engine, engine.register_cache(list(memory)), memory


def serve(pipe: Connection) -> None:
    engine, cache, memory = start_cache()
    pipe.send((engine.name, cache.layout, memory.ctypes.data))
    pipe.poll(None)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure() -> None:
    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=[far_end], daemon=True).start()
    (engine, cache, memory), (peer, layout, base) = start_cache(), pipe.recv()
    rng = np.random.default_rng(0)
    ours, theirs = (rng.choice(PAGE_COUNT, MOVED_COUNT, replace=False).tolist() for _ in range(2))
    layer_starts = range(0, memory.nbytes, PAGE_COUNT * PAGE_LEN)

    def list_blocks() -> list[tuple[int, int, int]]:
        return [
            (start + here * PAGE_LEN, start + there * PAGE_LEN, PAGE_LEN)
            for start in layer_starts
            for here, there in zip(ours, theirs, strict=True)
        ]

    blocks, prepared = list_blocks(), cache.prepare_write(layout, ours, theirs)
    describing = {
        "lists, made in Python": lambda: engine.prepare_write(peer, memory, base, list_blocks()),
        "lists that exist": lambda: engine.prepare_write(peer, memory, base, blocks),
        "by index": lambda: cache.prepare_write(layout, ours, theirs),
    }
    posting = {
        "lists that exist": lambda: engine.write(peer, memory, base, blocks),
        "by index": lambda: cache.write(layout, ours, theirs),
        "prepared": prepared.run,
    }
    print(f"{LAYER_COUNT} layers of {MOVED_COUNT} pages")
    for title, calls in ("Describing", describing), ("Describing and posting", posting):
        print(title)
        rounds = [[seconds(call) for call in calls.values()] for _ in range(ROUND_COUNT)]
        for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
            median = statistics.median(times)
            print(f"  {name:24}{median * 1e3:8.3f} ms{BLOCK_COUNT / median / 1e6:9.1f} M blocks/s")
    expected = len(posting) * ROUND_COUNT * BLOCK_COUNT * PAGE_LEN
    require(posted_bytes() == expected, "the NICs are given every byte")


if __name__ == "__main__":
    if sys.argv[1:] == ["--measure"]:
        measure()
    else:
        with tempfile.TemporaryDirectory() as folder:
            build_library(Path(folder))
            command = [*ONE_CORE, sys.executable, __file__, "--measure"]
            subprocess.run(command, env=os.environ | settings(1, Path(folder)), check=True)
