"""Living in the application's process: the GIL, signals, forks, exits and addresses."""

import os
import signal
import socket
import threading
import time

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, MIB, eventually, noise, on_each_path, run_python

SUBMIT = "engine.transfer_submit_write(name, base, there, 8)"
WAITS = {
    "transfer": "engine.transfer_sync_read(name, base, there, 8)",
    "status": f"engine.get_batch_transfer_status([{SUBMIT}])",
    "probe": "engine.send_probe(name)",
    "lookup": "engine.get_first_buffer_address(name)",
}


@pytest.fixture
def waiter_and_frozen(tcp_only, start_peer):
    waiter, frozen = start_peer(), start_peer()
    waiter.run(f"name, there = {frozen.name!r}, {frozen.base}")
    assert waiter.eval(WAITS["transfer"]) == 0
    frozen.freeze()
    return waiter, frozen


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(waiter_and_frozen, wait):
    waiter, frozen = waiter_and_frozen
    waiter.start(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            memory[-1] = 1
            {WAITS[wait]}
        except KeyboardInterrupt:
            result = "interrupted"
    """)
    eventually(lambda: waiter.memory[-1])
    time.sleep(0.2)
    sent = time.monotonic()
    waiter.process.send_signal(signal.SIGINT)
    assert waiter.result() == "interrupted"
    assert time.monotonic() - sent < 10, "it took the timeout to end the wait"
    frozen.thaw()
    assert waiter.eval(WAITS["transfer"]) == 0


@pytest.mark.parametrize("wait", WAITS)
def test_python_threads_run_during_a_wait(waiter_and_frozen, wait):
    waiter, frozen = waiter_and_frozen
    # The wait can succeed only if the timer's thread gets the GIL.
    result = waiter.run(f"""
        import signal, threading
        threading.Timer(0.2, os.kill, [{frozen.process.pid}, signal.SIGCONT]).start()
        result = {WAITS[wait]}
    """)
    assert result == (frozen.base if wait == "lookup" else 0)


def test_signal_whose_handler_returns_does_not_end_a_wait(waiter_and_frozen):
    waiter, frozen = waiter_and_frozen
    result = waiter.run(f"""
        import signal
        signal.signal(signal.SIGALRM, lambda *_: os.kill({frozen.process.pid}, signal.SIGCONT))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        result = {WAITS["transfer"]}
    """)
    assert result == 0


@on_each_path
def test_forked_child_gets_errors_and_spares_its_parent(start_peer):
    parent, target = start_peer(), start_peer()
    status = parent.run(f"""
        one = {target.name!r}, base, {target.base}, 8
        buffer, batch_id = engine.allocate_managed_buffer(8), engine.transfer_submit_write(*one)
        if (child := os.fork()) == 0:
            codes = [
                engine.transfer_sync_write(*one),
                engine.get_batch_transfer_status([batch_id]),
                engine.send_probe(one[0]),
                engine.unregister_memory(base),
                engine.allocate_managed_buffer(8),
                engine.initialize(host, "P2PHANDSHAKE", "tcp", ""),
                engine.transfer_sync_write(*one),
            ]
            del engine
            os._exit(codes != [-1, -1, -1, -1, 0, 0, 0])
        result = os.waitpid(child, 0)[1], engine.get_batch_transfer_status([batch_id])
    """)
    assert status == [0, 0]
    assert parent.eval("engine.transfer_sync_read(*one)") == 0
    assert target.call("transfer_sync_read", parent.name, target.base, parent.base, 8) == 0


@on_each_path
@pytest.mark.parametrize("has_spare_descriptors", [True, False])
def test_orphaned_child_keeps_no_socket_of_its_parent(engine, peer, has_spare_descriptors):
    engine.write(peer.name, b"x", peer.base)
    child = peer.run(f"""
        import contextlib, resource, time
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with contextlib.suppress(OSError):
            while not {has_spare_descriptors}:
                os.dup(0)
        if (result := os.fork()) == 0:
            memory[-1] = 1
            time.sleep(60)
            os._exit(0)
    """)
    try:
        eventually(lambda: peer.memory[-1])
        peer.kill()
        with pytest.raises(kvferry.UnreachableError):
            engine.write(peer.name, b"x", peer.base)
        kvferry.Engine(peer.name).close()
    finally:
        os.kill(child, signal.SIGKILL)


def test_fork_in_a_signal_handler_spares_the_transfer(waiter_and_frozen):
    waiter, frozen = waiter_and_frozen
    result = waiter.run(f"""
        import signal
        def fork(*_):
            if (child := os.fork()) == 0:
                raise SystemExit
            os.waitpid(child, 0)
            os.kill({frozen.process.pid}, signal.SIGCONT)
        signal.signal(signal.SIGALRM, fork)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        result = {WAITS["transfer"]}
    """)
    assert result == 0


@on_each_path
def test_exit_amid_transfers_is_clean(peer):
    done = run_python(f"""
        import threading, time, kvferry
        engine, data = kvferry.Engine("{HOST}"), bytearray({16 * MIB})
        def keep_reading():
            try:
                for _ in range(10_000):
                    engine.read({peer.name!r}, data, {peer.base})
            except kvferry.Error:
                pass
        threading.Thread(target=keep_reading, daemon=True).start()
        time.sleep(0.2)
        engine.start_write({peer.name!r}, data, {peer.base})
    """)
    assert done.stderr == ""


def test_engine_closes_before_the_interpreter_frees_registered_memory():
    done = run_python(f"""
        import atexit
        atexit.register(lambda: print(engine.send_probe(name)))
        from mooncake.engine import TransferEngine
        engine = TransferEngine()
        engine.initialize("{HOST}", "P2PHANDSHAKE", "tcp", "")
        name = f"{HOST}:{{engine.get_rpc_port()}}"
    """)
    assert "the engine is closed" in done.stderr


def test_close_fails_what_is_under_way_and_frees_the_port(peer):
    engine = kvferry.Engine(HOST)
    peer.freeze()
    transfer = engine.start_write(peer.name, b"x", peer.base)
    threading.Timer(0.2, engine.close).start()
    with pytest.raises(kvferry.CancelledError):
        engine.write(peer.name, b"x", peer.base)
    with pytest.raises(kvferry.CancelledError):
        transfer.wait()
    engine.close()
    with pytest.raises(kvferry.ClosedError):
        engine.probe(peer.name)
    kvferry.Engine(engine.name).close()


def ports_of(engine):
    port = int(engine.name.rpartition(":")[2])
    return port, wire.descriptor_of(port)["tcp_data_port"]


def test_engine_listens_only_on_its_own_address(engine):
    for port in ports_of(engine):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))


def test_engine_behind_nat_listens_everywhere():
    # An address that is set aside for documentation. Nothing is sent to it.
    with kvferry.Engine("192.0.2.1") as engine:
        assert engine.name.startswith("192.0.2.1:")
        for port in ports_of(engine):
            socket.create_connection(("127.0.0.2", port)).close()


@pytest.mark.parametrize("host", ["::1", "localhost"])
def test_ipv6_and_host_names_need_no_setting(engine, start_peer, host):
    peer, data = start_peer(host=host), noise(MIB)
    # The second is how vLLM writes a name, brackets or not.
    for offset, name in (0, peer.name), (MIB, f"{host}:{peer.port}"):
        engine.write(name, data, peer.base + offset)
    assert np.array_equal(peer.memory[: 2 * MIB], np.tile(data, 2))
