"""Transfers of PyTorch's device tensors between two processes, beside what bounds them.

Its argument is "cuda" or "npu". With "cpu", it tries itself out on host memory.
"""

import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from workloads import HOST, POOL_LEN, WORKLOADS, digest, random_pool, require, scatter

import kvferry

SECONDS_PER_ROW = 1.0


class End:
    """An engine with a pool on the host, and one on the device."""

    def __init__(self, kind: str, seed: int) -> None:
        if kind == "npu":
            importlib.import_module("torch_npu")
        self.kind = kind
        self.pools: dict[str, Any] = {"host": torch.from_numpy(random_pool(seed))}
        self.pools["device"] = self.pools["host"].to(kind, copy=True)
        self.engine = kvferry.Engine(HOST)
        self.starts = {at: self.engine.register(pool).address for at, pool in self.pools.items()}

    def digest(self, place: str, offsets: list[int], size: int) -> int:
        return digest(self.pools[place].cpu().numpy(), offsets, size)

    def copy_seconds(self, destination: Any, nbytes: int) -> float:
        """Of a plain copy from the device, in one piece."""
        to, source = destination[:nbytes], self.pools["device"][:nbytes]
        synchronize = getattr(torch, self.kind).synchronize
        return median_seconds(lambda: (to.copy_(source, non_blocking=True), synchronize()))


def serve(kind: str, pipe: Connection) -> None:
    end = End(kind, 1)
    pipe.send((end.engine.name, end.starts))
    with end.engine, suppress(EOFError):
        while True:
            pipe.send(end.digest(*pipe.recv()))


def median_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    call()
    while sum(times) < SECONDS_PER_ROW or len(times) < 5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(kind: str, is_tcp: bool) -> None:
    os.environ["KVFERRY_SAME_HOST"] = "0" if is_tcp else "1"
    pipe, far_end = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(target=serve, args=[kind, far_end])
    target.start()
    far_end.close()
    end, rng, (name, starts) = End(kind, 2), np.random.default_rng(0), pipe.recv()
    pinned = torch.empty(POOL_LEN, dtype=torch.uint8, pin_memory=kind != "cpu")
    spare = torch.empty_like(end.pools["device"]) if not is_tcp else pinned

    def write(place: str, size: int, count: int) -> tuple[str | None, float]:
        here, there = scatter(rng, size, count), scatter(rng, size, count)
        blocks = list(zip(here, there, [size] * count, strict=True))
        arguments = name, end.pools[place], starts[place], blocks
        path, seconds = (
            end.engine.write(*arguments),
            median_seconds(lambda: end.engine.write(*arguments)),
        )
        pipe.send((place, there, size))
        require(end.digest(place, here, size) == pipe.recv(), "the bytes arrive")
        return path, seconds

    with end.engine, pipe:
        for row, (size, count) in WORKLOADS.items():
            (path, seconds), copy = (
                write("device", size, count),
                end.copy_seconds(spare, size * count),
            )
            if is_tcp:
                slower = max(copy, write("host", size, count)[1])
                verdict = f"{seconds / slower - 1:+.0%} over the slower leg (aim: +15% at most)"
            else:
                verdict = f"{copy / seconds:.0%} of a plain device copy (aim: 80% at least)"
            print(f"{row:8}{path!s:14}{size * count / seconds / 1e9:8.2f} GB/s  {verdict}")
    target.join()


if __name__ == "__main__":
    if sys.argv[1:] not in (["cuda"], ["npu"], ["cpu"]):
        sys.exit(__doc__)
    report(sys.argv[1], is_tcp=True)
    report(sys.argv[1], is_tcp=False)
