"""Calls with generated arguments, whose results must be the same from Mooncake's wheel and ours.

The arguments avoid what `docs/mooncake.md` lists as different, and what crashes Mooncake.
"""

import random
import zlib

import numpy as np

from mooncake.engine import Read, Write
from store_calls import config, described, shown

SLOT_LEN, SLOT_COUNT = 64, 64
# A letter for each argument, and a bracket for each level of list around it.
METHODS = {
    "K V": "put upsert",
    "K V V": "put_parts upsert_parts",
    "[K [V": "put_batch upsert_batch",
    "K S N": "put_from upsert_from",
    "K S S N N": "put_from_with_metadata",
    "[K [S [N": "batch_put_from batch_upsert_from",
    "[K [[S [[N": "batch_put_from_multi_buffers",
    "K": "get get_size get_buffer get_replica_desc is_exist",
    "[K": """get_batch batch_get_buffer batch_is_exist batch_get_replica_desc
        batch_get_session_start batch_get_session_end batch_put_session_revoke""",
    "K D N": "get_into",
    "[K [D [N": "batch_get_into",
    "[K [[D [[N [[O": "batch_get_into_multi_buffer_ranges",
    "[K [N": "batch_put_session_start",
    "[K [[S [[N [[O": "batch_put_from_multi_buffer_ranges",
    "[D [[K [[[O [[[O [[[N": "get_into_ranges",
    "K F": "remove",
    "[K F": "batch_remove",
    "P F": "remove_by_regex",
    "": "health_check",
}


class Arguments:
    """Those of one call. Its lists mostly pair up, and it has no key or destination twice."""

    def __init__(self, rng, source, out):
        self.rng, self.source, self.out = rng, source, out
        self.keys = rng.sample(range(24), 24)
        self.slots = list(range(SLOT_COUNT))
        self.lens, self.is_odd = {}, rng.random() < 0.2
        self.kinds = {
            "K": lambda: f"key-{self.keys.pop()}",
            "V": lambda: rng.randbytes(rng.choice([0, 1, 8, 8, 16, 16])),
            "S": lambda: self.source + rng.randrange(200),
            "D": lambda: self.out + SLOT_LEN * self.slots.pop(),
            "N": lambda: rng.choice([1, 4, 8, 16]),
            "O": lambda: rng.choice([0, 0, 4, 15, 40]),
            "F": lambda: True,
            "P": lambda: rng.choice(["-1$", "y-2.", "(", "[3-5]$", "y-(?=1)", "^$"]),
        }

    def make(self, kind, place=()):
        rng = self.rng
        if kind[0] == "[":
            count = self.lens.setdefault(place, rng.randint(1, 3))
            count += self.is_odd and rng.random() < 0.2
            return [self.make(kind[1:], (*place, at)) for at in range(count)]
        return self.kinds[kind]()


def plain(name, result):
    if name.endswith("get_buffer"):
        return [shown(it) for it in result] if "batch" in name else shown(result)
    if name.endswith("replica_desc"):
        return sorted(result) if "batch" in name else described(result)
    return result


def run(store, seed, count):
    """Each call as text, and what it returned and wrote."""
    rng, results = random.Random(seed), []
    source, out = np.arange(256, dtype=np.uint8), np.zeros(SLOT_LEN * SLOT_COUNT, np.uint8)
    assert [store.register_buffer(it.ctypes.data, it.nbytes) for it in (source, out)] == [0, 0]
    methods = [(name, kinds.split()) for kinds, names in METHODS.items() for name in names.split()]
    for _ in range(count):
        name, kinds = rng.choice(methods)
        maker = Arguments(rng, source.ctypes.data, out.ctypes.data)
        arguments = [maker.make(kind) for kind in kinds]
        if name == "get_into_ranges":
            # Ranges of one buffer must not overlap, or their order would count.
            arguments[2] = [
                [[16 * (4 * key + at) for at in range(len(row))] for key, row in enumerate(rows)]
                for rows in arguments[2]
            ]
            arguments[0] = [out.ctypes.data + 512 * at for at in range(len(arguments[0]))]
        if name in ("put", "upsert", "put_from", "put_batch") and rng.random() < 0.2:
            arguments.append(config(replica_num=rng.choice([0, 1, 2])))
        out[:] = 0
        result = plain(name, getattr(store, name)(*arguments))
        text = [it for it, kind in zip(arguments, kinds, strict=False) if kind[-1] not in "SD"]
        results.append((f"{name}{text}", repr(result), out.tobytes().strip(b"\0").hex()))
        # Sessions last for one call of ranges, as the two differ in what one key may do at once.
        follow_session(store, rng, name, arguments, results, source, out)
    for buffer in source, out:
        store.unregister_buffer(buffer.ctypes.data)
    return results


