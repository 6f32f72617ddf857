"""What the tests of the NPUs' own links have in common."""

from devices import HARDWARE
from peers import KIB, MIB

# What each probe copies between an NPU and its host.
PROBE_LEN = 128


def assert_nothing_staged(ends):
    for counts in [] if HARDWARE else (end.counts() for end in ends):
        assert counts["staged_bytes"] == PROBE_LEN * counts["connections"]


def join_pool(end, master, segment_len, devices=""):
    """Gives `end` a `store` on its engine, as vLLM-Ascend does."""
    end.run(f"""
        from mooncake.store import MooncakeDistributedStore
        store = MooncakeDistributedStore()
        settings = "P2PHANDSHAKE", {segment_len}, {MIB}, protocol, {devices!r}, {master.address!r}
        assert store.setup({end.name!r}, *settings, engine.get_engine()) == 0
    """)


def parts_of(end, key_count):
    """The starts and lengths of each key's blocks: 64 KiB in each of 8 layers."""
    size = 64 * KIB
    starts = [
        [end.device + layer * MIB + at * size for layer in range(8)] for at in range(key_count)
    ]
    return starts, [[size] * 8] * key_count
