"""Servers and second processes, each for the length of a `with` block."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hosts import Namespace

HOST = "127.0.0.1"
START_SECONDS_MAX = 600


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def fetch(url: str) -> str:
    with urllib.request.urlopen(url, timeout=5) as reply:
        return str(reply.read().decode())


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the wait did not end"
        time.sleep(0.01)


@contextmanager
def only_loopback() -> Iterator[None]:
    """A network of their own, for clients that listen on every address or look for a route out."""
    namespace = Namespace()
    try:
        with namespace.entered():
            yield
    finally:
        namespace.delete()


@contextmanager
def program(
    *words: object, wrapper: Sequence[str] = (), **env: str
) -> Iterator[Callable[[Callable[[], object]], None]]:
    """Runs one of this environment's, or one by its absolute path.

    Gives what waits until a condition holds without an error.
    """
    path = Path(sys.executable).parent / str(words[0])
    command = [*wrapper, str(path), *map(str, words[1:])]
    with tempfile.NamedTemporaryFile(prefix=f"{path.name}-", suffix=".log", delete=False) as log:
        process = subprocess.Popen(
            command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
        )

    def wait_until(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_SECONDS_MAX
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if condition():
                    return
            time.sleep(0.2)
        raise SystemExit(f"{words[0]} did not start")

    try:
        yield wait_until
    except BaseException:
        print(f"the log of {words[0]} is {log.name}", file=sys.stderr)
        raise
    else:
        os.unlink(log.name)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def master(
    *flags: str, port: int | None = None, path: Path | str = "mooncake_master"
) -> Iterator[dict[str, Any]]:
    """A master, as the settings that lead to it."""
    port, http_port = port or free_port(), free_port()
    ports = f"--rpc_port={port}", f"--metrics_port={http_port}"
    hosts = f"--rpc_address={HOST}", f"--metrics_host={HOST}"
    with program(path, *hosts, *ports, *flags) as wait_until:
        wait_until(lambda: is_listening(port) and is_listening(http_port))
        yield {
            "local_hostname": HOST,
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
            "global_segment_size": 0,
            "local_buffer_size": 256 << 20,
            "master_server_address": f"{HOST}:{port}",
            "master_metrics_port": http_port,
        }


@contextmanager
def pool(disk: Path | None = None, port: int | None = None) -> Iterator[dict[str, Any]]:
    """A `mooncake_master` and a `mooncake_client`, as the settings that lead to them.

    Both are killed at the end. The node's disk and the master's state are in the folder `disk`.
    """
    offload, state = f"--enable_offload={bool(disk)}", [f"--state_dir={disk}"] if disk else []
    folder = {"MOONCAKE_OFFLOAD_FILE_STORAGE_PATH": str(disk or "")}
    with master(offload, *state, port=port) as settings:
        node_port, segments = free_port(), f"{settings['master_metrics_port']}/get_all_segments"
        flags = [f"--host={HOST}", f"--port={node_port}", "--global_segment_size=1GB", offload]
        flags += [f"--{it}={settings[it]}" for it in ("master_server_address", "metadata_server")]
        with program("mooncake_client", *flags, wrapper=(), **folder) as wait_until:
            wait_until(lambda: fetch(f"http://{HOST}:{segments}"))
            yield settings | {"client_server_address": f"{HOST}:{node_port}"}


@contextmanager
def second_process(main: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    """`main` gets the other end of the pipe first, and must succeed."""
    pipe, far_end = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=main, args=[far_end, *arguments], daemon=True)
    process.start()
    far_end.close()
    yield pipe
    process.join(START_SECONDS_MAX)
    assert process.exitcode == 0


def moved(metrics: str, direction: str, name: str = "transfer") -> int:
    """The bytes that some engines' Prometheus text shows."""
    prefix, label = f"kvferry_{name}_bytes_total", f'direction="{direction}"'
    lines = [line for line in metrics.splitlines() if line.startswith(prefix) and label in line]
    return sum(int(line.rpartition(" ")[2]) for line in lines)