def follow_session(store, rng, name, arguments, results, source, out):
    if not name.endswith("session_start"):
        return
    keys, maker = arguments[0], Arguments(rng, source.ctypes.data, out.ctypes.data)
    maker.lens[()] = len(keys)
    if "put" in name:
        ranges = [maker.make(kind) for kind in ("[[S", "[[N", "[[O")]
        moved = store.batch_put_from_multi_buffer_ranges(keys, *ranges)
        # Mooncake leaves what was never written as it was.
        sizes = arguments[1][: len(keys)]
        whole = [[source.ctypes.data]] * len(sizes), [[it] for it in sizes], [[0]] * len(sizes)
        moved += store.batch_put_from_multi_buffer_ranges(keys, *whole)
        ended = rng.choice([store.batch_put_session_end, store.batch_put_session_revoke])(keys)
    else:
        ranges = [maker.make(kind) for kind in ("[[D", "[[N", "[[O")]
        moved = store.batch_get_into_multi_buffer_ranges(keys, *ranges)
        ended = store.batch_get_session_end(keys)
    results.append((f"ranges{[keys, *ranges[1:]]}", repr((moved, ended)), ""))


ENGINE_METHODS = {
    "T L R N": "transfer_sync_read transfer_sync_write transfer_submit_write",
    "T L R N C": "transfer_sync",
    "T [L [R [N": """batch_transfer_sync_read batch_transfer_sync_write batch_transfer_async_read
        batch_transfer_async_write""",
    "T [L [R [N C": "batch_transfer_sync batch_transfer_async",
    "S N": "register_memory",
    "[S [N": "batch_register_memory",
    "N": "allocate_managed_buffer",
    "L N": "read_bytes_from_buffer",
    "L V": "write_bytes_to_buffer",
    "T": "send_probe",
    "": "get_notifies",
}


def run_engine(engine, base, peer, peer_base, seed, count):
    """As `run`, for an engine that has registered memory at `base`, and its peer."""
    rng, results, spare = random.Random(seed), [], np.zeros(1 << 16, np.uint8)
    memory_len = SLOT_LEN * SLOT_COUNT
    methods = [
        (it, kinds.split()) for kinds, names in ENGINE_METHODS.items() for it in names.split()
    ]
    for _ in range(count):
        name, kinds = rng.choice(methods)
        here, there, others = (
            iter(rng.sample(range(start, start + memory_len, SLOT_LEN), SLOT_COUNT))
            for start in (base, peer_base, spare.ctypes.data)
        )
        maker = Arguments(rng, 0, 0)
        maker.kinds |= {"L": here.__next__, "R": there.__next__, "S": others.__next__}
        maker.kinds |= {"T": lambda: peer, "C": lambda: rng.choice([Read, Write])}
        # Mooncake reads past the end of a shorter list here.
        maker.is_odd &= name != "batch_register_memory"
        arguments = [maker.make(kind) for kind in kinds]
        if name == "write_bytes_to_buffer":
            arguments.append(len(arguments[1]))
        result = follow_call(engine, name, arguments, getattr(engine, name)(*arguments))
        digest = zlib.crc32(engine.read_bytes_from_buffer(base, memory_len))
        results.append((f"{name}{[np.size(it) for it in arguments]}", repr(result), digest))
    return results


def follow_call(engine, name, arguments, result):
    """Ends what the call has begun, and gives a result that has no address or batch id."""
    if "async" in name:
        return result and engine.get_batch_transfer_status([result])
    if name == "transfer_submit_write":
        return next(filter(None, (engine.transfer_check_status(result) for _ in range(10**7))))
    if "register" in name:
        return result, getattr(engine, name.replace("register", "unregister"))(arguments[0])
    if name == "allocate_managed_buffer":
        return result > 0, engine.free_managed_buffer(result, arguments[0])
    return result
