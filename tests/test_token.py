"""The access token."""

import hmac
import json
import socket
import struct
import threading

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, assert_moves, eventually, noise, on_each_path, run_python
from services import Http

TOKEN = "hush-3f9c1a7e5b"
GUARDED = {"KVFERRY_TOKEN": TOKEN, "KVFERRY_LOG": "trace"}
GREETING = b"\x01kvtoken"


def mac(key, *parts):
    return hmac.digest(key, b"".join(parts), "sha256")


def knock(connection, token=TOKEN, instance=None):
    """The handshake of docs/protocol.md up to our proof. Gives the connection's key."""
    ours = bytes(range(32))
    connection.sendall(GREETING + ours)
    reply = wire.receive(connection, 40)
    assert reply.startswith(GREETING)
    purpose = struct.pack("<BQ", instance is not None, instance or 0)
    key = mac(mac(GREETING, token.encode()), purpose, ours, reply[8:])
    connection.sendall(mac(key, b"\0"))
    return key


@pytest.fixture
def guarded(start_peer):
    peer = start_peer(env=GUARDED)
    peer.memory[:KIB] = noise(KIB)
    yield peer
    assert np.array_equal(peer.memory[:KIB], noise(KIB))


@pytest.mark.parametrize("spelling", [TOKEN, f' "{TOKEN}"\r\n'])
@on_each_path
def test_engines_with_one_token_work_together(start_peer, start_engine, spelling, capfd):
    peer = start_peer(env=GUARDED | {"KVFERRY_TOKEN": spelling, "MC_TCP_PROTO": "1"})
    engine, data = start_engine(HOST, token=TOKEN), noise(32 * MIB)
    engine.write(peer.name, data, peer.base)
    assert np.array_equal(peer.memory[: len(data)], data)
    engine.notify(peer.name, "n", "é" * 100_000)
    assert peer.eval("len(engine.get_notifies()[0].msg)") == 100_000
    region = engine.register(back := np.zeros(KIB, np.uint8))
    assert peer.call("transfer_sync_write", engine.name, peer.base, region.address, KIB) == 0
    assert np.array_equal(back, data[:KIB])
    log = capfd.readouterr().err
    assert "bytes by" in log and "hush" not in log


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        (None, "the peer has a KVFERRY_TOKEN, and none was proved"),
        ("hush-other", "the peer's KVFERRY_TOKEN differs from ours"),
    ],
)
def test_engine_without_the_token_is_told_why(guarded, start_engine, token, cause):
    engine, local = start_engine(HOST, token=token), np.zeros(KIB, np.uint8)
    for call in [
        lambda: engine.write(guarded.name, local, guarded.base),
        lambda: engine.read(guarded.name, local, guarded.base),
        lambda: engine.notify(guarded.name, "n", "m"),
        lambda: engine.probe(guarded.name),
    ]:
        with pytest.raises(kvferry.DeniedError, match=cause):
            call()
    assert not local.any() and guarded.eval("engine.get_notifies()") == []


def test_engine_with_a_token_trusts_no_peer_without_it(any_peer, start_engine):
    with pytest.raises(kvferry.DeniedError, match="the peer has no KVFERRY_TOKEN"):
        start_engine(HOST, token=TOKEN).write(any_peer.name, noise(KIB), any_peer.base)
    assert not any_peer.memory[:KIB].any()


def test_target_that_echoes_the_handshake_is_sent_nothing(start_engine):
    def echo():
        with listener.accept()[0] as connection:
            for count in 40, 32:
                connection.sendall(wire.receive(connection, count))
            rest.append(wire.receive(connection, 1))

    with socket.create_server((HOST, 0)) as listener:
        rest, name = [], f"{HOST}:{listener.getsockname()[1]}"
        threading.Thread(target=echo, daemon=True).start()
        with pytest.raises(kvferry.DeniedError, match="proof of KVFERRY_TOKEN is false"):
            start_engine(HOST, token=TOKEN).notify(name, "n", "private")
    assert eventually(lambda: rest) == [b""]


