"""The cache outlives its holders and its master."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import kvferry
import pools
from peers import HOST, KIB, MIB, eventually, noise, on_each_path, over_tcp
from pools import holds, join, put

VALUES = {f"key{number}": noise(64 * KIB, number) for number in range(8)}
# A put survives a crash of the master that comes this much later.
RECORDING_SECONDS = 1


def fill(store, **settings):
    assert not any(put(store, key, value, **settings) for key, value in VALUES.items())


def is_whole(store):
    return all(holds(store, key, value) for key, value in VALUES.items())


def value_or_none(store, key):
    with suppress(kvferry.Error):
        return store.get(key)


@on_each_path
def test_replicas_of_a_killed_holder_are_rebuilt(master, start_peer, start_store):
    holders, store = [start_peer() for _ in range(3)], start_store(master)
    names = [join(holder, master, MIB) for holder in holders]
    fill(store, replica_num=2, preferred_segments=names[:2])
    holders[0].kill()
    assert is_whole(store)
    eventually(lambda: master.metrics()["master_rebuilt_replicas_total"] == len(VALUES))
    holders[1].kill()
    assert is_whole(store)
    eventually(lambda: master.metrics()["master_under_replicated_keys"] == len(VALUES))


@over_tcp
def test_put_goes_around_a_frozen_holder_whose_values_return(master, start_peer, start_store):
    holders, store, value = [start_peer(), start_peer()], start_store(master), noise(KIB)
    names = [join(holder, master, MIB) for holder in holders]
    fill(store, preferred_segment=names[0])
    holders[0].freeze()
    assert put(store, "new", value, preferred_segment=names[0]) == 0
    assert store.batch_is_exist(["key0", "new"]) == [-800, 1]
    holders[0].thaw()
    eventually(lambda: master.segments() == names)
    assert is_whole(store) and holds(store, "new", value)


@on_each_path
def test_restarted_master_has_the_values_and_pins(master, peer, start_store):
    name, store, value = join(peer, master, MIB), start_store(master), noise(64 * KIB)
    fill(store, with_hard_pin=True)
    assert put(store, "soft", value, with_soft_pin=True) == store.put("removed", b"old") == 0
    assert store.put("replaced", b"old") == 0
    time.sleep(RECORDING_SECONDS)
    assert store.remove("removed") == store.upsert("replaced", b"new") == 0
    master.kill()
    master.start()
    eventually(lambda: master.segments() == [name])
    assert store.is_exist("removed") == 0 and store.get("replaced") in (b"new", b"")
    assert [put(store, f"later{number}", value) for number in range(50)] == [0] * 50
    assert is_whole(store) and holds(store, "soft", value)


@pytest.mark.parametrize("is_given_up", [False, True])
def test_holder_that_is_frozen_over_a_restart_brings_back_no_removed_value(
    start_service, start_peer, start_store, is_given_up
):
    master = start_service(pools.Master, f"--client_ttl={2 if is_given_up else 60}")
    holders, store = [start_peer(), start_peer()], start_store(master)
    names = [join(holder, master, MIB) for holder in holders]
    fill(store, replica_num=2)
    time.sleep(RECORDING_SECONDS)
    holders[0].freeze()
    master.kill()
    master.start()
    eventually(lambda: master.segments() == names[1:])
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(store.remove, "key0", True)
        time.sleep(0.5)
        assert not removal.done() and holds(store, "key1", VALUES["key1"])
        assert not is_given_up or removal.result() == 0
        holders[0].thaw()
        assert removal.result() == 0
    eventually(lambda: len(master.segments()) == 2)
    assert store.batch_is_exist(["key0", "key1"]) == [0, 1]


def test_calls_do_not_wait_for_a_master_that_is_known_to_be_down(master, start_engine):
    with kvferry.Store(master.address, segment=MIB, engine=start_engine(HOST, timeout=1)) as store:
        store.put("k", b"value")
        master.freeze()
        deadline = time.monotonic() + 20
        for _ in range(100):
            with pytest.raises(kvferry.TimedOutError, match=master.address):
                store.exists("k")
            assert time.monotonic() < deadline
        master.thaw()
        eventually(lambda: value_or_none(store, "k") == b"value")


def test_outage_does_not_flood_the_log(master, store, capfd):
    master.kill()
    assert {store.is_exist("k") for _ in range(500)} == {-900}
    assert 0 < capfd.readouterr().err.count("ERROR") < 50


def test_leaders_that_end_die_and_freeze_are_replaced(start_service, start_store):
    cluster = pools.Elected(start_service)
    first = cluster.leader()
    [second] = set(cluster.masters) - {first}
    start_service(pools.Node, cluster)
    store = start_store(cluster)
    fill(store)
    time.sleep(RECORDING_SECONDS)
    assert not second.leads() and second.metrics()["master_is_leader"] == 0
    assert json.loads(second.text("/health"))["leader_address"] == first.address

    first.process.terminate()
    assert first.process.wait() == 0
    eventually(lambda: second.leads() and is_whole(store), pause=0.1)
    first.start()
    second.kill()
    eventually(lambda: first.leads() and is_whole(store), pause=0.1)

    second.start()
    bystander = start_store(cluster)
    first.freeze()
    eventually(lambda: second.leads() and is_whole(store), pause=0.1)
    assert store.remove("key0", True) == 0
    first.thaw()
    # Its connection is still that to the deposed leader.
    assert bystander.batch_is_exist(["key0", "key1"]) == [0, 1] and not first.leads()


def test_clusters_share_an_etcd(start_service, monkeypatch):
    cluster = pools.Elected(start_service, count=1)
    other = start_service(pools.Master, *cluster.masters[0].flags, "--cluster_id=other")
    with kvferry.Store(cluster.address, segment=MIB):
        monkeypatch.setenv("MC_STORE_CLUSTER_ID", "other")
        with kvferry.Store(cluster.address):
            assert (len(cluster.segments()), other.segments(), other.leads()) == (1, [], True)
