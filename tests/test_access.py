"""Who is admitted, between hosts and between users."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import time

import numpy as np
import pytest

import doctor
import kvferry
import pools
import wire
from hosts import SUBNET
from peers import HOST, KIB, MIB, assert_moves, eventually, noise, run_python
from pools import PROGRAMS

TOKEN = {"KVFERRY_TOKEN": "hush-3f9c1a7e5b"}
TRUST = {"KVFERRY_TRUSTED_NETWORKS": SUBNET}
REMEDIES = "KVFERRY_TOKEN.*KVFERRY_TRUSTED_NETWORKS"
NOBODY = 65534
# The target's settings, the initiator's, and whether that is admitted from another host.
SETTINGS = {
    "nothing": ({}, {}, False),
    "token at both": (TOKEN, TOKEN, True),
    "token at the target": (TOKEN, {}, False),
    "token at the initiator": ({}, TOKEN, False),
    "another token": (TOKEN, {"KVFERRY_TOKEN": "other"}, False),
    "network": (TRUST, {}, True),
    "another network": ({"KVFERRY_TRUSTED_NETWORKS": "10.0.0.0/8, ::/0"}, {}, False),
    "network beside a token": (TOKEN | TRUST, {}, True),
    "target is trusted": (TRUST, TOKEN | TRUST, True),
    "target is trusted, and wants the token": (TOKEN, TOKEN | TRUST, True),
}
each_setting = pytest.mark.parametrize(
    ("theirs", "ours", "is_admitted"), SETTINGS.values(), ids=SETTINGS
)


@pytest.fixture
def here(network):
    return network.add_host()


@pytest.fixture
def there(network):
    return network.add_host()


@pytest.fixture
def engine_here(here, start_engine, monkeypatch):
    """Moves this thread to `here`, and so comes after the start of what runs elsewhere."""
    with contextlib.ExitStack() as stack:

        def start(env, name=None, **options):
            stack.enter_context(here.entered())
            for item in (env | {"KVFERRY_SAME_HOST": "0"}).items():
                monkeypatch.setenv(*item)
            return start_engine(name or here.address, **options)

        yield start


@pytest.fixture
def serve(there):
    """Runs the program on `there`, until it has printed its first line."""
    with contextlib.ExitStack() as stack:

        def start(env, *words):
            command, env = [PROGRAMS / "kvferry", *words], os.environ | env
            with there.entered():
                process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.readline()

        yield start


def get(host, port, target):
    with contextlib.closing(http.client.HTTPConnection(host, port, 20)) as connection:
        connection.request("GET", target)
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextlib.contextmanager
def denied(kind=kvferry.DeniedError):
    start = time.monotonic()
    with pytest.raises(kind, match=REMEDIES):
        yield
    assert time.monotonic() - start < 4, "it took a timeout to be refused"


def assert_warned(capfd, host):
    log = []

    def has_warned():
        log.append(capfd.readouterr().err)
        return re.search(f"WARN.*turned {host.address}:.*{REMEDIES}", "".join(log))

    eventually(has_warned)


@each_setting
def test_engine(start_peer_on, here, there, engine_here, theirs, ours, is_admitted, capfd):
    peer = start_peer_on(there, env=theirs)
    engine, local = engine_here(ours), np.zeros(KIB, np.uint8)
    if is_admitted:
        return assert_moves(engine, peer)
    peer.memory[:KIB] = 7
    for call in [
        lambda: engine.write(peer.name, local, peer.base),
        lambda: engine.read(peer.name, local, peer.base),
        lambda: engine.notify(peer.name, "n", "m"),
    ]:
        with denied():
            call()
    assert not local.any() and (peer.memory[:KIB] == 7).all()
    assert peer.eval("engine.get_notifies()") == []
    assert_warned(capfd, here)


@each_setting
def test_master_and_node(serve, here, there, engine_here, theirs, ours, is_admitted, capfd):
    serve(theirs, "master")
    serve(theirs, "node", f"--master={there.address}", "--global_segment_size=16MB")
    engine = engine_here(ours)
    if is_admitted:
        assert kvferry._native.ask_node(there.address)[0] == there.address
        with kvferry.Store(there.address, engine=engine) as store:
            store.put("key", b"value")
            assert store.get("key") == b"value"
        return
    with denied():
        kvferry.Store(there.address, engine=engine)
    with denied():
        kvferry._native.ask_node(there.address)
    assert_warned(capfd, here)


@each_setting
def test_metadata_server(serve, here, there, engine_here, theirs, ours, is_admitted, capfd):
    serve(theirs, "metadata-server")
    url = f"http://{there.address}:8080/metadata"
    if is_admitted:
        engine = engine_here(ours, "a b&c", metadata=url)
        engine.probe("a b&c")
        assert "metadata" not in capfd.readouterr().err
    else:
        with denied(kvferry.ServiceError):
            engine_here(ours, metadata=url)
        assert_warned(capfd, here)
    assert get(there.address, 8080, "/health") == (200, "OK")


@pytest.mark.parametrize("theirs", [{}, TOKEN, TRUST, TOKEN | TRUST])
def test_http_shows_strangers_no_keys_or_addresses(serve, start_peer_on, here, there, theirs):
    serve(theirs, "master", "--enable_http_metadata_server")
    holder = start_peer_on(there, env=theirs)
    place = holder.run(f"""
        import kvferry
        store = kvferry.Store({there.address!r}, segment="16MB")
        store.put("private-key", b"value")
        result = [m for m in open("/proc/self/maps") if "memfd:kvferry" in m or "rw-p" in m]
    """)
    starts = {int(line.partition("-")[0], 16) for line in place}
    with here.entered():
        for target in "/health", "/role", "/metrics", "/metrics/summary", "/get_all_segments":
            status, page = get(there.address, 9003, target)
            assert status == 200 and "private-key" not in page
            assert not starts & set(map(int, re.findall(r"\d+", page)))
        assert get(there.address, 9003, f"/query_segment?segment={page.strip()}")[0] == 200
        for port, target in [
            (9003, "/get_all_keys"),
            (9003, "/query_key?key=private-key"),
            (9003, "/batch_query_keys?keys=private-key"),
            (8080, "/metadata?key=absent"),
        ]:
            status, page = get(there.address, port, target)
            if TRUST.items() <= theirs.items():
                assert status == (404 if port == 8080 else 200)
            else:
                assert status == 403 and re.search(REMEDIES, page) and "private" not in page


def test_published_descriptor_opens_nothing(serve, start_peer_on, here, there, engine_here):
    serve(TRUST, "metadata-server")
    url = f"http://{there.address}:8080/metadata"
    peer = start_peer_on(there, metadata=url)
    peer.memory[:8] = 7
    with denied():
        engine_here({}, metadata=url).write(peer.name, bytes(8), peer.base)
    descriptor = json.loads(get(there.address, 8080, f"/metadata?key=mooncake/ram/{peer.name}")[1])
    for opcode in wire.READ_V1, wire.WRITE_V1, wire.READ, wire.WRITE:
        with socket.create_connection((there.address, descriptor["tcp_data_port"])) as connection:
            connection.sendall(wire.head(opcode, peer.base, 8) + bytes(8))
            assert wire.receive(connection, 1) == b""
    assert (peer.memory[:8] == 7).all()


@pytest.mark.parametrize("ours", [{}, TOKEN, TRUST, TOKEN | TRUST])
@pytest.mark.parametrize("is_listed", [False, True])
def test_mooncake_comes_in_by_its_network(
    serve, start_peer_on, here, there, mooncake_python, ours, is_listed
):
    url = f"http://{there.address}:8080/metadata" if is_listed else None
    serve(TRUST, "metadata-server")
    old = start_peer_on(there, mooncake_python, metadata=url)
    new = start_peer_on(here, env=ours, metadata=url)
    old.memory[:KIB], new.memory[KIB : 2 * KIB] = noise(KIB, 1), noise(KIB, 2)
    inward = old.call("transfer_sync_write", new.name, old.base, new.base, KIB)
    outward = new.call("transfer_sync_write", old.name, new.base + KIB, old.base + KIB, KIB)
    is_trusted = TRUST.items() <= ours.items()
    assert (inward == 0) == new.memory[:KIB].all() == is_trusted
    assert (outward == 0) == old.memory[KIB : 2 * KIB].all() == (is_trusted or not ours)


def connect_as(user, address):
    """A socket is the user's who made it."""
    os.seteuid(user)
    try:
        return socket.create_connection(address, 20)
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("host", [HOST, "::1", "0.0.0.0"])
def test_another_user_of_this_host_gets_nothing(start_peer, host, capfd):
    peer, host = start_peer(host=host), host.replace("0.0.0.0", HOST)
    replies = []
    for user in 0, NOBODY:
        with connect_as(user, (host, peer.port)) as connection:
            connection.sendall(wire.frame(wire.METADATA, b"{}"))
            replies.append(wire.receive(connection, MIB))
    assert replies[1] == b"\xff\2kvdeny" and "it is another user's" in capfd.readouterr().err

    # A socket that is closed by the time of its check has no user any more.
    data_port = json.loads(replies[0][9:])["tcp_data_port"]
    peer.freeze()
    with connect_as(NOBODY, (host, data_port)) as connection:
        connection.sendall(wire.head(wire.WRITE_V1, peer.base, 1) + b"x")
    time.sleep(0.1)
    peer.thaw()
    eventually(lambda: "turned" in capfd.readouterr().err)
    assert not peer.memory[0]


