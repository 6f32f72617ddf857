"""What RDMA transfers cost the CPU, on NICs that complete at once and move nothing.

Its argument is an interpreter that has Mooncake's wheel. kvferry gets one core, and Mooncake, whose
threads poll, all of them.
"""

import ctypes
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from workloads import HOST, KIB, POOL_LEN, require, scatter

SIZE, SECONDS_PER_ROW, ROUND_COUNT = 4 * KIB, 0.5, 5
NIC_COUNTS, BLOCK_COUNTS = (1, 8), (1, 64, 4096, 65_536)
ONE_CORE = "taskset", "-c", str(min(os.sched_getaffinity(0)))
POOL = mmap.mmap(-1, POOL_LEN)
BASE = ctypes.addressof(ctypes.c_char.from_buffer(POOL))


def start_engine() -> Any:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    require(engine.initialize(HOST, "P2PHANDSHAKE", "rdma", "") == 0, "initialize")
    require(engine.register_memory(BASE, POOL_LEN) == 0, "register_memory")
    return engine


def serve(path: str) -> None:
    engine = start_engine()
    Path(path).write_text(f"{HOST}:{engine.get_rpc_port()} {BASE}")
    sys.stdin.read()


def posted_bytes() -> int:
    counts = (ctypes.c_uint64 * 4 * 32).in_dll(ctypes.CDLL(None), "instant_counts")
    return sum(nic[3] for nic in counts)


def median_seconds(engine: Any, peer: str, base: int, count: int) -> float:
    rng, sizes = np.random.default_rng(0), [SIZE] * count
    cases = [
        [[start + at for at in scatter(rng, SIZE, count)] for start in (BASE, base)]
        for _ in range(8)
    ]
    times: list[float] = []
    before, end = posted_bytes(), time.perf_counter() + SECONDS_PER_ROW
    while time.perf_counter() < end or len(times) < 3:
        (here, there), start = cases[len(times) % len(cases)], time.perf_counter()
        code = engine.batch_transfer_sync_write(peer, here, there, sizes)
        times.append(time.perf_counter() - start)
        require(code == 0, "the transfer succeeds")
    require(posted_bytes() - before == len(times) * count * SIZE, "the NICs are given every byte")
    return statistics.median(times)


def measure(path: str) -> None:
    pipe = Path(path).with_suffix(".pipe")
    os.mkfifo(pipe)
    with subprocess.Popen([sys.executable, __file__, "--serve", pipe], stdin=subprocess.PIPE):
        engine, (peer, base) = start_engine(), pipe.read_text().split()
        rows = [median_seconds(engine, peer, int(base), count) for count in BLOCK_COUNTS]
    pipe.unlink()
    Path(path).write_text(json.dumps(rows))


def build_library(folder: Path) -> None:
    source, name = Path(__file__).with_name("instant_verbs.c"), "libibverbs.so.1"
    flags = "-O2", "-shared", "-fPIC", f"-Wl,-soname,{name}"
    subprocess.run(["cc", *flags, "-o", folder / name, source], check=True)


def settings(nic_count: int, folder: Path) -> dict[str, str]:
    """What gives a process the NICs of the library in `folder`."""
    # Without a matrix, Mooncake looks for its NICs in /dev.
    matrix = folder / "matrix.json"
    matrix.write_text(json.dumps({"cpu:0": [[f"instant{nic}" for nic in range(nic_count)], []]}))
    return {
        "KVFERRY_SAME_HOST": "0",
        "LD_PRELOAD": str(folder / "libibverbs.so.1"),
        "INSTANT_NICS": str(nic_count),
        "MC_CUSTOM_TOPO_JSON": str(matrix),
        "MC_LOG_LEVEL": "ERROR",
        # With its default of 2, Mooncake's threads crowd each other out on a small machine.
        "MC_WORKERS_PER_CTX": "1",
    }


def measure_in(command: list[str], nic_count: int, folder: Path) -> list[float]:
    env, results = settings(nic_count, folder), folder / "results.json"
    command = [*command, __file__, "--measure", str(results)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    require(done.returncode == 0, f"{command} runs\n{done.stderr}")
    return list(json.loads(results.read_text()))


def main(mooncake_python: str, folder: Path) -> None:
    build_library(folder)
    commands = [mooncake_python], [*ONE_CORE, sys.executable]
    print("NICs  blocks     million blocks/s: mooncake  kvferry (range)")
    for nic_count in NIC_COUNTS:
        rounds = [
            [measure_in(command, nic_count, folder) for command in commands]
            for _ in range(ROUND_COUNT)
        ]
        rates = np.array(BLOCK_COUNTS) / np.array(rounds) / 1e6
        for count, (theirs, ours) in zip(BLOCK_COUNTS, rates.T, strict=True):
            medians = f"{np.median(theirs):30.3f}{np.median(ours):9.2f}"
            print(f"{nic_count:4}{count:8}{medians} ({min(ours):.2f} to {max(ours):.2f})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", path]:
            serve(path)
        case ["--measure", path]:
            measure(path)
        case [python] if not python.startswith("-"):
            with tempfile.TemporaryDirectory() as folder:
                main(python, Path(folder))
        case _:
            sys.exit(__doc__)
