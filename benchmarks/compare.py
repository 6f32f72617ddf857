"""Times the same workloads on kvferry and on a rival, which take turns round by round."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path

from container import in_pid_namespace
from namespaces import behind_link, on_server_side
from pair import Pair, start_target
from workloads import MIB, STORE_ROWS, WORKLOADS, require

SECONDS_PER_ROW = 0.5
SETTINGS = {
    # By default Mooncake fails batches of more than about 2,000 blocks.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_LOG_LEVEL": "ERROR",
    "UCX_NET_DEVICES": "lo",
    # Without this, NIXL crashes at exit.
    "UCX_MODULES": "cma",
}
TCP_ONLY = {"KVFERRY_SAME_HOST": "0", "UCX_TLS": "tcp"}


def median_seconds(pair: Pair, verb: str, size: int, count: int) -> float:
    cases = [pair.case(verb, size, count) for _ in range(16)]
    pair.check(cases[-1], size)
    times: list[float] = []
    end = time.perf_counter() + SECONDS_PER_ROW
    while time.perf_counter() < end or len(times) < 3:
        call, start = cases[len(times) % len(cases)].call, time.perf_counter()
        succeeded = call()
        times.append(time.perf_counter() - start)
        require(succeeded, "the transfer succeeds")
    return statistics.median(times)


def measure(kind: str, path: str, place: str) -> None:
    def run(work: Callable[[], dict[str, float]]) -> None:
        Path(path).write_text(json.dumps(in_pid_namespace(work) if place == "apart" else work()))

    if kind == "store":
        # Only now, since NIXL's interpreter has no store.
        import pool
        import store_workloads

        with ExitStack() as stack:
            with on_server_side():
                port, _ = stack.enter_context(pool.start_servers(2048 * MIB))
            run(lambda: store_workloads.measure(port))
    else:
        with on_server_side():
            target = start_target(kind)
        run(lambda: measure_engine(Pair(kind, target)))


def measure_engine(pair: Pair) -> dict[str, float]:
    return {
        f"{verb} {name}": median_seconds(pair, verb, *shape)
        for name, shape in WORKLOADS.items()
        for verb in ("write", "read")
    }


def measure_in(python: str, kind: str, place: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as results:
        command = [python, __file__, "--measure", kind, results.name, place]
        done = subprocess.run(command, env=os.environ | SETTINGS, capture_output=True, text=True)
        require(done.returncode == 0, f"{python} runs\n{done.stderr}")
        return dict(json.load(results))


def show(row: str, seconds: float) -> str:
    size, count = WORKLOADS.get(row.split()[1]) or (STORE_ROWS[row], 1)
    if size * count < MIB:
        return f"{seconds * 1e6:8.1f} us  "
    return f"{size * count / seconds / 1e9:8.2f} GB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", choices=["mooncake", "nixl"])
    parser.add_argument("python", help="an interpreter that has the rival and numpy")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tcp", action="store_true", help="keep both to their path between hosts")
    parser.add_argument("--apart", action="store_true", help="use two pid namespaces, as root")
    parser.add_argument("--link", metavar="RATE", help="use two network namespaces, as in 10gbit")
    parser.add_argument("--store", action="store_true", help="time Mooncake's store API instead")
    parser.add_argument("--json", type=Path, help="also write each row's median speed-up here")
    options = parser.parse_args()
    kinds = ["store"] * 2 if options.store else [options.rival, "mooncake"]
    os.environ.update(TCP_ONLY if options.tcp or options.link else {})
    place = "apart" if options.apart else "together"
    with behind_link(options.link) if options.link else nullcontext():
        rounds = [
            (
                measure_in(options.python, kinds[0], place),
                measure_in(sys.executable, kinds[1], place),
            )
            for _ in range(options.rounds)
        ]
    print(f"{'':13}{options.rival:>13}{'kvferry':>13}  speed-up (range)")
    speed_ups = {}
    for row in rounds[0][0]:
        theirs, ours = (statistics.median(each[side][row] for each in rounds) for side in (0, 1))
        ratios = [rival[row] / kvferry[row] for rival, kvferry in rounds]
        speed_ups[row] = statistics.median(ratios)
        spread = f"{speed_ups[row]:7.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{row:13}{show(row, theirs)}{show(row, ours)}{spread}")
    if options.json:
        options.json.write_text(json.dumps(speed_ups))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main()