@pytest.mark.parametrize(("version", "lands"), [({}, True), ({"tcp_proto_version": 2}, False)])
def test_closed_socket_is_excused_only_beside_an_old_mooncake(start_peer, version, lands, capfd):
    # Not a fixture, since its log must go where this test reads.
    peer = start_peer()
    theirs = json.dumps({"name": "mooncake", "protocol": "tcp"} | version).encode()
    data_port = wire.ask(peer.port, wire.frame(wire.METADATA, theirs))[1]["tcp_data_port"]
    peer.freeze()
    with wire.connect(data_port) as connection:
        connection.sendall(wire.head(wire.WRITE_V1, peer.base, 1) + b"x")
    time.sleep(0.1)
    peer.thaw()
    eventually(lambda: peer.memory[0] or "turned" in capfd.readouterr().err)
    assert bool(peer.memory[0]) == lands


def test_users_own_processes_and_roots_need_no_setting(peer):
    name = peer.run(f"""
        import kvferry
        os.seteuid({NOBODY})
        theirs = kvferry.Engine({HOST!r})
        result = theirs.name
    """)
    for user, reply in (0, b"{"), (NOBODY, b"{"), (NOBODY - 1, b""):
        with connect_as(user, (HOST, int(name.rpartition(":")[2]))) as connection:
            connection.sendall(wire.frame(wire.PROBE, b"{}"))
            assert wire.receive(connection, 10)[9:] == reply


