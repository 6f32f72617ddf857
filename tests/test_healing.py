"""Engines and metadata services that crash, freeze and come back."""

import json
import sys
import time

import pytest

import kvferry
import wire
from peers import HOST, KIB, assert_moves, eventually, noise, over_tcp
from services import Etcd, Http, Redis, free_port

# Past this age a contact is looked up again.
CONTACT_AGE_MAX = 0.15


def is_listed(service, name):
    return None not in service.records(name)


def test_records_expire_after_a_crash_and_not_before(start_service, start_peer, start_engine):
    services = [start_service(Etcd), start_service(Redis)]
    for service in services:
        start_engine("alive", metadata=service.url)
    frozen = [start_peer(host="frozen", metadata=service.url) for service in services]
    for service, peer in zip(services, frozen, strict=True):
        peer.freeze()
        start_peer(host="crashed", metadata=service.url).kill()
        assert is_listed(service, "crashed")
        service.put("mooncake/ram/alive", "damaged")

    def is_gone(service, name):
        assert service.get("mooncake/rpc_meta/alive")
        return service.records(name) == [None, None]

    eventually(lambda: all([is_gone(service, "crashed") for service in services]), pause=0.1)
    for service, peer in zip(services, frozen, strict=True):
        assert is_gone(service, "frozen")
        peer.thaw()
    eventually(lambda: all(is_listed(service, "frozen") for service in services), pause=0.1)
    eventually(lambda: all(each.get("mooncake/ram/alive")[:1] == b"{" for each in services))


def test_restarted_engine_is_reached_by_the_next_call(service, start_peer, start_engine):
    engine = start_engine("prefill", metadata=service.url)
    for seed in range(3):
        peer = start_peer(host="decode", metadata=service.url)
        assert_moves(engine, peer, seed)
        assert service.records("decode")[0]["rpc_port"] == peer.port
        peer.kill()


def test_restarted_mooncake_is_reached_too(
    start_service, start_peer, start_engine, mooncake_python
):
    service = start_service(Etcd)
    engine = start_engine("prefill", metadata=service.url)
    for seed in range(2):
        peer = start_peer(mooncake_python, host="decode", metadata=service.url)
        assert_moves(engine, peer, seed)
        peer.kill()


@over_tcp
def test_successor_of_a_vanished_engine_is_reached_by_the_second_call(
    service, start_peer, start_engine
):
    engine = start_engine("prefill", metadata=service.url, timeout=2)
    first = start_peer(host="decode", metadata=service.url)
    assert_moves(engine, first)
    first.freeze()
    second = start_peer(host="decode", metadata=service.url)
    with pytest.raises(kvferry.TimedOutError):
        assert_moves(engine, second)
    burst = [engine.start_write("decode", b"\xff", second.base + at) for at in range(8)]
    [transfer.wait() for transfer in burst]
    assert bytes(second.memory[:8]) == b"\xff" * 8


def test_slow_service_does_not_keep_a_peer_from_its_successor(
    start_service, start_peer, start_engine
):
    service, delay = start_service(Http), 0

    def hold_back(part):
        time.sleep(delay if part.startswith(b"GET") else 0)
        return part

    with wire.relay(service.port, hold_back) as (name, _):
        url = f"http://{name}/metadata"
        engine = start_engine("prefill", metadata=url, token="t", timeout=10)
        options = {"host": "decode", "metadata": service.url, "env": {"KVFERRY_TOKEN": "t"}}
        first = start_peer(**options)
        engine.probe("decode")
        first.freeze()
        second, delay = start_peer(**options), 2.2
        assert_moves(engine, second)
        delay = 0
        engine.close()


@over_tcp
def test_displaced_engine_stands_by_until_the_name_is_free(start_service, start_engine, capfd):
    service = start_service(Redis)
    engine, first, second = (start_engine(name, metadata=service.url) for name in "xaa")
    region = second.register(memory := bytearray(3))
    engine.write("a", b"old", region.address)
    second_port = service.records("a")[0]["rpc_port"]
    third = start_engine("a", metadata=service.url)
    records = service.records("a")
    for displaced in first, second:
        displaced.register(noise(KIB))
    assert capfd.readouterr().err.count('another engine has taken the name "a"') == 2
    first.close()
    assert service.records("a") == records
    assert wire.ask(second_port, wire.frame(wire.PROBE, b"{}")) is None

    new_region = third.register(new_memory := bytearray(3))
    with pytest.raises(kvferry.UnreachableError):
        engine.write("a", b"new", region.address)
    engine.write("a", b"new", new_region.address)
    assert (memory, new_memory) == (b"old", b"new")

    service.ask("flushall")
    second.register(noise(KIB))
    assert eventually(lambda: service.records("a")[0]) == records[0]
    third.close()
    assert len(eventually(lambda: service.records("a")[1], pause=0.1)["buffers"]) == 3
    engine.write("a", b"end", region.address)
    assert memory == b"end"


@pytest.mark.parametrize("kind", [Http, Etcd])
def test_name_comes_back_from_a_crashed_usurper(
    kind, start_service, start_peer, start_engine, mooncake_python
):
    """In neither case do the usurper's records expire."""
    service, python = start_service(kind), mooncake_python if kind is Etcd else sys.executable
    owner = start_engine("a", metadata=service.url, token="t")
    place = service.records("a")[0]
    start_peer(python, host="a", metadata=service.url).kill()
    eventually(lambda: service.records("a")[0] == place, pause=0.1)
    owner.probe("a")


