"""Pools whose holders have disks."""

import subprocess
from contextlib import contextmanager

import kvferry
from peers import KIB, eventually, noise
from pools import Node


class DiskNode(Node):
    """It has 4 MiB of memory, and its disk is `disk` or else a folder of its own."""

    def __init__(self, folder, master, *flags, disk=None):
        self.disk = disk or folder / "disk"
        super().__init__(folder, master, "--global_segment_size=4MB", "--disk", self.disk, *flags)

    def file(self, extension, number=0):
        return self.disk / f"kvferry-{number}.{extension}"


def values(count, nbytes=64 * KIB, prefix="key"):
    """Keys, each with a value of its own."""
    base = noise(nbytes + count, len(prefix)).tobytes()
    return {f"{prefix}{number}": base[number : number + nbytes] for number in range(count)}


def put_all(store, objects, **options):
    assert all(store.put_many(list(objects), list(objects.values()), **options))


def readable(store, objects):
    """The keys that can be read. Any of them that has another value fails the test."""
    found = set()
    for key, value in objects.items():
        try:
            back = store.get(key)
        except kvferry.Error:
            continue
        assert back in (None, value), key
        found.update([key] if back else [])
    return found


def figure(master, name):
    return master.metrics()[f"master_{name}"]


def wait_until_written(master):
    eventually(lambda: figure(master, "disk_unwritten_bytes") == 0, pause=0.02)


@contextmanager
def mounted(path, kind, *options):
    path.mkdir()
    subprocess.run(["mount", "-t", kind, *options, kind, path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