def test_published_descriptor_opens_nothing(
    start_service, start_peer, start_engine, mooncake_python
):
    service = start_service(Http)
    peer = start_peer(host="decode", metadata=service.url, env=GUARDED)
    peer.memory[:KIB] = data = noise(KIB)
    place, descriptor = service.records("decode")
    assert descriptor["buffers"][0]["addr"] == peer.base

    instance = descriptor["kvferry"]["instance"]
    hello = b"kvferry\xff" + struct.pack("<QQ", 1, instance)
    requests = [wire.head(opcode, peer.base, 8) + bytes(8) for opcode in (0, 1, 0x80, 0x81)]
    requests += [hello + requests[1], *(wire.frame(kind, b"{}") for kind in range(4))]
    for port in place["rpc_port"], descriptor["tcp_data_port"]:
        for request in requests:
            with wire.connect(port) as connection:
                connection.sendall(request)
                assert wire.receive(connection, 9) in (b"", b"\xff\3kvdeny")

    theirs = start_peer(mooncake_python, host="old", metadata=service.url)
    for verb in "read", "write":
        assert theirs.call(f"transfer_sync_{verb}", "decode", theirs.base, peer.base, KIB) == -1
    with pytest.raises(kvferry.DeniedError, match="none was proved"):
        start_engine("stranger", metadata=service.url).write("decode", bytes(8), peer.base)
    assert np.array_equal(peer.memory[:KIB], data) and not theirs.memory[:KIB].any()
    assert_moves(start_engine("member", metadata=service.url, token=TOKEN), peer)


def test_forged_records_cannot_redirect_a_transfer(start_service, start_engine, start_peer):
    service = start_service(Http)
    peer, other = (start_peer(host=name, metadata=service.url, env=GUARDED) for name in "ab")
    peer.freeze()  # So that it cannot mend its records.
    service.put("mooncake/rpc_meta/a", json.dumps(service.records("b")[0]))
    service.put("mooncake/ram/a", json.dumps(service.records("b")[1] | {"name": "a"}))
    with pytest.raises(kvferry.UnreachableError, match="another engine"):
        start_engine("c", metadata=service.url, token=TOKEN).write("a", noise(KIB), other.base)
    assert not other.memory[:KIB].any()


def test_handshake_is_as_documented_and_bound_to_its_purpose(guarded):
    request = wire.frame(wire.METADATA, b"{}")
    with wire.connect(guarded.port) as connection:
        key = knock(connection)
        assert wire.receive(connection, 32) == mac(key, b"\1")
        connection.sendall(request + mac(key, b"\0", request))
        reply = wire.receive(connection, MIB)
    assert reply[-32:] == mac(key, b"\1", reply[:-32])
    descriptor = json.loads(reply[9:-32])

    instance = descriptor["kvferry"]["instance"]
    for token, number, count in (TOKEN, instance, 32), (TOKEN, None, 0), ("other", instance, 0):
        with wire.connect(descriptor["tcp_data_port"]) as connection:
            knock(connection, token, number)
            assert len(wire.receive(connection, 32)) == count


def test_recording_holds_no_token_and_cannot_be_replayed(guarded, start_engine):
    with wire.relay(guarded.port) as (name, sent):
        start_engine(HOST, token=TOKEN).notify(name, "n", "once")
    assert b"once" in sent[0] and b"hush" not in b"".join(sent)
    with wire.connect(guarded.port) as connection:
        connection.sendall(sent[0])
        assert len(wire.receive(connection, MIB)) <= 40
    assert guarded.eval("len(engine.get_notifies())") == 1


@pytest.mark.parametrize(
    ("word", "kind", "count"),
    [(b"pages", kvferry.UnreachableError, 0), (b"success", kvferry.DeniedError, 1)],
)
def test_changed_control_message_is_refused(guarded, start_engine, word, kind, count):
    changing = wire.relay(guarded.port, lambda part: part.replace(word, word.upper()))
    with changing as (name, _), pytest.raises(kind):
        start_engine(HOST, token=TOKEN).notify(name, "n", "pages")
    assert guarded.eval("len(engine.get_notifies())") == count


def test_silent_stranger_is_dropped_and_holds_nobody_up(start_service, start_engine, capfd):
    service = start_service(Http)
    engine = start_engine("a", metadata=service.url, token=TOKEN)
    region = engine.register(bytearray(2))
    with wire.connect(service.records("a")[1]["tcp_data_port"]) as connection:
        engine.write("a", b"ok", region.address)
        assert wire.receive(connection, 1) == b""
    assert "did not prove KVFERRY_TOKEN in time" in capfd.readouterr().err


def test_blank_token_is_never_silent():
    with pytest.raises(kvferry.InvalidInputError, match="the token is empty"):
        kvferry.Engine(HOST, token=" ")
    done = run_python(f"import kvferry; kvferry.Engine({HOST!r})", KVFERRY_TOKEN="")
    assert "KVFERRY_TOKEN is blank" in done.stderr