def test_running_engine_keeps_its_name_on_http(
    start_service, start_peer, start_engine, mooncake_python
):
    url = start_service(Http).url
    start_engine("ours", metadata=url)
    theirs = start_peer(mooncake_python, host="theirs", metadata=url)
    for name in "ours", "theirs":
        with pytest.raises(kvferry.RefusedError, match="has that name and is running"):
            start_engine(name, metadata=url)
    assert theirs.eval("TransferEngine().initialize('ours', metadata, 'tcp', '')") == -1


def test_stale_record_does_not_lead_to_the_next_owner_of_its_ports(
    start_service, start_peer, start_engine
):
    service, port = start_service(Http), free_port()
    env = {"MC_MIN_RPC_PORT": str(port), "MC_MAX_RPC_PORT": str(free_port())}
    env["MC_LEGACY_RPC_PORT_BINDING"] = "1"
    gone = start_peer(host=f"localhost:{port}", metadata=service.url, env=env)
    gone.kill()
    heir = start_peer(host=f"{HOST}:{port}", metadata=service.url, env=env)
    engine = start_engine("prefill", metadata=service.url)
    with pytest.raises(kvferry.UnreachableError, match="another engine may have its port"):
        engine.notify(gone.name, "n", "for the old one")
    with pytest.raises(kvferry.Error):
        engine.write(gone.name, noise(KIB), heir.base)
    assert heir.eval("engine.get_notifies()") == [] and not heir.memory[:KIB].any()


def test_engines_publish_again_when_the_service_restarts_empty(service, start_peer, start_engine):
    peer = start_peer(host="decode", metadata=service.url)
    engine = start_engine("prefill", metadata=service.url)
    assert_moves(engine, peer)
    service.kill()

    engine.notify("decode", "n", "while it is down")
    assert_moves(engine, peer, 1)
    region = engine.register(noise(KIB))
    with pytest.raises(kvferry.ServiceError):
        engine.probe("stranger")

    service.start()
    eventually(lambda: is_listed(service, "decode") and is_listed(service, "prefill"), pause=0.1)
    assert service.records("prefill")[1]["buffers"][0]["addr"] == region.address
    assert_moves(start_engine("newcomer", metadata=service.url), peer, 2)


@pytest.fixture
def known_target(start_service, start_engine):
    """An engine, and a Mooncake peer that it has written to."""
    service = start_service(Http)
    engine = start_engine("prefill", metadata=service.url, timeout=2)
    with wire.MockTarget() as target:
        port = target.name.split(":")[1]
        service.put("mooncake/rpc_meta/old", f'{{"ip_or_host_name":"{HOST}","rpc_port":{port}}}')
        service.put("mooncake/ram/old", json.dumps(target.descriptor))
        engine.write("old", b"first", target.BASE)
        yield service, engine, target


def test_peer_that_has_left_is_forgotten(known_target):
    service, engine, target = known_target
    service.ask("DELETE", "/metadata?key=mooncake/rpc_meta/old")

    def is_forgotten():
        target.hang_up()
        try:
            engine.write("old", b"again", target.BASE)
        except kvferry.Error as error:
            return isinstance(error, kvferry.UnlistedError)

    eventually(is_forgotten, pause=CONTACT_AGE_MAX)


@pytest.mark.parametrize("fault", ["kill", "freeze", "restart", "restart and mend"])
def test_known_peer_is_reached_on_new_connections_without_the_service(fault, known_target):
    service, engine, target = known_target
    service.freeze() if fault == "freeze" else service.kill()
    if "restart" in fault:
        service.start()
    if "mend" in fault:
        eventually(lambda: is_listed(service, "prefill"), pause=0.1)
    target.hang_up()
    time.sleep(CONTACT_AGE_MAX)
    engine.write("old", b"again", target.BASE)
    assert (target.memory[:5], len(target.connections)) == (b"again", 2)


def test_records_are_removed_although_the_last_round_failed(start_service, start_engine):
    service = start_service(Redis)
    engine = start_engine("a", metadata=service.url)
    service.ask("acl", "setuser", "default", "-get")
    engine.register(noise(KIB))
    service.ask("acl", "setuser", "default", "+get")
    engine.close()
    assert service.records("a") == [None, None]


def test_etcd_cluster_outlives_any_one_member(start_service, start_peer, start_engine):
    ports = [free_port() for _ in range(3)]
    cluster = ",".join(f"m{port}=http://{HOST}:{port}" for port in ports)
    flags = f"--initial-cluster={cluster}", "--election-timeout=1000"
    members = [start_service(Etcd, f"--name=m{port}", *flags, peer_port=port) for port in ports]
    eventually(members[0].is_healthy)
    servers = [f"{HOST}:{port}" for port in [free_port(), *(each.port for each in members)]]
    url = "etcd://" + "; ".join(servers)
    engine = start_engine("prefill", metadata=url)
    for index, member in enumerate(members):
        member.freeze()
        eventually(members[index - 1].is_healthy)
        peer = start_peer(host=f"decode{index}", metadata=url)
        assert_moves(engine, peer)
        member.thaw()
        eventually(member.is_healthy)
