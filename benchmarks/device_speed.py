"""Transfers of PyTorch's device tensors between two processes, beside what bounds them.

It first checks the paged API on them. Its argument is "cuda" or "npu". With "cpu", it tries itself
out on host memory.
"""

import importlib
import multiprocessing
import os
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from workloads import HOST, POOL_LEN, WORKLOADS, digest, random_pool, require, scatter

import kvferry

SECONDS_PER_ROW = 0.5
# Key or value, page, token, head, head dimension.
LAYER_COUNT, LAYER_SHAPE = 4, (2, 256, 16, 8, 128)


def make_layers(kind: str, seed: int) -> list[Any]:
    """With an odd `seed`, the heads lie before the tokens in memory."""
    torch.manual_seed(seed)
    layers = [torch.randn(LAYER_SHAPE).to(kind, torch.bfloat16) for _ in range(LAYER_COUNT)]
    return (
        [it.transpose(2, 3).contiguous().transpose(2, 3) for it in layers] if seed % 2 else layers
    )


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
        self.layers = make_layers(kind, seed)
        self.cache = self.engine.register_cache(self.layers, page_axis=1, head_axis=3)

    def layer_digests(self, pages: list[int], heads: slice) -> list[int]:
        parts = [layer[:, pages, :, heads].contiguous().cpu() for layer in self.layers]
        return [zlib.crc32(part.view(torch.uint8).numpy().data) for part in parts]

    def digest(self, place: str, offsets: list[int], size: int) -> int:
        return digest(self.pools[place].cpu().numpy(), offsets, size)

    def copy_seconds(self, destination: Any, nbytes: int) -> float:
        """Of a plain copy from the device, in one piece."""
        to, source = destination[:nbytes], self.pools["device"][:nbytes]
        synchronize = getattr(torch, self.kind).synchronize
        return median_seconds(lambda: (to.copy_(source, non_blocking=True), synchronize()))


def serve(kind: str, pipe: Connection) -> None:
    end = End(kind, 1)
    getattr(torch, kind).synchronize()
    pipe.send((end.engine.name, end.starts, end.cache.layout))
    with end.engine, suppress(EOFError):
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(end, method)(*arguments))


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
    # Both processes use one device, so no link between NPUs is of use.
    os.environ["KVFERRY_HIXL"] = "0"
    pipe, far_end = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(target=serve, args=[kind, far_end])
    target.start()
    far_end.close()
    end, rng, (name, starts, layout) = End(kind, 2), np.random.default_rng(0), pipe.recv()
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
        pipe.send(("digest", place, there, size))
        require(end.digest(place, here, size) == pipe.recv(), "the bytes arrive")
        return path, seconds

    def check_pages(verb: str, heads: slice) -> None:
        ours, theirs = (rng.choice(LAYER_SHAPE[1], 32, replace=False).tolist() for _ in range(2))
        path = getattr(end.cache, verb)(layout, ours, theirs, heads=heads, remote_heads=heads)
        pipe.send(("layer_digests", theirs, heads))
        require(end.layer_digests(ours, heads) == pipe.recv(), "the pages arrive")
        print(f"{verb} of pages with heads {heads.start} to {heads.stop - 1}: right, by {path}")

    with end.engine, pipe:
        check_pages("write", slice(0, 8))
        check_pages("read", slice(2, 6))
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
