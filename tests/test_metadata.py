"""Engines that find each other through etcd, Redis or HTTP, with Mooncake's keys and values."""

import http.server
import json
import socket
import threading
import time

import numpy as np
import pytest

import kvferry
import wire
from mooncake.engine import TransferEngine
from peers import HOST, KIB, MIB, address, assert_moves, eventually, noise, run_python
from services import Etcd, Http, MooncakeMaster, Redis, free_port, is_listening

ODD_NAME = "décode 1+%2F&~:9:npu_2"


def test_engine_is_listed_while_it_runs(service, start_engine):
    engine, memory = start_engine("decode", metadata=service.url), noise(KIB)
    place, descriptor = service.records("decode")
    assert place == {"ip_or_host_name": HOST, "rpc_port": place["rpc_port"]}
    assert descriptor == wire.descriptor_of(place["rpc_port"])
    assert (engine.name, descriptor["name"], descriptor["buffers"]) == ("decode", "decode", [])
    assert service.get("mooncake/ram/decode").endswith(b"}" if type(service) is Http else b"}\n")

    with engine.register(memory):
        listed = service.records("decode")[1]["buffers"]
        assert listed == [{"name": "decode", "addr": address(memory), "length": KIB}]
    assert service.records("decode")[1]["buffers"] == []
    engine.close()
    assert service.records("decode") == [None, None]


@pytest.mark.parametrize("name", [ODD_NAME, "rack/7", "has rpc_meta inside"])
def test_any_text_is_a_name(service, start_peer, start_engine, name):
    peer = start_peer(host=name, metadata=service.url)
    engine = start_engine("prefill", metadata=service.url)
    assert_moves(engine, peer)
    engine.notify(f"/{name}", "done", "7")
    assert peer.eval("[each.msg for each in engine.get_notifies()]") == ["7"]
    key = f"mooncake/{name}" if "/" in name else f"mooncake/ram/{name}"
    assert json.loads(service.get(key))["buffers"][0]["addr"] == peer.base


@pytest.fixture(params=["etcd", "our http", "its http", "its master"])
def shared_service(request, start_service, mooncake_python):
    """A service that Mooncake's wheel can use too."""
    return {
        "etcd": lambda: start_service(Etcd),
        "our http": lambda: start_service(Http),
        "its http": lambda: start_service(Http, python=mooncake_python),
        "its master": lambda: start_service(MooncakeMaster, mooncake_python),
    }[request.param]()


def test_mooncake_and_kvferry_find_each_other(shared_service, start_peer, mooncake_python):
    options = {"metadata": shared_service.url, "env": {"MC_METADATA_CLUSTER_ID": "blue"}}
    start_peer(host=ODD_NAME, **options).kill()
    ours = start_peer(host=ODD_NAME, **options)
    theirs = start_peer(mooncake_python, host="old/one:1", **options)
    assert shared_service.records(ODD_NAME, "mooncake/blue")[0]["rpc_port"] == ours.port
    for seed, (one, other) in enumerate([(ours, theirs), (theirs, ours)]):
        assert one.call("get_first_buffer_address", other.name) == other.base
        assert one.call("send_probe", other.name) == 0
        one.memory[:MIB] = data = noise(MIB, seed)
        one.run(f"""
            from mooncake.engine import TransferNotify, Write
            arguments = {other.name!r}, base, {other.base}, {MIB}
            assert engine.transfer_sync(*arguments, Write, TransferNotify("n", "written")) == 0
        """)
        assert one.call("transfer_sync_read", other.name, one.base + MIB, other.base, MIB) == 0
        assert np.array_equal(other.memory[:MIB], data)
        assert np.array_equal(one.memory[MIB : 2 * MIB], data)
        assert other.eval("[each.msg for each in engine.get_notifies()]") == ["written"]


@pytest.mark.parametrize("name", [" / ", "x" * 513, "ram/a", "rpc_meta/a"])
def test_name_that_cannot_be_listed_is_refused(name):
    with pytest.raises(kvferry.InvalidInputError, match="name"):
        kvferry.Engine(name, metadata=f"{HOST}:{free_port()}")


