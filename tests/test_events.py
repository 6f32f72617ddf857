"""The master's events for cache-aware routers, as pyzmq reads them."""

import json
import socket

import msgpack
import pytest
import zmq

import pools
from peers import HOST, KIB, MIB, eventually, noise
from pools import put
from services import free_port


@pytest.fixture
def subscribe(start_service):
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:

        def subscribe(*flags):
            """A master, and its subscriber, which has been greeted."""
            endpoint = f"tcp://{HOST}:{free_port()}"
            master = start_service(
                pools.Master, "--enable_kv_events", f"--kv_events_bind_endpoint={endpoint}", *flags
            )
            subscriber.rcvtimeo, subscriber.rcvhwm, subscriber.rcvbuf = 20_000, 1, 4096
            subscriber.subscribe(b"")
            with subscriber.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
                subscriber.connect(endpoint)
                assert monitor.poll(20_000)
                subscriber.disable_monitor()
            return master, subscriber

        yield subscribe


def receive_until(subscriber, last_key):
    """The messages' numbers, and their events."""
    numbers, events = [], []
    while not events or events[-1]["object_key"] != last_key:
        topic, number, payload = subscriber.recv_multipart()
        time, batch, rank = msgpack.unpackb(payload)
        assert (topic, len(number), type(time), rank) == (b"", 8, int, 0)
        numbers.append(int.from_bytes(number, "big"))
        events += batch
    return numbers, events


def test_events_follow_each_key_that_comes_and_goes(subscribe, start_store, start_peer, join):
    master, subscriber = subscribe("--kv_events_backend_id=pool-1")
    store, holder = start_store(master), start_peer()
    pools.join(holder, master, MIB)
    assert put(store, "0x10", noise(600 * KIB), group_ids=["g"]) == 0
    assert put(store, "evicts", noise(600 * KIB)) == store.remove("evicts") == 0
    assert store.put("by pattern", b"x") == 0 and store.remove_by_regex("pattern") == 1
    assert join(master, tenant="a").put("lost", b"x")
    holder.kill()
    eventually(lambda: master.metrics()["master_key_count"] == 0)
    assert start_store(master, MIB).put("last", b"x") == 0

    numbers, events = receive_until(subscriber, "last")
    assert numbers == [*range(1, len(numbers) + 1)]
    keys = [("0x10", "default"), ("evicts", "default"), ("by pattern", "default"), ("lost", "a")]
    assert [(it["event_type"], it["object_key"], it["tenant_id"]) for it in events[:-1]] == [
        (kind, *key) for key in keys for kind in ("stored", "removed")
    ]
    first = {"event_id": 1, "type": "BlockStored", "backend_id": "pool-1", "medium": "cpu"}
    first |= {"group_id": "g", "seq_hashes": [16], "block_hashes": [16], "parent_hash": None}
    assert first.items() <= events[0].items() and events[1]["group_id"] == "g"
    assert json.loads(master.text("/kv_events/status"))["published_events"] == 9


def test_slow_subscriber_delays_nobody_and_sees_a_gap(subscribe, start_store):
    master, subscriber = subscribe()
    store = start_store(master, 4 * MIB)
    # Each key fills a message, and there are more than the queues and the sockets hold.
    for number in range(1500):
        assert store.put(f"{number:33000}", b"x") == 0
    assert store.put("last", b"x") == 0
    numbers, _ = receive_until(subscriber, "last")
    assert numbers == sorted(set(numbers)) and len(numbers) < numbers[-1]


def test_subscriber_on_another_host_needs_a_trusted_network(network, start_service, monkeypatch):
    here, there = network.add_host(), network.add_host()
    for networks, greeting in ("", b""), (there.address, b"\xff"):
        monkeypatch.setenv("KVFERRY_TRUSTED_NETWORKS", networks)
        with here.entered():
            port = free_port()
            flags = "--enable_kv_events", f"--kv_events_bind_endpoint=tcp://*:{port}"
            start_service(pools.Master, *flags)
        with there.entered(), socket.create_connection((here.address, port), 20) as line:
            assert line.recv(1) == greeting
