"""How much of a link one transfer and one get fill, on the model of a link in instant_verbs.c.

No byte moves, and no real NIC has checked the model.
"""

import mmap
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from posting import build_library, posted_bytes, settings
from workloads import HOST, KIB, MIB, require

import kvferry
from mooncake.engine import TransferEngine
from mooncake.store import MooncakeDistributedStore

PAGE_LEN, PAGES_PER_KEY, KEY_COUNT, ROUND_COUNT = 32 * KIB, 64, 256, 21
CALL_LEN = PAGE_LEN * PAGES_PER_KEY * KEY_COUNT
LINK_BYTES_PER_SECOND = 400e9 / 8
CASES = {
    "400 Gb/s": {"INSTANT_GBITS": "400"},
    "2 x 200 Gb/s": {"INSTANT_GBITS": "200", "INSTANT_PORTS": "2"},
}


def share_of_link(call: Callable[[], bool]) -> float:
    times, before = [], posted_bytes()
    for _ in range(ROUND_COUNT):
        start = time.perf_counter()
        require(call(), "the call succeeds")
        times.append(time.perf_counter() - start)
    require(posted_bytes() - before >= ROUND_COUNT * CALL_LEN, "the NIC is given every byte")
    return CALL_LEN / statistics.median(times) / LINK_BYTES_PER_SECOND


def scattered_pages(seed: int) -> tuple[mmap.mmap, int, list[int]]:
    """Memory, its address, and the addresses of a quarter of its pages."""
    memory, count = mmap.mmap(-1, 4 * CALL_LEN), CALL_LEN // PAGE_LEN
    base = kvferry.address_of(memory)
    pages = np.random.default_rng(seed).choice(4 * count, count, replace=False)
    return memory, base, (base + pages * PAGE_LEN).tolist()


def serve(pipe: Connection) -> None:
    engine, (memory, _, pages) = kvferry.Engine(HOST, protocol="rdma"), scattered_pages(1)
    with (
        engine.register(memory),
        kvferry.Store(segment=CALL_LEN + 64 * MIB, engine=engine) as store,
    ):
        pipe.send((engine.name, pages, store.master))
        pipe.poll(None)


def measure_engine(peer: str, there: list[int]) -> list[float]:
    engine, (memory, base, here) = TransferEngine(), scattered_pages(0)
    require(engine.initialize(HOST, "P2PHANDSHAKE", "rdma", "") == 0, "initialize")
    require(engine.register_memory(base, len(memory)) == 0, "register_memory")
    batch: tuple[Any, ...] = peer, np.array(here), np.array(there), np.full(len(here), PAGE_LEN)
    return [
        share_of_link(lambda: engine.batch_transfer_sync_write_arrays(*batch) == 0),
        share_of_link(lambda: engine.batch_transfer_sync_read_arrays(*batch) == 0),
    ]


def measure_store(master: str) -> float:
    memory, base, pages = scattered_pages(0)
    keys = [f"block-{number}" for number in range(KEY_COUNT)]
    starts = np.array(pages).reshape(KEY_COUNT, -1).tolist()
    batch = keys, starts, [[PAGE_LEN] * PAGES_PER_KEY] * KEY_COUNT
    with closing(MooncakeDistributedStore()) as client:
        require(client.setup(HOST, "P2PHANDSHAKE", 0, 0, "rdma", "", master) == 0, "setup")
        require(client.register_buffer(base, len(memory)) == 0, "it registers")
        require(not any(client.batch_put_from_multi_buffers(*batch)), "the put succeeds")
        return share_of_link(lambda: min(client.batch_get_into_multi_buffers(*batch)) > 0)


def measure() -> list[float]:
    pipe, far_end = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(target=serve, args=[far_end], daemon=True)
    target.start()
    os.environ["INSTANT_PEER"] = str(target.pid)
    peer, there, master = pipe.recv()
    return [*measure_engine(peer, there), measure_store(master)]


def main(folder: Path) -> None:
    build_library(folder)
    print(f"{CALL_LEN // MIB} MiB in scattered pages of {PAGE_LEN // KIB} KiB")
    print(f"{'link':14}{'pairs':>6}{'write':>8}{'read':>8}{'get':>8}")
    for name, link in CASES.items():
        for pair_count in "1", "2":
            print(f"{name:14}{pair_count:>6}", end="", flush=True)
            env = os.environ | settings(1, folder) | link | {"MC_NUM_QP_PER_EP": pair_count}
            subprocess.run([sys.executable, __file__, "--measure"], env=env, check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--measure"]:
        print("".join(f"{share:8.1%}" for share in measure()))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
