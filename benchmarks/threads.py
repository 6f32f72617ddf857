"""The total throughput of ten Python threads that share an engine, beside that of one."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from pair import Case, Pair, start_target
from workloads import WORKLOADS, require

THREAD_COUNT = 10
ROUND_COUNT = 7
SECONDS_PER_ROUND = 0.5


def calls_per_second(cases: list[Case], thread_count: int) -> float:
    start, turns = time.perf_counter(), itertools.count()

    def work(_: int) -> None:
        while time.perf_counter() < start + SECONDS_PER_ROUND:
            require(cases[next(turns) % len(cases)].call(), "the transfer succeeds")

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(work, range(thread_count)))
    return next(turns) / (time.perf_counter() - start)


def main() -> None:
    pair = Pair("mooncake", start_target("mooncake"))
    print(f"{'':13}{'1 thread':>13}{f'{THREAD_COUNT} threads':>13}  ratio")
    for (name, (size, count)), verb in itertools.product(WORKLOADS.items(), ("write", "read")):
        cases = [pair.case(verb, size, count) for _ in range(32)]
        rounds = [
            (calls_per_second(cases, 1), calls_per_second(cases, THREAD_COUNT))
            for _ in range(ROUND_COUNT)
        ]
        pair.check(cases[0], size)
        one, many = (
            statistics.median(side) * size * count / 1e9 for side in zip(*rounds, strict=True)
        )
        ratio = statistics.median(shared / alone for alone, shared in rounds)
        print(f"{f'{verb} {name}':13}{one:8.2f} GB/s{many:8.2f} GB/s{ratio:7.2f}")


if __name__ == "__main__":
    main()