def test_clusters_do_not_see_each_other(start_service, start_engine, monkeypatch):
    url = start_service(Http).url
    outsider = start_engine("a", metadata=url)
    for name, cluster in ("a", "blue"), ("b", ' "blue/" '):
        monkeypatch.setenv("MC_METADATA_CLUSTER_ID", cluster)
        start_engine(name, metadata=url).probe("a")
    with pytest.raises(kvferry.UnlistedError, match=r'"mooncake/rpc_meta/b".*CLUSTER_ID'):
        outsider.probe("b")


def test_mooncake_api_gives_its_codes(start_service):
    service, engine = start_service(Etcd), TransferEngine()
    assert engine.initialize_ext("a", f"{HOST}:{service.port}", "tcp", "", "etcd") == 0
    assert engine.initialize("a", f' "{HOST}:{service.port}"\n', "tcp", "") == 0
    assert (engine.send_probe("a"), engine.send_probe("nobody")) == (0, -200)
    assert engine.get_first_buffer_address("nobody") == 0
    buffer = engine.allocate_managed_buffer(8)
    assert engine.get_first_buffer_address("a") == buffer
    assert engine.transfer_sync_write("nobody", buffer, buffer, 8) == -1
    other = TransferEngine()
    assert other.initialize("b", service.url, "tcp", "") == 0
    assert engine.get_first_buffer_address("b") == 0
    assert other.allocate_managed_buffer(8) == engine.get_first_buffer_address("b") > 0
    del other
    assert engine.get_first_buffer_address("b") == 0
    service.kill()
    assert engine.send_probe("nobody") == -200
    assert engine.initialize("a", service.url, "tcp", "") == -1


def test_many_regions_are_listed_in_the_end(start_service, start_peer, mooncake_python):
    service = start_service(Http, python=mooncake_python)
    peer = start_peer(host="a", metadata=service.url)
    peer.run("engine.unregister_memory(base)")
    assert peer.eval("sum(engine.register_memory(base + at, 1) for at in range(5000))") == 0
    eventually(lambda: len(service.records("a")[1]["buffers"]) == 5000, pause=0.1)
    peer.run("starts = range(base + 5000, base + 100_000)")
    assert peer.eval("engine.batch_register_memory(list(starts), [1] * len(starts))") == 0
    assert 5000 < len(service.records("a")[1]["buffers"]) < 100_000


@pytest.mark.parametrize("junk", ["[]", "{", '{"rpc_port": "1", "protocol": []}'])
def test_unusable_record_is_named_and_replaced(start_service, start_engine, junk):
    service = start_service(Http)
    engine = start_engine("a", metadata=service.url)
    service.put("mooncake/rpc_meta/b", junk)
    service.put("mooncake/ram/b", junk)
    with pytest.raises(kvferry.ProtocolError, match=r'record "mooncake/.*/b" is unusable'):
        engine.probe("b")
    start_engine("b", metadata=service.url)
    engine.probe("b")


def test_listed_address_follows_the_settings(start_service, start_engine, monkeypatch):
    service, port = start_service(Http), free_port()

    def place(name):
        engine = TransferEngine()
        assert engine.initialize(name, service.url, "tcp", "") == 0
        host, port = service.records(name)[0].values()
        return host, port, is_listening(port)

    assert place("127.0.0.2:9")[::2] == (HOST, True)
    monkeypatch.delenv("MC_TCP_BIND_ADDRESS")
    assert place("127.0.0.2:9")[::2] == ("127.0.0.2", False)
    assert place("[::1]:9")[::2] == ("::1", False)
    host, _, is_on_loopback_too = place("localhost")
    socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    assert is_on_loopback_too
    monkeypatch.setenv("MC_LEGACY_RPC_PORT_BINDING", "0")
    assert place(f"localhost:{port}") == ("localhost", port, True)


@pytest.mark.parametrize("scheme", ["etcd", "redis", "http"])
def test_absent_service_is_a_clear_error(scheme):
    port = free_port()
    with pytest.raises(kvferry.ServiceError, match=f"{scheme} .* at {HOST}:{port} .*refused"):
        kvferry.Engine(HOST, metadata=f"{scheme}://{HOST}:{port}")


