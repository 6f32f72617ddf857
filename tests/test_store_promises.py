"""The store gives exactly the bytes that were put, or an error, whoever is frozen or killed."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvferry
import pools
from peers import HOST, KIB, MIB, address, eventually, noise, on_each_path, over_tcp
from pools import holds, join, put

LEN = 64 * MIB
HASTY = "--default_kv_lease_ttl=1s", "--put_start_discard_timeout_sec=1"


@pytest.fixture
def hasty(start_service):
    return start_service(pools.Master, *HASTY)


@pytest.fixture
def holder(hasty, engine):
    """It has room for one object, and its engine shows when bytes move."""
    with kvferry.Store(hasty.address, segment=LEN, engine=engine) as store:
        yield store


def freeze_during(call, peer, engine, master):
    """Starts `call` in `peer` again and again, until it is frozen with the call's bytes moving."""
    for _ in range(50):
        before = engine.stats()
        peer.start(f"store.remove('w'); result = store.{call}")
        eventually(lambda before=before: engine.stats() != before, pause=0)
        peer.freeze()
        moved = sum(vars(engine.stats()).values()) - sum(vars(before).values())
        if moved < LEN // 2 and master.metrics()["master_operations"]:
            return
        peer.thaw()
        peer.result()
    pytest.fail("the peer never froze in mid-call")


def has_room(holder, value):
    return holder.put_many(["new"], [value], replace=True) == [True]


@over_tcp
def test_frozen_writer_is_cut_off_and_spoils_nothing(hasty, holder, engine, peer):
    join(peer, hasty)
    freeze_during(f"put_from('w', base, {LEN})", peer, engine, hasty)
    value = noise(LEN)
    eventually(lambda: has_room(holder, value))
    peer.thaw()
    assert peer.result() == -800
    assert holder.get("new") == value.tobytes() and not holder.exists("w")


@pytest.mark.parametrize("ending", ["thaw", "kill"])
def test_frozen_writer_on_shared_memory_keeps_its_room(hasty, holder, engine, peer, ending):
    join(peer, hasty)
    value = noise(LEN)
    for revoked_count in range(20):
        freeze_during(f"put_from('w', base, {LEN})", peer, engine, hasty)
        eventually(lambda n=revoked_count: hasty.metrics()["master_put_revoke_requests_total"] > n)
        time.sleep(0.3)
        if not has_room(holder, value):
            break
        # It froze between two copies, so it could be cut off.
        peer.thaw()
        assert peer.result() == -800 and holder.get("new") == value.tobytes()
    else:
        pytest.fail("the writer never froze in a copy")
    getattr(peer, ending)()
    eventually(lambda: has_room(holder, value))
    assert ending == "kill" or peer.result() == -800
    assert holder.get("new") == value.tobytes()


def test_holder_serves_a_new_master_while_a_writer_is_frozen_in_a_copy(master, engine, peer):
    join(peer, master)
    with kvferry.Store(master.address, segment=LEN + MIB, engine=engine) as holder:
        holder.put("old", b"value", pin="hard")
        for number in range(20):
            freeze_during(f"put_from('w', base, {LEN})", peer, engine, master)
            master.kill()
            master.start()
            assert holder.get("old") == b"value"
            is_in_a_copy = holder.put_many([str(number)], [b"x"]) == [False]
            peer.thaw()
            peer.result()
            if is_in_a_copy:
                break
        else:
            pytest.fail("the peer never froze in a copy")
        eventually(lambda: holder.put_many(["new"], [b"x"]) == [True])


@on_each_path
def test_reader_frozen_past_its_lease_gets_no_recycled_bytes(hasty, holder, engine, peer):
    join(peer, hasty)
    holder.put("old", noise(LEN))
    freeze_during(f"get_into('old', base, {LEN})", peer, engine, hasty)
    eventually(lambda: has_room(holder, np.full(LEN, 255, np.uint8)))
    peer.thaw()
    assert peer.result() == -707


RACER = """
    import random, time, zlib
    rng, end, counts = random.Random({seed}), time.monotonic() + 3, dict(hits=0, puts=0)
    while time.monotonic() < end:
        key, draw = f"key{{rng.randrange(40)}}", rng.random()
        if draw < 0.4:
            body = key.encode().ljust(8) + rng.randbytes(61) * rng.choice([1, 99, 9_999, 29_999])
            call = store.put if draw < 0.3 else store.upsert
            counts["puts"] += call(key, body + zlib.crc32(body).to_bytes(4, "big")) == 0
        elif draw < 0.5:
            store.remove(key, True) if draw < 0.45 else store.is_exist(key)
        elif value := store.get(key):
            assert value[:8] == key.encode().ljust(8)
            assert zlib.crc32(value[:-4]).to_bytes(4, "big") == value[-4:]
            counts["hits"] += 1
    result = counts
"""


@on_each_path
def test_readers_writers_and_eviction_race(start_service, start_peer, start_store):
    flags = "--default_kv_lease_ttl=20", "--put_start_discard_timeout_sec=20ms"
    master, racers = start_service(pools.Master, *flags), [start_peer() for _ in range(3)]
    store, rng = start_store(master, 4 * MIB), random.Random(0)
    for seed, racer in enumerate(racers):
        join(racer, master, 4 * MIB * (seed == 0))
    for seed, racer in enumerate(racers):
        racer.start(RACER.format(seed=seed))
    for _ in range(20):
        (racer := rng.choice(racers)).freeze()
        time.sleep(0.12)
        racer.thaw()
    for racer in racers:
        assert min(racer.result().values()) > 10
    assert master.metrics()["master_evicted_key_count"] > 10
    store.remove_all(force=True)
    eventually(lambda: master.metrics()["master_allocated_bytes"] == 0)


