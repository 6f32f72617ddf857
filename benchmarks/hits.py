"""The prefix hit ratio of a trace, on whichever `mooncake` this interpreter has."""

import argparse
import json
from pathlib import Path

import numpy as np
from pool import start_pool
from workloads import KIB


def hit_ratio(trace: Path, block_count: int) -> float:
    """Each request looks its blocks up, reads the leading ones that exist, and puts the rest."""
    requests = [json.loads(line)["hash_ids"] for line in trace.read_text().splitlines()]
    size, hits = 16 * KIB, 0
    memory = np.ones((max(map(len, requests)), size), np.uint8)
    starts = [block.ctypes.data for block in memory]
    # An hour plays in less than a minute, so the lease shrinks too.
    with start_pool(block_count * size, "--default_kv_lease_ttl=50") as (store, _):
        for keys in ([str(block) for block in blocks] for blocks in requests):
            found = [*store.batch_is_exist(keys), 0].index(0)
            sizes = store.batch_get_into(keys[:found], starts[:found], [size] * found)
            found = sizes.count(size)
            rest = keys[found:]
            store.batch_put_from(rest, starts[: len(rest)], [size] * len(rest))
            hits += found
    return hits / sum(map(len, requests))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="as for `kvferry replay`")
    parser.add_argument("--blocks", type=int, nargs="+", default=[2000, 4096, 8000, 16000, 50000])
    options = parser.parse_args()
    for count in options.blocks:
        print(f"a pool of {count} blocks: {hit_ratio(options.trace, count):.2%}")


if __name__ == "__main__":
    main()
