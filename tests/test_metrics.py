"""What an engine counts, and what `kvferry status` shows."""

import errno
import fcntl
import itertools
import json
import os
import re
import socket
import struct
import subprocess
import termios
import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest

import kvferry
from doctor import examine
from peers import HOST, KIB, MIB, eventually, noise, on_each_path, over_tcp, run_python
from pools import PROGRAMS, Node
from services import free_port


def counts(engine):
    return {
        (it.peer, it.path, it.direction): (it.transfers, it.errors, it.nbytes)
        for it in engine.traffic()
    }


@on_each_path
def test_each_transfer_is_counted_once(engine, peer):
    data = noise(32 * MIB)
    for _ in range(3):
        path = engine.write(peer.name, data, peer.base)
    engine.start_read(peer.name, data, peer.base).wait()
    with pytest.raises(kvferry.RefusedError):
        engine.read(peer.name, data[:8], 8)
    assert engine.write(peer.name, b"", peer.base) is None
    expected = {
        (peer.name, path, "write"): (3, 0, 96 * MIB),
        (peer.name, path, "read"): (1, 0, 32 * MIB),
        (peer.name, None, "read"): (1, 1, 0),
    }
    eventually(lambda: counts(engine) == expected)


@over_tcp
def test_latency_of_a_timeout_is_its_deadline(impatient, peer):
    peer.freeze()
    with pytest.raises(kvferry.TimedOutError):
        impatient.start_write(peer.name, b"x", peer.base).wait()
    [row] = eventually(impatient.traffic)
    latencies = dict(row.latencies)
    assert (row.errors, latencies[0.3], latencies[30]) == (1, 0, 1) and row.seconds >= 0.5


def test_each_process_serves_prometheus_on_the_next_port(start_peer, capfd):
    port = free_port()
    env = {"KVFERRY_METRICS": f" {HOST}:{port} ", "KVFERRY_LOG": "info"}
    first, second = start_peer(env=env), start_peer(env=env)
    urls = dict(
        zip([first, second], re.findall(r"serving (\S+)", capfd.readouterr().err), strict=True)
    )
    assert urls[first] == f"http://{HOST}:{port}/metrics" != urls[second]
    assert first.call("transfer_sync_write", second.name, first.base, second.base, KIB) == 0
    assert first.call("transfer_sync_write", 'a"b\n c', first.base, second.base, KIB) == -1

    def page(peer):
        with urllib.request.urlopen(urls[peer]) as reply:
            return reply.read().decode().splitlines()

    labels = f'engine="{first.name}",peer="{second.name}",path="cross-memory",direction="write"'
    assert {
        f"kvferry_transfer_bytes_total{{{labels}}} 1024",
        f"kvferry_transfer_retries_total{{{labels}}} 0",
        f'kvferry_transfer_seconds_bucket{{{labels},le="+Inf"}} 1',
        f'kvferry_transfer_errors_total{{engine="{first.name}",peer="a\\"b\\n c",'
        'path="none",direction="write"} 1',
    } <= set(page(first))
    served = f'kvferry_served_bytes_total{{engine="{second.name}",direction="write"}} 1024'
    assert served in page(second) and served in second.eval(
        "__import__('kvferry').prometheus_text()"
    )


def test_forked_child_does_not_keep_the_port(monkeypatch):
    monkeypatch.setenv("KVFERRY_METRICS", f"{HOST}:{(port := free_port())}")
    code = f"""
        import os, socket, time, kvferry
        engine, parent = kvferry.Engine("{HOST}"), os.getpid()
        print(socket.socket().connect_ex(("{HOST}", {port})), flush=True)
        if os.fork() == 0:
            while os.getppid() == parent:
                time.sleep(0.01)
            print(socket.socket().connect_ex(("{HOST}", {port})), flush=True)
        os._exit(0)
    """
    assert run_python(code).stdout.split() == ["0", str(errno.ECONNREFUSED)]


def test_cause_of_a_failure_to_listen_is_named(monkeypatch):
    with socket.create_server((HOST, 65535)):
        monkeypatch.setenv("KVFERRY_METRICS", f"{HOST}:65535")
        done = run_python(f"import kvferry; kvferry.Engine('{HOST}').close()")
    assert "ports 65535 to 65535" in done.stderr and "Address already in use" in done.stderr


def test_malformed_metrics_address_is_named(monkeypatch):
    monkeypatch.setenv("KVFERRY_METRICS", "yes")
    with pytest.raises(kvferry.InvalidInputError, match="KVFERRY_METRICS is"):
        kvferry.Engine(HOST)


def test_healthy_run_logs_nothing():
    code = """
        import kvferry
        with kvferry.Store(segment="4MB") as store, kvferry.Store(store.master) as other:
            other.put("key", b"value")
            assert other.get_many(["key", "absent"]) == [b"value", None]
    """
    assert run_python(code).stderr == ""


