"""A client that puts, reads, replaces and removes values, and knows what each read may give."""

import random
import struct
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection

import kvferry

THREAD_COUNT = 2
PINNED_KEY_COUNT = 100
BATCH_LEN = 16
BUFFER_LEN = 1 << 20
VERSION = struct.Struct("Q")


class WrongValue(Exception):
    pass


def value_of(key: str, version: int) -> bytes:
    """From 256 B to 128 KiB. It starts with its version, from which a reader can make it again."""
    rng = random.Random(f"{key}/{version}")
    return VERSION.pack(version) + rng.randbytes(int(2 ** rng.uniform(8, 17)))


def version_in(key: str, value: bytes | None) -> int | None:
    if value is None:
        return None
    version: int = VERSION.unpack_from(value.ljust(VERSION.size))[0]
    if value != value_of(key, version):
        raise WrongValue(f"{key} has bytes that were never put under it")
    return version


class Keys:
    """One thread's keys. A plain key is put once and may be evicted. A pinned key is never evicted,
    and is replaced and removed again and again."""

    def __init__(self, store: kvferry.Store, prefix: str, neighbour: str, seed: int) -> None:
        self.store, self.prefix, self.neighbour = store, prefix, neighbour
        self.rng, self.version, self.plain_count = random.Random(f"{seed}/{prefix}"), 0, 0
        # The versions that each key may have, with None for no value. A call that has failed may
        # have had its effect, and so adds to these.
        self.possible: dict[str, set[int | None]] = {}
        self.counts = Counter[str]()

    def step(self) -> None:
        pinned = f"{self.prefix}/pinned/{self.rng.randrange(PINNED_KEY_COUNT)}"
        match self.rng.randrange(8):
            case 0:
                self.put_plain()
            case 1 | 2:
                self.replace(pinned)
            case 3:
                self.remove(pinned)
            case 4 | 5:
                self.read([pinned])
            case _:
                prefix = self.rng.choice([self.prefix, self.neighbour])
                first = max(0, self.plain_count - int(self.rng.expovariate(1 / 2000)))
                self.read([f"{prefix}/plain/{first + it}" for it in range(BATCH_LEN)])

    def put_plain(self) -> None:
        keys = [f"{self.prefix}/plain/{self.plain_count + it}" for it in range(BATCH_LEN)]
        self.plain_count += BATCH_LEN
        self.possible.update({key: {None, 0} for key in keys})
        results = self.store.put_many(keys, [value_of(key, 0) for key in keys])
        self.possible.update({key: {0} for key, it in zip(keys, results, strict=True) if it})
        self.counts["puts"] += sum(results)

    def replace(self, key: str) -> None:
        self.version += 1
        self.possible.setdefault(key, {None}).add(self.version)
        value, replicas = value_of(key, self.version), self.rng.randint(1, 2)
        self.store.put(key, value, replace=True, pin="hard", replicas=replicas)
        self.possible[key] = {self.version}
        self.counts["puts"] += 1

    def remove(self, key: str) -> None:
        self.possible.setdefault(key, {None}).add(None)
        self.store.remove(key, force=True)
        self.possible[key] = {None}
        self.counts["removals"] += 1

    def read(self, keys: list[str]) -> list[int | None]:
        """A miss passes here, since its holder may be away. `audit` counts what stays away."""
        values = self.store.get_many(keys)
        versions = [version_in(key, value) for key, value in zip(keys, values, strict=True)]
        for key, version in zip(keys, versions, strict=True):
            allowed = self.possible.get(key, {None}) if "/pinned/" in key else {0}
            if version is not None and version not in allowed:
                raise WrongValue(f"{key} has version {version}, and not one of {allowed}")
        self.counts["values checked"] += sum(it is not None for it in values)
        self.counts["bytes checked"] += sum(len(it) for it in values if it)
        return versions

    def audit(self) -> None:
        """Reads every key that may have a value, and counts the values that are gone."""
        keys = list(self.possible)
        for start in range(0, len(keys), 4 * BATCH_LEN):
            batch = keys[start : start + 4 * BATCH_LEN]
            for key, version in zip(batch, self.read(batch), strict=True):
                if None not in self.possible.pop(key) and version is None:
                    self.counts["pinned gone" if "/pinned/" in key else "plain gone"] += 1
                if version is not None:
                    self.possible[key] = {version}


class Transfers:
    """Writes to another client's buffer and reads it back, which shows a write that lands late."""

    def __init__(self, engine: kvferry.Engine, peer: str, address: int) -> None:
        self.engine, self.peer, self.address = engine, peer, address
        self.counts = Counter[str]()

    def step(self) -> None:
        data = random.randbytes(int(BUFFER_LEN ** random.random()))
        back = bytearray(len(data))
        self.engine.write(self.peer, data, self.address, timeout=2)
        self.engine.read(self.peer, back, self.address, timeout=2)
        if back != data:
            raise WrongValue(f"{self.peer} has other bytes than were written last")
        self.counts.update({"transfers": 2, "bytes checked": len(data)})


def repeat(step: Callable[[], None], counts: Counter[str], stop: threading.Event) -> None:
    while not stop.wait(0.002):
        try:
            step()
        except kvferry.Error:
            counts["failed calls"] += 1
            stop.wait(0.05)
        except Exception:
            traceback.print_exc()
            counts["wrong"] += 1


def serve(pipe: Connection, address: str, master: str, neighbour: str, seed: int) -> None:
    """Each round has three messages: start, stop and audit. No call may fail in the audit, which
    is answered with the counts so far."""
    with kvferry.Engine(address) as engine, kvferry.Store(master, engine=engine) as store:
        buffer = engine.allocate(BUFFER_LEN)
        pipe.send((engine.name, kvferry.address_of(buffer)))
        transfers = Transfers(engine, *pipe.recv())
        key_sets = [
            Keys(store, f"{address}/{it}", f"{neighbour}/{it}", seed) for it in range(THREAD_COUNT)
        ]
        workers: list[Keys | Transfers] = [*key_sets, transfers]
        while pipe.recv():
            stop = threading.Event()
            threads = [
                threading.Thread(target=repeat, args=[it.step, it.counts, stop]) for it in workers
            ]
            for thread in threads:
                thread.start()
            pipe.recv()
            stop.set()
            for thread in threads:
                thread.join()
            pipe.send(None)
            pipe.recv()
            for keys in key_sets:
                keys.audit()
            pipe.send(sum((it.counts for it in workers), Counter[str]()))