def test_master_shows_another_user_no_keys(master):
    with connect_as(NOBODY, (HOST, master.port)) as connection:
        connection.sendall(b"GET /get_all_keys HTTP/1.0\r\n\r\n")
        assert b" 403 " in wire.receive(connection, KIB)
    assert master.text("/get_all_keys") == ""


def test_silent_strangers_keep_no_peer_out_and_take_few_descriptors(start_peer, start_engine):
    peer = start_peer(env=TOKEN)
    peer.run("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))")
    with contextlib.ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(wire.connect(peer.port))
        assert_moves(start_engine(HOST, token=TOKEN["KVFERRY_TOKEN"]), peer)
        assert peer.descriptor_count() < 128


@pytest.mark.parametrize("server", ["exporter", "master"])
def test_idle_http_connections_are_limited_and_closed(start_peer, start_service, server):
    if server == "master":
        master = start_service(pools.Master)
        port, process, count_max = master.port, master.process, None
    else:
        port, count_max = pools.free_port(), 100
        process = start_peer(env={"KVFERRY_METRICS": f"{HOST}:{port}"}).process
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(wire.connect(port)) for _ in range(1100)]
        idle[-1].sendall(b"GET /met")
        assert get(HOST, port, "/metrics")[0] == 200
        assert not count_max or len(os.listdir(f"/proc/{process.pid}/fd")) < count_max
        assert all(b" 200 " not in wire.receive(connection, KIB) for connection in idle)


def test_malformed_network_is_named():
    code = f"""
        import kvferry, pytest
        for start in lambda: kvferry.Engine({HOST!r}), kvferry.Master:
            pytest.raises(kvferry.InvalidInputError, start).match('NETWORKS: "10.0.0/8" is')
    """
    run_python(code, KVFERRY_TRUSTED_NETWORKS="::1, 10.0.0/8")


def test_doctor_says_who_is_admitted():
    assert re.search(f"note access: .* on this host; .*{REMEDIES}", doctor.examine())
    report = doctor.examine(**TOKEN, KVFERRY_TRUSTED_NETWORKS=' ["10.0.0.0/8", "::1"] ')
    assert "peers that prove KVFERRY_TOKEN, and anyone in 10.0.0.0/8, ::1/128" in report
    assert "hush" not in report