def status(*flags):
    return subprocess.run([PROGRAMS / "kvferry", "status", *flags], capture_output=True, text=True)


def test_status_shows_fill_hits_and_evictions(master):
    with kvferry.Store(master.address, segment="4MB") as store:
        for key in "abcdef":
            store.put(key, noise(MIB))
        assert store.exists_many(["a", "b", "c", "f"]) == [False, False, True, True]
        pool = json.loads(status("--master", master.address, "--json").stdout)
        text = status("--master", master.address).stdout
        assert [(it["name"], it["used_bytes"]) for it in pool["segments"]] == [
            (store.name, 4 * MIB)
        ]
    figures = "objects", "hit_ratio", "evicted_objects", "evicted_bytes", "capacity_bytes"
    assert [pool[name] for name in figures] == [4, 0.5, 2, 2 * MIB, 4 * MIB]
    assert "4.00 MiB of 4.00 MiB (100.0%)" in text and "4, of which 50.0% hit" in text
    master.kill()
    done = status("--master", master.address)
    assert done.returncode == 1 and master.address in done.stderr


def test_status_estimates_the_hits_of_a_larger_pool(master):
    rng = np.random.default_rng(0)
    with kvferry.Store(master.address, segment="4MB") as store:
        # The pool holds an eighth of these keys.
        for keys in rng.integers(0, 2048, (3000, 4)).astype(str).tolist():
            missed = [key for key, it in zip(keys, store.get_many(keys), strict=True) if it is None]
            store.put_many(missed, [bytes(16 * KIB)] * len(missed))
        pool = json.loads(status("--master", master.address, "--json").stdout)
        assert "would hit with twice the room" in status("--master", master.address).stdout
    assert pool["hit_ratio_with_2x_room"] == pytest.approx(0.25, abs=0.05)
    assert pool["hit_ratio_with_4x_room"] == pytest.approx(0.5, abs=0.08)


@contextmanager
def watching(master, *flags, stdout=subprocess.PIPE):
    command = [PROGRAMS / "kvferry", "status", "--watch", "--master", master.address, *flags]
    with subprocess.Popen(command, stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_watch_shows_rates_and_silent_holders_and_outlasts_the_master(master, start_service, join):
    node, store = start_service(Node, master), join(master)
    with watching(master, "--json") as process:

        def frame_with(condition):
            frames = (json.loads(line) for line in itertools.islice(process.stdout, 20))
            return next(it for it in frames if condition(it))

        assert "per_second" not in frame_with(bool)
        store.put("key", noise(4 * MIB))
        rates = frame_with(lambda it: it["objects"])["per_second"]
        assert 0.5 * MIB < rates["put_bytes"] <= 4 * MIB and rates["read_bytes"] == 0
        node.freeze()
        assert frame_with(lambda it: it["absent_holders"])["absent_names"] == [node.address]
        master.kill()
        assert master.address in frame_with(lambda it: "error" in it)["error"]
        master.start()
        # The new master has the name from its state.
        assert frame_with(lambda it: "error" not in it)["absent_names"] == [node.address]
        node.thaw()
        assert frame_with(lambda it: it["objects"])["per_second"]["put_bytes"] == 0


def test_watch_fits_a_terminal(master, join):
    stores = [join(master, "1MB") for _ in range(8)]
    screen, far_end = os.openpty()
    fcntl.ioctl(far_end, termios.TIOCSWINSZ, struct.pack("4H", 12, 60, 0, 0))
    with (
        open(screen, "rb", 0) as screen,
        open(far_end, "wb") as far_end,
        watching(master, stdout=far_end),
    ):
        text = b""
        while text.count(b"more lines") < 2:
            text += screen.read(4096)
    lines = text.decode().split("\x1b[H")[1].split("\r\x1b[2J")[0].splitlines()
    assert len(lines) == 11 and max(map(len, lines)) <= 60 and "and 5 more lines" in lines[-1]
    assert lines[0].startswith("Memory") and lines[7].split()[0] in [it.name for it in stores]


@over_tcp
def test_holder_has_one_name_in_every_command_and_error(master, start_service, impatient):
    node = start_service(Node, master)
    name = node.address
    assert f"  {name} " in status("--master", master.address).stdout
    report = examine("--master", master.address, "--peer", name)
    assert f'ok holder: "{name}" is kvferry' in report and f'ok peer: "{name}" is' in report
    assert f'segment_allocated_bytes{{segment="{name}"}}' in master.metrics()
    with kvferry.Store(master.address, engine=impatient) as store:
        store.put("key", b"value")
        node.freeze()
        with pytest.raises(kvferry.TransferError, match=f'the holder "{name}"'):
            store.get("key")
