"""Calls whose results must be the same from Mooncake's wheel and from ours."""

import numpy as np

import mooncake.store

MIB = 1 << 20


def config(**settings):
    made = mooncake.store.ReplicateConfig()
    for name, value in settings.items():
        setattr(made, name, value)
    return made


def shown(handle):
    return handle and (handle.size(), len(handle), memoryview(handle).format, bytes(handle))


def described(replicas):
    return [
        (int(it.status), it.is_memory_replica(), it.get_memory_descriptor().buffer_descriptor.size)
        for it in replicas
    ]


# One expression on each line. `a` is where the bytes 0, 1, 2... are, and `b` where `out` is.
CALLS = """
s.register_buffer(a, 256), s.register_buffer(a, 256), s.register_buffer(a + 8, 8)
s.register_buffer(b, 0), s.register_buffer(b, 256), s.unregister_buffer(a + 8)
s.health_check(), 12300 <= int(s.get_hostname().split(":")[1]) <= 14300
s.put("k", b"first"), s.put("k", b"another"), s.get("k"), s.get_size("k"), s.is_exist("k")
s.put(b"bytes\\0", bytearray(b"x")), s.get("bytes\\0"), s.put("k" * 100_000, b"y")
s.get("no"), s.get_size("no"), s.remove("no"), s.is_exist("no"), s.get_into("no", b, 8)
s.get_buffer("no"), s.get_replica_desc("no"), s.is_exist(""), s.put("", b"x")
s.put("e", b""), s.upsert("e", b""), s.put_from("e", a, 0), s.put_parts("e", b""), s.is_exist("e")
s.batch_put_from(["e", "f"], [a, a], [0, 4]), s.batch_is_exist(["e", "f"])
s.put("text", "no buffer")
s.put("none", b"x", None)
s.put_parts("parts", b"ab", b"", b"c"), s.get("parts"), shown(s.get_buffer("parts"))
s.put_batch(["p", "q"], [b"1", b"22"]), s.get_batch(["p", "no", "q"])
s.put_batch(["r"], []), s.put_batch(["r", "s"], [b"1", b""]), s.is_exist("r"), s.put_batch([], [])
[shown(each) for each in s.batch_get_buffer(["q", "no"])]
s.put_from("from", np.uint64(a), np.int32(10)), s.get_into("from", b, 256), s.get_into("from", b, 9)
s.put_from_with_metadata("meta", a, a + 100, 2, 3), s.get("meta")
s.batch_put_from(("t", "u"), np.array([a, a + 4]), [4, 5]), s.batch_get_into(["u"], [b], [99])
s.batch_put_from(["v", "w"], [a], [4, 5]), s.batch_get_into(["t", "u"], [b, b], [4])
s.batch_put_from([], [], []), s.batch_get_into([], [], []), s.batch_is_exist([])
s.batch_put_from_multi_buffers(["m", "m"], [[a + 9, a], [a]], [[2, 3], [1]]), s.get("m")
s.batch_get_into_multi_buffers(["m", "no"], [[b + 7, b], [b]], [[1, 4], [1]], True)
s.batch_get_into_multi_buffers(keys=["m"], all_buffer_ptrs=[[b]], all_sizes=[[4]])
s.batch_put_from_multi_buffers(["x", "y"], [[a], [a, a]], [[1], [1]]), s.is_exist("x")
s.put("big", bytes(17 * MIB)), s.put_from("big", big, 17 * MIB), s.get("big"), s.get_buffer("big")
s.put_from("huge", big, 65 * MIB), s.get_size("big"), s.remove("big"), s.remove("big", force=True)
s.put_from("9", big, 9 * MIB), [each and len(each) for each in s.batch_get_buffer(["9", "9", "q"])]
s.put("r0", b"x", config(replica_num=0)), s.put("r3", b"x", config(replica_num=3))
described(s.get_replica_desc("r3")), list(s.batch_get_replica_desc(["no", "k"]))
s.put("n", b"x", config(preferred_segment="unknown", data_type=ObjectDataType.KVCACHE))
s.put("node", b"x", config(prefer_alloc_in_same_node=True))
s.batch_put_from_multi_buffers(["node"], [[a]], [[1]], config(prefer_alloc_in_same_node=True))
s.batch_put_from(["g", "h"], [a, a], [1, 1], config(group_ids=["one"]))
s.batch_put_from(["g", "h"], [a, a], [1, 1], config(group_ids=["one", ""]))
s.put("ttl", b"x", config(soft_pin_ttl_ms=5)), hasattr(ReplicateConfig, "group_ids")
s.put("ttl", b"x", config(soft_pin_action=SoftPinAction.ENABLE, soft_pin_ttl_ms=10**9))
s.put("ttl", b"x", config(soft_pin_action=SoftPinAction.ENABLE, soft_pin_ttl_ms=10**4))
config(soft_pin_ttl_ms=-1)
config(preferred_segments="abc")
config(soft_pin_action=7)
s.put("hard", b"x", config(with_hard_pin=True)), s.remove("hard")
s.upsert("k", b"a longer one"), s.get("k"), s.upsert_parts("k", b"a", b"b"), s.get("k")
s.upsert_from("k", a, 3), s.batch_upsert_from(["k", "up"], [a + 1, a], [2, 1]), s.get("k")
s.upsert_batch(["k", "up"], [b"3", b"4"]), s.get_batch(["k", "up"])
s.get_into_ranges([b], [["from", "no"]], [[[0, 9], [0]]], [[[7, 8], [0]]], [[[2, 3], [1]]])
s.batch_get_into_multi_buffer_ranges(["from"], [[b]], [[1]], [[0]])
s.get_into_ranges([b], [["from"]], [[[255]]], [[[0]]], [[[2]]])
s.batch_get_session_start([b"from", "no"])
s.batch_get_into_multi_buffer_ranges(["from"], [[b, b + 8]], [[2, 3]], [[8, 1]])
s.batch_get_into_multi_buffer_ranges(["from"], [[b]], [[3]], [[8]])
s.batch_get_session_end(["from"])
s.get_into_ranges([b], [["from", "k"]], [[[0]]], [[[0]]], [[[1]]])
s.get_into_ranges([b, b], [["from"]], [[[0, 1]]], [[[0, 1]]], [[[1, 1]]])
s.get_into_ranges([b], [["from", "from"]], [[[0, 1], [4]]], [[[0], [1]]], [[[1, 1], [1]]])
s.batch_put_session_start(["ps", "pt", "k", "pz"], [4, 2, 1, 0]), s.is_exist("ps"), s.get("ps")
s.batch_put_session_start(["ps"], [4]), s.batch_put_session_start(["pu", "pv"], [4])
s.batch_put_from_multi_buffer_ranges(["ps", "no"], [[a + 5, a], [a]], [[3, 1], [1]], [[1, 0], [0]])
s.batch_put_from_multi_buffer_ranges(["pt", "ps"], [[a], [a]], [[2], [1, 1]], [[1], [0]])
s.batch_put_session_end(["ps", "no"]), s.batch_put_session_end(["ps"]), s.get("ps")
s.batch_put_session_revoke(["pt", "ps"]), s.is_exist("pt"), s.batch_put_session_end(["pt"])
s.put("clear", b"x"), s.batch_replica_clear(["clear"], "other"), s.alloc_from_mem_pool(8)
s.batch_replica_clear(["clear", "no", ""]), s.is_exist("clear")
s.put("clear2", b"x"), s.batch_replica_clear(["clear2"], s.get_hostname()), s.is_exist("clear2")
s.mount_segment("/absent", MIB), s.unmount_segment(["x"]), s.unmount_segment([])
s.allocate_and_mount_segment(0), s.unmount_and_free_segment(["x"])
s.put("re-1", b"x"), s.put("a re-2", b"x"), s.put("re-3", b"x"), s.is_exist("re-3")
s.remove_by_regex("re-[0-9]"), s.remove_by_regex("("), s.remove_by_regex("^re-", force=True)
s.put("gone", b"x"), s.batch_remove(["gone", "no", "f"]), s.remove_all(force=True) > 9, s.get("k")
s.close(), s.close(), s.health_check(), s.get("k")
"""


def run(store):
    source, out, big = np.arange(256, dtype=np.uint8), np.zeros(256, np.uint8), np.ones(9 * MIB)
    names = {"s": store, "a": source.ctypes.data, "b": out.ctypes.data, "big": big.ctypes.data}
    results = {}
    for line in CALLS.strip().splitlines():
        try:
            results[line] = repr(eval(line, vars(mooncake.store) | globals() | names))
        except TypeError:
            results[line] = "TypeError"
        results[line] += f" {out[:12].tolist()}"
        out[:] = 0
    return results