def test_silent_service_has_a_deadline():
    errors = []

    def start(url):
        with pytest.raises(kvferry.ServiceError) as error:
            kvferry.Engine(HOST, metadata=url)
        errors.append(str(error.value))

    with socket.create_server((HOST, 0)) as silent:
        server = f"{HOST}:{silent.getsockname()[1]}"
        urls = [
            server,
            f"etcd://{server},{server},{server}",
            f"redis://{server}",
            f"http://{server}",
        ]
        threads = [threading.Thread(target=start, args=[url]) for url in urls]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert [error.endswith("no answer within 4s") for error in errors] == [True] * 4


def test_wrong_url_is_a_clear_error(start_service):
    http, redis = start_service(Http), start_service(Redis)
    for url, kind, cause in [
        ("zk://user:hush@h:1", kvferry.InvalidInputError, "etcd://, redis://"),
        (f"{redis.url}/first", kvferry.InvalidInputError, "database number"),
        (http.url.removesuffix("/metadata"), kvferry.ServiceError, "usually /metadata"),
        (f"etcd://{HOST}:{http.port}", kvferry.ServiceError, "etcd metadata service"),
        (f"redis://{HOST}:{http.port}", kvferry.ServiceError, "redis metadata service"),
    ]:
        with pytest.raises(kind, match=cause) as error:
            kvferry.Engine(HOST, metadata=url)
        assert "hush" not in str(error.value)


def test_ctrl_c_ends_the_wait_for_a_service(start_service):
    service = start_service(Http)
    service.freeze()
    done = run_python(f"""
        import os, signal, threading, kvferry
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            kvferry.Engine("a", metadata={service.url!r})
        except KeyboardInterrupt as interrupt:
            print(interrupt.__context__, len(os.listdir("/proc/self/task")) <= 2)
    """)
    assert done.stdout == "None True\n"


def test_forked_child_leaves_the_records_alone(service, start_peer, start_engine):
    peer = start_peer(host="parent", metadata=service.url)
    status = peer.run("""
        if not (child := os.fork()):
            inherited, engine = engine.send_probe("parent"), TransferEngine()
            own = engine.initialize("child", metadata, "tcp", ""), engine.send_probe("parent")
            os._exit((inherited, own) != (-1, (0, 0)))
        result = os.waitpid(child, 0)[1]
    """)
    assert status == 0
    assert_moves(start_engine("other", metadata=service.url), peer)


def test_closed_engine_leaves_no_thread_or_socket(service, start_peer):
    peer = start_peer()
    before = peer.thread_count(), peer.descriptor_count()
    peer.run(f"import kvferry; kept = kvferry.Engine('a', metadata={service.url!r})")
    assert peer.thread_count() > before[0]
    peer.run("kept.probe('a'); kept.close()")
    eventually(lambda: peer.thread_count() == before[0])
    peer.run("del kept")
    eventually(lambda: (peer.thread_count(), peer.descriptor_count()) == before)


def test_lookups_wait_their_turn_at_a_busy_service(start_engine, monkeypatch):
    class OneAtATime(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with turn:
                time.sleep(0.05 * ("absent" in self.path))
                requests.append(self.path)
            self.answer(404)

        def do_PUT(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append("put")
            self.answer(200)

        do_DELETE = do_PUT

        def answer(self, status):
            self.send_response_only(status)
            self.end_headers()

    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", HOST)
    turn, requests = threading.Lock(), []
    with http.server.ThreadingHTTPServer((HOST, 0), OneAtATime) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        engine = start_engine("asker", metadata=f"http://{HOST}:{server.server_port}/metadata")
        # Two reads each, so the last answer comes after a request's 4 s.
        for transfer in [engine.start_write(f"absent{n}", b"x", 8) for n in range(50)]:
            with pytest.raises(kvferry.UnlistedError):
                transfer.wait()
        engine.close()
        server.shutdown()
    # The engine kept its own records meanwhile. On etcd they would otherwise have expired.
    lookups = [at for at, request in enumerate(requests) if "absent" in request]
    assert "put" in requests[lookups[0] : lookups[-20]]
