"""`kvferry metadata-server`."""

import signal
import subprocess
import sys

import pytest

from peers import HOST, MIB
from services import Http

REQUESTS = [
    ("GET", "/metadata?key=a%2Fb", None),
    ("PUT", "/metadata?key=a%2Fb", b"1"),
    ("PUT", "/metadata?key=a/b", b"\xff2"),
    ("GET", "/metadata?key=a%2fb", None),
    ("PUT", "/metadata?key=%C3%A9+x", b""),
    ("GET", "/metadata?key=%C3%A9%20x", None),
    ("PUT", "/metadata?key=m/rpc_meta/n", b"1"),
    ("PUT", "/metadata?key=m/rpc_meta/n", b"2"),
    ("GET", "/metadata?key=m/rpc_meta/n", None),
    ("DELETE", "/metadata?key=m/rpc_meta/n", None),
    ("DELETE", "/metadata?key=m/rpc_meta/n", None),
    ("PUT", "/metadata?key=m/rpc_meta/n", b"2"),
]
MISTAKES = [
    ("GET", "/metadata"),
    ("PUT", "/metadata?key="),
    ("POST", "/metadata?key=a"),
    ("GET", "/"),
]


def test_it_answers_as_mooncakes_server_does(start_service, mooncake_python):
    ours, theirs = start_service(Http), start_service(Http, python=mooncake_python)
    for request in REQUESTS:
        assert ours.ask(*request) == theirs.ask(*request), request
    for request in MISTAKES:
        assert ours.ask(*request)[0] == theirs.ask(*request)[0], request


def test_it_has_what_the_masters_server_adds(start_service):
    server = start_service(Http)
    assert server.ask("GET", "/health") == (200, b"OK")
    for answer in b"metadata updated", b"metadata unchanged":
        assert server.ask("PUT", "/metadata?key=rpc_meta", bytes(2 * MIB)) == (200, answer)


def test_its_memory_is_bounded(start_service):
    server, value = start_service(Http), bytes(64 * MIB)
    assert server.ask("PUT", "/metadata?key=big", value + b"\0")[0] == 413
    statuses = [server.ask("PUT", f"/metadata?key={key}", value)[0] for key in [*range(16), 0]]
    assert statuses == [200] * 15 + [507, 200]
    server.ask("DELETE", "/metadata?key=0")
    assert server.ask("PUT", "/metadata?key=15", value)[0] == 200


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_it_logs_keys_as_text_and_ends_cleanly(start_service, ending, capfd):
    server = start_service(Http, "--log-level", "DEBUG")
    server.get("two\nlines")
    server.process.send_signal(ending)
    assert server.process.wait() == 0
    out, log = capfd.readouterr()
    assert out == f"Serving {server.url}\n" and log.endswith('GET "two\\nlines"\n')


@pytest.mark.parametrize(
    "words", [["kvferry", "metadata-server"], ["mooncake.http_metadata_server"]]
)
def test_port_in_use_is_a_clear_error(start_service, words):
    port = start_service(Http).port
    command = [sys.executable, "-m", *words, f"--host={HOST}", f"--port={port}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and f"port {port}" in done.stderr and "in use" in done.stderr
