"""The store over RDMA. This process lends the memory, and the peer is its client."""

import numpy as np
import pytest
from links import OURS, THEIRS, await_traffic, carried, nics, sent

import kvferry
import pools
from peers import KIB, MIB, eventually, noise

LEN = 16 * MIB


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    flags = "--default_kv_lease_ttl=4s", "--put_start_discard_timeout_sec=4", "--client_ttl=60"
    master = pools.Master(tmp_path_factory.mktemp("master"), *flags)
    master.start()
    yield master
    master.kill()


@pytest.fixture
def holder(master, engine):
    with kvferry.Store(master.address, segment=LEN, engine=engine) as store:
        yield store


@pytest.fixture
def client(master, holder, peer):
    pools.join(peer, master, transport=("rdma", nics(THEIRS)))
    assert peer.eval("store.register_buffer(base, len(memory))") == 0
    # In a busy VM, to open the rails can take longer than a lease.
    eventually(lambda: peer.eval(f"store.put_from('first', base, {KIB})") == 0)
    holder.remove("first", force=True)
    yield peer
    peer.run("store.close()")


def test_put_and_get_cross_the_links(client):
    client.memory[: 2 * MIB], client.memory[2 * MIB :] = noise(2 * MIB), 0
    with carried(3 * MIB, THEIRS):
        assert client.eval(f"store.put_from('registered', base, {2 * MIB})") == 0
        assert client.eval(f"store.put('bytes', memory[:{MIB}])") == 0
    with carried(3 * MIB, OURS):
        assert client.eval(f"store.get_into('registered', base + {2 * MIB}, {2 * MIB})") == 2 * MIB
        assert client.eval(f"store.get('bytes') == memory[:{MIB}]")
    assert np.array_equal(client.memory[2 * MIB : 4 * MIB], client.memory[: 2 * MIB])


def test_unregistered_pointer_is_refused(holder, client):
    holder.put("key", b"value")
    codes = client.run("""
        buffer = ctypes.create_string_buffer(5)
        stray, last = ctypes.addressof(buffer), base + len(memory) - 4
        result = [store.put_from("new", stray, 5), store.get_into("key", stray, 5)]
        result += [store.put_from("new", last, 5), store.put_from("new", last, 4)]
    """)
    assert codes == [-600, -600, -600, 0]


def replace_during(call, client, links, holder, value):
    """Freezes the client with `call` under way, until `value` has taken the whole segment."""
    for _ in range(10):
        before, begun = sum(map(sent, links)), await_traffic(links, 256 * KIB)
        client.start(f"result = store.{call}")
        begun()
        client.freeze()
        # What it has posted goes on, and that is up to half of the object.
        if sum(map(sent, links)) - before < LEN // 3:
            break
        client.thaw()
        client.result()
        holder.remove("written", force=True)
    try:
        eventually(lambda: holder.put_many(["new"], [value]) == [True], pause=0.1)
    finally:
        client.thaw()
    return client.result()


def test_frozen_writer_is_cut_off_and_spoils_nothing(holder, client):
    client.memory[:], value = 255, noise(LEN)
    assert (
        replace_during(f"put_from('written', base, {LEN})", client, THEIRS, holder, value) == -800
    )
    assert holder.get("new") == value.tobytes() and not holder.exists("written")
    holder.clear(force=True)
    with carried(KIB, THEIRS):
        eventually(lambda: client.eval(f"store.put_from('later', base, {KIB})") == 0, pause=0.1)


def test_reader_frozen_past_its_lease_gets_no_recycled_bytes(holder, client):
    holder.put("old", noise(LEN))
    value = np.full(LEN, 255, np.uint8)
    assert replace_during(f"get_into('old', base, {LEN})", client, OURS, holder, value) == -707
