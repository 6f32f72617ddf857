"""The VM's four links. This process has the first two NICs, and its peers the others."""

import fcntl
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import kvferry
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


@contextmanager
def switch_changed(change, undoing):
    """Runs `change` for the switch's port to each of the peer's links, and `undoing` afterwards."""

    def run(command):
        for link in THEIRS:
            subprocess.run(command.format(f"port{link}").split(), check=True)

    run(change)
    try:
        yield
    finally:
        run(undoing)


def await_traffic(links, nbytes):
    """Returns a function that waits until `links` have passed `nbytes` from now on."""

    def passed():
        return sum(sent(link) + counter(link, "rx") for link in links)

    before = passed()
    return lambda: eventually(lambda: passed() - before >= nbytes)


def use_every_rail(engine, memory, peer):
    """Rails open in the background."""
    enough, part = np.array([*map(sent, OURS)]) + 64 * KIB, memory[: 64 * KIB]
    eventually(
        lambda: engine.write(peer.name, part, peer.base) and all(enough < [*map(sent, OURS)])
    )


def write_while_losing(links, engine, memory, peer):
    """Returns the slowest path that the bytes took."""
    memory[:] = noise(len(memory))
    for _ in range(10):
        use_every_rail(engine, memory, peer)
        peer.memory[:], begun = 0, await_traffic(links, 64 * KIB)
        with ThreadPoolExecutor() as pool:
            path = pool.submit(engine.write, peer.name, memory, peer.base)
            begun()
            set_links("down", *links)
            was_in_time = not peer.memory[len(memory) * 3 // 4]
        assert np.array_equal(peer.memory, memory)
        if was_in_time:
            return path.result()
        set_links("up", *links)
    raise AssertionError("the transfer was always over too soon")


def once_connected(transfer):
    """In a busy VM, to open the rails can take longer than a short timeout."""
    for _ in range(5):
        with suppress(kvferry.TimedOutError):
            return transfer()
    return transfer()
