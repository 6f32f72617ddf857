"""Put sessions, and lookups that grant no lease."""

import time

import numpy as np
import pytest

import pools
from peers import KIB, MIB, address, eventually, noise, on_each_path
from pools import holds, join, put
from store_calls import config

INVALID, EXISTS, LEASED, NO_SPACE = -600, -705, -706, -200


def write(store, keys, arrays, offsets):
    starts, sizes = [[address(it)] for it in arrays], [[it.nbytes] for it in arrays]
    return store.batch_put_from_multi_buffer_ranges(keys, starts, sizes, [[it] for it in offsets])


@on_each_path
def test_layers_reach_every_replica_and_keys_end_in_any_grouping(master, start_peer, start_store):
    holders = [start_peer(), start_peer()]
    for holder in holders:
        join(holder, master, 16 * MIB)
    store, data, keys = start_store(master), noise(4 * MIB).reshape(4, 8, -1), list("abcd")
    for pair in keys[:2], keys[2:]:
        assert store.batch_put_session_start(pair, [MIB] * 2, config(replica_num=2)) == [0, 0]
    for layer in reversed(range(8)):
        assert write(store, keys, data[:, layer], [layer * 128 * KIB] * 4) == [128 * KIB] * 4
    assert store.batch_is_exist(keys) == [0] * 4
    assert store.batch_put_session_end(["d", "a"]) == [0, 0]
    assert store.batch_put_session_revoke(["b", "a"]) == [0, INVALID]
    assert store.batch_is_exist(keys) == [1, 0, 0, 1]
    assert store.batch_put_session_end(["c"]) == [0]
    assert store.batch_put_session_start(["a", "b"], [1, 1]) == [EXISTS, 0]
    holders[0].kill()
    assert all(holds(store, keys[at], data[at]) for at in (0, 2, 3))


def test_unwritten_bytes_are_zeros_and_not_an_earlier_value(master, start_store):
    store, part = start_store(master, 4 * MIB), noise(100)
    assert put(store, "secret", noise(4 * MIB)) == store.remove("secret") == 0
    assert store.batch_put_session_start(["k"], [4 * MIB]) == [0]
    assert write(store, ["k"], [part], [MIB]) == [100]
    assert write(store, ["k"], [part], [4 * MIB - 99]) == [INVALID]
    assert store.batch_put_session_end(["k"]) == [0]
    expected = np.zeros(4 * MIB, np.uint8)
    expected[MIB : MIB + 100] = part
    assert holds(store, "k", expected)


def test_space_returns_from_a_revoked_session_and_a_killed_writer(master, start_peer, start_store):
    store, writer = start_store(master, MIB), start_peer()
    join(writer, master)
    assert writer.eval(f"store.batch_put_session_start(['k'], [{MIB}])") == [0]
    assert store.batch_put_session_start(["other"], [MIB]) == [NO_SPACE]
    writer.kill()
    eventually(lambda: store.batch_put_session_start(["k"], [MIB]) == [0])
    assert store.batch_put_session_revoke(["k"]) == [0]
    eventually(lambda: put(store, "other", noise(MIB)) == 0)


def test_idle_session_is_given_up_and_cannot_overwrite_its_successor(start_service, start_store):
    master = start_service(pools.Master, "--put_start_discard_timeout_sec=1")
    store, value = start_store(master, MIB), noise(MIB)
    assert store.batch_put_session_start(["idle"], [MIB]) == [0]
    eventually(lambda: put(store, "next", value) == 0, pause=0.1)
    assert write(store, ["idle"], [noise(MIB, 1)], [0])[0] < 0
    assert store.batch_put_session_end(["idle"])[0] < 0
    assert holds(store, "next", value) and store.is_exist("idle") == 0


def test_revoking_a_session_that_was_given_up_succeeds(start_service, start_store):
    master = start_service(pools.Master, "--put_start_discard_timeout_sec=1")
    store = start_store(master, MIB)
    assert store.batch_put_session_start(["idle"], [MIB]) == [0]
    eventually(lambda: put(store, "next", noise(MIB)) == 0, pause=0.1)
    assert store.batch_put_session_revoke(["idle"]) == [0]


def test_session_that_goes_on_writing_outlasts_the_timeout(start_service, start_store):
    master = start_service(pools.Master, "--put_start_discard_timeout_sec=2")
    store, value = start_store(master, MIB), noise(12 * KIB).reshape(12, -1)
    assert store.batch_put_session_start(["k"], [value.nbytes]) == [0]
    for at, layer in enumerate(value):
        assert write(store, ["k"], [layer], [at * KIB]) == [KIB]
        time.sleep(0.25)
    assert store.batch_put_session_end(["k"]) == [0] and holds(store, "k", value)


def test_ending_one_key_keeps_the_session_of_the_others(start_service, start_store):
    master = start_service(pools.Master, "--put_start_discard_timeout_sec=3")
    store, keys = start_store(master, MIB), list("abcde")
    assert store.batch_put_session_start(keys, [KIB] * 5) == [0] * 5
    for key in keys[1:]:
        time.sleep(0.9)
        assert store.batch_put_session_revoke([key]) == [0]
    assert store.batch_put_session_start(["a"], [KIB]) == [INVALID]
    assert write(store, ["a"], [noise(KIB)], [0]) == [KIB]
    assert store.batch_put_session_end(["a"]) == [0] and holds(store, "a", noise(KIB))


def test_probe_leases_only_what_its_policy_asks_for(store):
    keys = list("abcdef")
    assert store.put_batch(keys[:5], [b"x"] * 5) == 0
    assert store.batch_probe_key(keys) == [1] * 5 + [0] and store.probe_key("a") == 1
    assert store.batch_probe_key(keys, "LastHitOnly", 2) == [1] * 5 + [0]
    assert store.batch_remove(keys[:5]) == [0, 0, LEASED, LEASED, 0]
    with pytest.raises(ValueError, match="policy"):
        store.batch_probe_key(keys, "first")
