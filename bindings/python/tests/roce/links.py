"""The VM's four links. This process has the first two NICs, and its peers the others."""

import fcntl
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from peers import KIB, eventually, noise

OURS, THEIRS = (0, 1), (2, 3)
SIOCSIFFLAGS, IFF_UP, IFF_MULTICAST = 0x8914, 0x1, 0x1000


def nics(links):
    return ",".join(f"rxe{link}" for link in links)


def counter(link, direction):
    return int(Path(f"/sys/class/net/roce{link}/statistics/{direction}_bytes").read_text())


def sent(link):
    return counter(link, "tx")


@contextmanager
def carried(nbytes, links, each=0):
    """Checks that `links` send `nbytes` meanwhile, and at least `each` each. TCP uses loopback."""
    before = [sent(link) for link in links]
    yield
    counts = [sent(link) - count for link, count in zip(links, before, strict=True)]
    assert sum(counts) >= nbytes and min(counts) >= each, counts


def set_links(state, *links):
    # A transfer could be over before `ip` has started.
    flags = IFF_MULTICAST | (IFF_UP if state == "up" else 0)
    with socket.socket() as handle:
        for link in links:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"roce%d" % link, flags))
    for link in links if state == "up" else []:
        port = Path(f"/sys/class/infiniband/rxe{link}/ports/1")
        eventually(lambda port=port: "ACTIVE" in (port / "state").read_text())


def await_traffic(links, nbytes):
    """Returns a function that waits until each of `links` has passed `nbytes` from now on."""

    def passed():
        return np.array([sent(link) + counter(link, "rx") for link in links])

    before = passed()
    return lambda: eventually(lambda: (passed() - before).min() >= nbytes)


def write_while_losing(links, engine, memory, peer):
    """Returns the slowest path that the bytes took."""
    # Rails open in the background.
    enough, part = np.array([sent(link) for link in OURS]) + 64 * KIB, memory[: 64 * KIB]
    eventually(
        lambda: engine.write(peer.name, part, peer.base) and all(enough < [*map(sent, OURS)])
    )
    memory[:], peer.memory[:] = noise(len(memory)), 0
    begun = await_traffic(links, 64 * KIB)
    with ThreadPoolExecutor() as pool:
        path = pool.submit(engine.write, peer.name, memory, peer.base)
        begun()
        assert not peer.memory[-1], "the transfer was over too soon"
        set_links("down", *links)
    assert np.array_equal(peer.memory, memory)
    return path.result()