def test_full_pool_takes_puts_and_keeps_its_promises(store):
    value = noise(MIB)
    assert [put(store, f"old{n}", value) for n in range(100)] == [0] * 100
    assert store.batch_is_exist([f"old{n}" for n in range(88)]) == [0] * 36 + [1] * 52
    assert [put(store, f"new{n}", value) for n in range(100)] == [0] * 100
    assert all(holds(store, f"old{n}", value) for n in range(36, 88))
    pinned = [put(store, f"hard{n}", value, with_hard_pin=True) for n in range(13)]
    assert pinned == [0] * 12 + [-200]


def test_soft_pin_keeps_its_old_spelling(store):
    value = noise(MIB)
    assert put(store, "pinned", value, with_soft_pin=True) == 0
    assert [put(store, str(n), value) for n in range(100)] == [0] * 100
    assert store.batch_is_exist(["pinned", "0"]) == [1, 0]


def test_object_over_4_gib(master, start_store):
    part, count = noise(LEN), 65
    store, numbers = start_store(master, count * (LEN + 8)), np.arange(count, dtype=np.uint64)

    def parts(numbers, part):
        starts = [each for n in range(count) for each in (address(numbers) + 8 * n, address(part))]
        return starts, [8, LEN] * count

    assert store.batch_put_from_ascend("k", *parts(numbers, part)) == [0]
    backs = np.zeros_like(numbers), np.zeros_like(part)
    assert store.batch_get_into_ascend("k", *parts(*backs)) == [count * (LEN + 8)]
    assert np.array_equal(backs[0], numbers) and np.array_equal(backs[1], part)


@over_tcp
def test_read_moves_to_the_replica_that_answers(
    start_service, start_peer, start_store, monkeypatch
):
    flags = "--default_kv_lease_ttl=3s", "--put_start_discard_timeout_sec=3"
    master = start_service(pools.Master, *flags, "--client_ttl=60")
    holders, value = [start_peer(), start_peer()], noise(KIB)
    names = [join(holder, master, MIB) for holder in holders]
    store = start_store(master)
    monkeypatch.setenv("KVFERRY_TIMEOUT", "0.5")
    impatient = start_store(master)
    assert put(store, "both", value, replica_num=2, preferred_segments=names) == 0
    assert put(store, "one", value, preferred_segment=names[0]) == 0
    holders[0].freeze()
    assert holds(store, "both", value)
    assert impatient.get_into("one", address(noise(KIB)), KIB) == -800
    assert put(store, "late", value, replica_num=2) == 0
    assert len(store.get_replica_desc("late")) == 1
    holders[0].kill()
    eventually(lambda: store.batch_is_exist(["one", "both", "late"]) == [0, 1, 1])


def test_silent_holder_is_given_up_and_rejoins_with_its_objects(start_service, peer, start_store):
    master = start_service(pools.Master, "--client_ttl=0.6")
    name, store = join(peer, master, MIB), start_store(master)
    assert store.put("k", b"old") == 0
    master.freeze()
    time.sleep(1)
    master.thaw()
    assert store.get("k") == b"old", "the master's own pause counted against the holder"
    start_store(master, MIB)
    peer.freeze()
    eventually(lambda: store.is_exist("k") == 0)
    peer.thaw()
    eventually(lambda: name in master.segments())
    assert store.get("k") == b"old"


@on_each_path
def test_restarted_master_voids_the_old_ones_permits(master, peer, start_store):
    name, store, out = join(peer, master, MIB), start_store(master), np.zeros(3, np.uint8)
    assert store.put("k", b"old") == 0 and store.batch_get_session_start(["k"]) == [0]
    master.kill()
    assert store.is_exist("k") == store.put("k", b"x") == -900 and store.health_check() == 2
    master.start()
    eventually(lambda: master.segments() == [name])
    assert store.put("other", b"new") == store.health_check() == 0
    assert store.batch_get_into_multi_buffer_ranges(["k"], [[address(out)]], [[3]], [[0]]) == [-800]


def test_frozen_master_has_a_deadline_and_yields_to_ctrl_c(master, start_store, monkeypatch):
    patient = start_store(master)
    monkeypatch.setenv("KVFERRY_TIMEOUT", "0.3")
    store = start_store(master, MIB)
    master.freeze()
    assert store.is_exist("k") == store.put("k", b"x") == -901
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(lambda: (time.sleep(0.2), signal.raise_signal(signal.SIGVTALRM)))
        patient.is_exist("k")
    signal.signal(signal.SIGVTALRM, earlier)
    master.thaw()
    eventually(lambda: store.put("k", b"y") == 0 and store.get("k") == b"y")


def test_threads_share_a_store(store):
    def work(thread):
        for turn in range(50):
            key, value = f"{thread}-{turn}", noise(64 * KIB, thread + turn)
            assert put(store, key, value) == 0 and holds(store, key, value)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


def test_token_guards_the_master(start_service, start_engine, monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "ours")
    master = start_service(pools.Master)
    node = start_service(pools.Node, master)
    with kvferry.Store(master.address) as store:
        store.put("secret", b"x")
    assert master.segments() == [node.address]
    for target in "/get_all_keys", "/query_key?key=secret", "/batch_query_keys?keys=secret":
        assert master.ask("GET", target)[0] == 403
    monkeypatch.delenv("KVFERRY_TOKEN")
    for token, cause in (None, "none was proved"), ("theirs", "differs"):
        with pytest.raises(kvferry.DeniedError, match=cause):
            kvferry.Store(master.address, engine=start_engine(HOST, token=token))
