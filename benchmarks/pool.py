"""A master and a holder in processes of their own, from whichever `mooncake` is installed."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from workloads import HOST, MIB, SERVER_HOST, require

from mooncake.store import MooncakeDistributedStore


class Pool(NamedTuple):
    # It lends no memory, so every byte crosses to another process.
    client: MooncakeDistributedStore
    master_pid: int


@contextmanager
def start_pool(segment: int, *flags: str) -> Iterator[Pool]:
    with start_servers(segment, *flags) as (port, master_pid), closing(join(port, 0)) as client:
        yield Pool(client, master_pid)


@contextmanager
def start_servers(segment: int, *flags: str) -> Iterator[tuple[int, int]]:
    """Gives the master's port and its pid."""
    port = free_port()
    program = Path(sys.executable).with_name("mooncake_master")
    ports = f"--rpc_port={port}", f"--metrics_port={free_port()}"
    master = subprocess.Popen(
        [program, f"--rpc_address={SERVER_HOST}", f"--metrics_host={SERVER_HOST}", *ports, *flags],
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        time.sleep(1)
        pipe, far_end = multiprocessing.Pipe()
        holder = multiprocessing.get_context("spawn").Process(
            target=hold, args=[port, segment, far_end], daemon=True
        )
        holder.start()
        far_end.close()
        pipe.recv()
        yield port, master.pid
        pipe.send(None)
        holder.join()
    finally:
        # Mooncake's program is a script that starts the server.
        os.killpg(master.pid, signal.SIGKILL)
        master.wait()


def hold(port: int, segment: int, pipe: Connection) -> None:
    store = join(port, segment)
    pipe.send(None)
    pipe.recv()
    store.close()


def join(port: int, segment: int) -> MooncakeDistributedStore:
    store = MooncakeDistributedStore()
    code = store.setup(HOST, "P2PHANDSHAKE", segment, 64 * MIB, "tcp", "", f"{SERVER_HOST}:{port}")
    require(code == 0, "the store is set up")
    return store


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
