"""Real metadata services, each read and written through a client other than ours."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from peers import HOST, eventually

# Below the ports of outgoing connections, so that none takes that of a service while it restarts.
_ports = itertools.count(20000 + os.getpid() % 100 * 100)


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server((HOST, port)):
            return port


def is_listening(port, host=HOST):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def ask(port, target, method="GET", body=None, host=HOST):
    """The status and the text of an HTTP reply, once the port is open."""
    eventually(lambda: is_listening(port, host))
    with contextlib.closing(http.client.HTTPConnection(host, port, 20)) as connection:
        connection.request(method, target, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Service:
    def __init__(self, folder, *flags):
        self.folder, self.flags, self.port, self.process = folder, flags, free_port(), None

    def start(self):
        """Starts it empty."""
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        command = [*map(str, self.command()), *map(str, self.flags)]
        self.process = subprocess.Popen(command, cwd=self.folder)
        eventually(lambda: self.process.poll() is not None or is_listening(self.port))
        assert self.process.poll() is None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def records(self, name, prefix="mooncake"):
        """The engine's address and descriptor, each None if it is missing."""
        values = (self.get(f"{prefix}/{folder}/{name}") for folder in ("rpc_meta", "ram"))
        return [json.loads(value) if value else None for value in values]


def output(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout


class Etcd(Service):
    def __init__(self, folder, *flags, scheme="http", peer_port=None):
        super().__init__(folder, *flags)
        self.url, self.origin = f"etcd://{HOST}:{self.port}", f"{scheme}://{HOST}:{self.port}"
        self.peer_url = f"http://{HOST}:{peer_port or free_port()}"

    def command(self):
        return [
            *("etcd", "--data-dir=data", "--logger=zap", "--log-level=error"),
            "--unsafe-no-fsync",
            *("--heartbeat-interval=25", "--election-timeout=250", "--bcrypt-cost=4"),
            *(f"--{kind}-client-urls={self.origin}" for kind in ("listen", "advertise")),
            *(f"--{kind}-peer-urls={self.peer_url}" for kind in ("listen", "initial-advertise")),
            f"--initial-cluster=default={self.peer_url}",
        ]

    def ask(self, *words):
        return output("etcdctl", f"--endpoints={self.origin}", *words)

    def is_healthy(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.ask("--command-timeout=0.5s", "put", "health", "good")
            return True

    def get(self, key):
        return self.ask("get", "--print-value-only", key).removesuffix(b"\n")

    def put(self, key, value):
        self.ask("put", key, value)


class Redis(Service):
    @property
    def url(self):
        return f"redis://{HOST}:{self.port}"

    def command(self):
        return ["redis-server", "--bind", HOST, "--port", self.port, "--save", ""]

    def ask(self, *words):
        return output("redis-cli", "-h", HOST, "-p", self.port, *words).removesuffix(b"\n")

    def get(self, key):
        return self.ask("get", key)

    def put(self, key, value):
        self.ask("set", key, value)


class Http(Service):
    """Ours, or the server of that name in the environment of another `python`."""

    PROGRAM = "mooncake_http_metadata_server"

    def __init__(self, folder, *flags, python=sys.executable):
        super().__init__(folder, *flags)
        self.program = Path(python).with_name(self.PROGRAM)
        self.url = f"http://{HOST}:{self.port}/metadata"

    def command(self):
        return [self.program, "--host", HOST, "--port", self.port]

    def ask(self, method, target, body=None):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, 20)) as connection:
            connection.request(method, target, body)
            response = connection.getresponse()
            return response.status, response.read()

    def get(self, key):
        status, value = self.ask("GET", f"/metadata?key={quote(key, safe='')}")
        return value if status == 200 else None

    def put(self, key, value):
        for method in "DELETE", "PUT":
            self.ask(method, f"/metadata?key={quote(key, safe='')}", value.encode())


class MooncakeMaster(Http):
    """The HTTP server inside the master of Mooncake's store, which does not decode keys."""

    def __init__(self, folder, python):
        super().__init__(folder, python=python)
        self.program = self.program_of(python)

    @staticmethod
    def program_of(python):
        # The script of this name would leave the program behind when it is killed.
        [program] = Path(python).parent.parent.glob("lib/*/*/mooncake/mooncake_master")
        program.chmod(0o755)
        return program

    def command(self):
        return [
            *(self.program, "--enable_http_metadata_server", f"--rpc_address={HOST}"),
            *(f"--rpc_port={free_port()}", f"--metrics_port={free_port()}"),
            *(f"--http_metadata_server_host={HOST}", f"--http_metadata_server_port={self.port}"),
        ]
